// SPDX-License-Identifier: MIT OR Apache-2.0
// Functions with several names. The program prints its arcs under the names that are to be shown.
#include <stdio.h>

#define FUNCTION(name) __attribute__((noinline)) void name(void) { __asm__ volatile(""); }
#define ALIAS(name, of) void name(void) __attribute__((alias(#of)))

// A weak name beats a local one.
static FUNCTION(local)
__attribute__((weak)) ALIAS(weak_and_longer, local);

// Fewer leading underscores win.
FUNCTION(__two_underscores)
ALIAS(_one, __two_underscores);
ALIAS(___three_underscores, __two_underscores);

// The variant for large files loses.
FUNCTION(seek64)
ALIAS(seek, seek64);

// Unrelated names may be those of folded functions, so all are shown.
FUNCTION(pears)
ALIAS(figs, pears);

int main(void)
{
	local();
	__two_underscores();
	seek64();
	pears();
	puts("- main 1\nmain weak_and_longer 1\nmain _one 1\nmain seek 1\nmain figs|pears 1");
}
