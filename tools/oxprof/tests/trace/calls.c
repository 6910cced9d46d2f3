// SPDX-License-Identifier: MIT OR Apache-2.0

/* Nested inlining, two blocks on one line, and an indirect call with two targets. */

volatile int rounds = 1000, sink;

__attribute__((noinline)) int often(int x)
{
	return x * 3 + sink;
}

__attribute__((noinline)) int seldom(int x)
{
	return x - sink;
}

int (*volatile targets[])(int) = { often, seldom };

static inline __attribute__((always_inline)) void mix(int x)
{
	if (x % 3 == 0) sink = x; else if (x % 7 == 0) sink = sink + 1;
}

static inline __attribute__((always_inline)) int step(int i)
{
	mix(i);
	return targets[i % 10 == 0](i);
}

int main(void)
{
	int sum = 0;

	for (int i = 0; i < rounds; i++)
		sum += step(i);
	sink = sum;
	return 0;
}
