// SPDX-License-Identifier: MIT OR Apache-2.0
// Functions with the same instructions, for a linker or the compiler to fold.

static volatile long sink;

#define TWIN(name) \
	__attribute__((noinline)) void name(void) \
	{ \
		for (int turn = 0; turn < 1000; turn++) \
			sink += turn; \
	}

#ifdef BY_COMPILER
static TWIN(pears)
static TWIN(figs)
#else
TWIN(pears)
TWIN(figs)
TWIN(_hidden_twin)
__attribute__((weak)) TWIN(weak_twin)
void __libc_pears(void) __attribute__((alias("pears")));
#endif

int main(void)
{
	pears();
	figs();
	return 0;
}
