// SPDX-License-Identifier: MIT OR Apache-2.0
// longjmp out of real, inlined and recursive calls.
#include "expect.h"
#include <setjmp.h>

static jmp_buf back, middle;

APART void bulky(void) { BULKY(); }
APART int compare(const void *a, const void *b) { return 0; }
APART void thrower(void) { longjmp(back, 1); }
INLINED void inlined(void) { thrower(); }
INLINED void direct(void) { _longjmp(back, 1); }
APART void dive(int n)
{
	if (n == 5 && setjmp(middle)) {
		bulky();
		return;
	}
	if (!n)
		longjmp(middle, 1);
	dive(n - 1);
	sink++;
}

int main(void)
{
	char pair[2] = { 0 };

	TIMES(100) {
		if (!setjmp(back))
			inlined();
		// Its callback is deeper in the stack than anything that was left.
		qsort(pair, 2, 1, compare);
		if (!_setjmp(back))
			direct();
		bulky();
		dive(9);
	}
	EXPECT("- main", 1);
	EXPECT("main inlined", 100);
	EXPECT("inlined thrower", 100);
	EXPECT("main compare", 100);
	EXPECT("main direct", 100);
	EXPECT("main bulky", 100);
	EXPECT("main dive", 100);
	EXPECT("dive dive", 900);
	EXPECT("dive bulky", 100);
}
