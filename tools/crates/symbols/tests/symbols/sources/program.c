// SPDX-License-Identifier: MIT OR Apache-2.0

// Functions to be named. It needs no library, so it also links as 32-bit code.

#define APART __attribute__((noipa))

volatile int state;

static inline __attribute__((always_inline)) void stir(int by)
{
	state = state * by + 1;
}

static inline __attribute__((always_inline)) void stir_twice(int by)
{
	stir(by);
	stir(by + SEED);
}

APART void own_exported(int turns)
{
	while (turns--)
		stir_twice(turns);
}

APART static void own_static(int turns)
{
	for (int turn = 0; turn < turns; turn++)
		stir(turn ^ state);
}

APART static void own_second_static(void)
{
	stir_twice(state);
	own_static(state);
	stir(7);
}

APART __attribute__((section("far_code"))) void own_far(void)
{
	stir(3);
	stir(5);
}

int main(void)
{
	own_exported(state);
	own_second_static();
	own_far();
	return 0;
}
