// SPDX-License-Identifier: MIT OR Apache-2.0
// Exceptions, with destructors that run on the way and a handler that throws again.
#include "expect.h"

extern "C" {
APART void cleanup() { BULKY(); }
APART void handled() { BULKY(); }
APART void thrower(int depth)
{
	if (!depth)
		throw 1;
	thrower(depth - 1);
	sink = 1;
}
}

struct Guard {
	QUIET ~Guard() { cleanup(); }
};

extern "C" {
APART void guarded() { Guard guard; thrower(3); }
APART void again() { try { guarded(); } catch (int) { handled(); throw; } }
}

int main()
{
	TIMES(100) {
		try { again(); } catch (...) { handled(); }
	}
	EXPECT("- main", 1);
	EXPECT("main again", 100);
	EXPECT("again guarded", 100);
	EXPECT("guarded thrower", 100);
	EXPECT("thrower thrower", 300);
	EXPECT("guarded cleanup", 100);
	EXPECT("again handled", 100);
	EXPECT("main handled", 100);
}
