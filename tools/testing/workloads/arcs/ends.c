// SPDX-License-Identifier: MIT OR Apache-2.0
// Ends three calls deep, 50 ms after the last hook, by the signal given or else by _exit.
#include "expect.h"
#include <sys/resource.h>

APART void leaf(void) { sink++; }
APART void die(int signal)
{
	usleep(50000);
	if (signal)
		raise(signal);
	_exit(5);
}
APART void outer(int signal) { TIMES(1000) leaf(); die(signal); }

int main(int argc, char **argv)
{
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
	EXPECT("- main", 1);
	EXPECT("main outer", 1);
	EXPECT("outer leaf", 1000);
	EXPECT("outer die", 1);
	outer(argc > 1 ? strtol(argv[1], 0, 10) : 0);
}
