// SPDX-License-Identifier: MIT OR Apache-2.0
// Exceptions that are thrown, passed on and caught by functions that share one stack frame.
#include "expect.h"

extern "C" {
APART void handled() { sink = 1; }
APART void after() { sink = 2; }
INLINED void thrower() { throw 1; }
INLINED void passer() { thrower(); }
INLINED void catcher() { try { passer(); } catch (int) { handled(); } after(); }
APART void outer() { catcher(); after(); }
}

int main()
{
	TIMES(100) {
		outer();
		try { passer(); } catch (int) { handled(); }
		after();
	}
	EXPECT("- main", 1);
	EXPECT("main outer", 100);
	EXPECT("outer catcher", 100);
	EXPECT("outer after", 100);
	EXPECT("catcher passer", 100);
	EXPECT("catcher handled", 100);
	EXPECT("catcher after", 100);
	EXPECT("main passer", 100);
	EXPECT("passer thrower", 200);
	EXPECT("main handled", 100);
	EXPECT("main after", 100);
}
