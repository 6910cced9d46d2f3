// SPDX-License-Identifier: MIT OR Apache-2.0
// Functions with several names. The program prints its arcs under the names that perf chooses.
#include <stdio.h>

#define FUNCTION(name) __attribute__((noinline)) void name(void) { __asm__ volatile(""); }
#define ALIAS(name, of) void name(void) __attribute__((alias(#of)))

// A local name beats a weak one.
static FUNCTION(local)
__attribute__((weak)) ALIAS(weak_and_longer, local);

// A global name beats a local one.
static FUNCTION(local_and_longer)
ALIAS(global, local_and_longer);

// Fewer leading underscores win.
FUNCTION(__two_underscores)
ALIAS(_one, __two_underscores);
ALIAS(___three_underscores, __two_underscores);

// The longer name wins.
FUNCTION(brief)
ALIAS(the_longest, brief);
ALIAS(middling, brief);

int main(void)
{
	weak_and_longer();
	local_and_longer();
	__two_underscores();
	brief();
	puts("- main 1\nmain local 1\nmain global 1\nmain _one 1\nmain the_longest 1");
}
