// SPDX-License-Identifier: MIT OR Apache-2.0
// Recursion, inlining, callbacks, and more arcs and depth than the hooks begin with room for.
#include "expect.h"
#include <errno.h>

APART void leaf(void) { sink++; }
INLINED void tiny(void) { leaf(); }
APART long fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
APART void pong(int n);
APART void ping(int n) { if (n) pong(n - 1); tiny(); }
APART void pong(int n) { ping(n); }
APART void many(long a, long b, long c, long d, long e, long f, long g, long h, long i)
{
	sink += a + b + c + d + e + f + g + h + i;
}
INLINED void pushes(long n) { many(n, n, n, n, n, n, n, n, n); tiny(); }
APART void grows(int n) { volatile char array[n]; array[0] = 1; pushes(array[0]); pushes(n); leaf(); }

static long compared;
APART int compare(const void *a, const void *b) { compared++; return *(char *)a - *(char *)b; }

#define FOUR(m, x) m(x##0) m(x##1) m(x##2) m(x##3)
#define SIXTEEN(m, x) FOUR(m, x##0) FOUR(m, x##1) FOUR(m, x##2) FOUR(m, x##3)
#define ALL(m) SIXTEEN(m, f0) SIXTEEN(m, f1) SIXTEEN(m, f2)
#define DEFINE(f) APART void f(void) { leaf(); }
#define CALL(f) TIMES(3) f(); EXPECT("main " #f, 3); EXPECT(#f " leaf", 3);
ALL(DEFINE)

int main(void)
{
	char letters[] = "the quick brown fox";

	errno = 1234;
	sink = fib(20);
	CHECK(errno == 1234);
	ping(10000);
	for (int n = 1; n <= 100; n++)
		grows(n * 1000);
	qsort(letters, sizeof letters, 1, compare);
	ALL(CALL)
	EXPECT("- main", 1);
	EXPECT("main fib", 1);
	EXPECT("fib fib", 21890);
	EXPECT("main ping", 1);
	EXPECT("ping pong", 10000);
	EXPECT("pong ping", 10000);
	EXPECT("ping tiny", 10001);
	EXPECT("main grows", 100);
	EXPECT("grows pushes", 200);
	EXPECT("grows leaf", 100);
	EXPECT("pushes many", 200);
	EXPECT("pushes tiny", 200);
	EXPECT("tiny leaf", 10201);
	EXPECT("main compare", compared);
	return 7;
}
