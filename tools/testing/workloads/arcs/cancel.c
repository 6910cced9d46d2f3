// SPDX-License-Identifier: MIT OR Apache-2.0
// Threads that are cancelled at any instruction, which is mostly one of a hook.
#include "expect.h"
#include <pthread.h>
#include <setjmp.h>

static volatile int running;

APART void uncounted(void) { sink++; }
APART void leaf(void) { sink++; }

QUIET static void *victim(void *slowly)
{
	jmp_buf here;

	uncounted();
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, 0);
	for (running = 1;; uncounted())
		// A jump takes the library's slow path.
		if (slowly && !_setjmp(here))
			_longjmp(here, 1);
}

int main(void)
{
	TIMES(60) {
		pthread_t thread;
		void *result;

		running = 0;
		CHECK(!pthread_create(&thread, 0, victim, round % 2 ? &thread : 0));
		while (!running)
			usleep(100);
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result));
		CHECK(result == PTHREAD_CANCELED);
		leaf();
	}
	EXPECT("- main", 1);
	EXPECT("main leaf", 60);
}
