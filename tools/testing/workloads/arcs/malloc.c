// SPDX-License-Identifier: MIT OR Apache-2.0
// An instrumented allocator that holds its lock across calls, and replacements for more of libc.
#include "expect.h"
#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static _Alignas(16) char arena[1 << 22];
static size_t used;
static long mallocs, callocs, frees, lengths;

APART void *carve(size_t size) { used += (size + 15) & ~15; return arena + sizeof arena - used; }

APART void *malloc(size_t size)
{
	CHECK(!pthread_mutex_lock(&lock));
	void *block = carve(size);
	mallocs++;
	pthread_mutex_unlock(&lock);
	return block;
}

APART void *calloc(size_t count, size_t size) { callocs++; return malloc(count * size); }
APART void free(void *block) { __atomic_fetch_add(&frees, 1, __ATOMIC_RELAXED); }

// The hooks use this themselves, and those calls must not be counted.
APART void *memcpy(void *to, const void *from, size_t size)
{
	for (volatile size_t at = 0; at < size; at++)
		((char *)to)[at] = ((const char *)from)[at];
	return to;
}

APART void *worker(void *unused) { TIMES(1000) free(strdup("text")); return 0; }

// Its first hook comes while it holds the lock. Setting any of glibc's keys but the first 32 would
// call calloc from there.
QUIET void *holder(void *unused)
{
	CHECK(!pthread_mutex_lock(&lock));
	carve(0);
	pthread_mutex_unlock(&lock);
	return 0;
}

QUIET __attribute__((constructor)) void take_keys(void)
{
	pthread_key_t key;
	TIMES(32) pthread_key_create(&key, 0);
}

int main(void)
{
	pthread_t threads[4];
	char report[200];

	for (int i = 0; i < 4; i++)
		pthread_create(&threads[i], 0, i ? worker : holder, 0);
	for (int i = 0; i < 4; i++)
		pthread_join(threads[i], 0);
	// dprintf would allocate.
	lengths = snprintf(report, sizeof report,
			   "- main 1\n- worker 3\n- carve 1\n"
			   "* malloc %ld\nmalloc carve %ld\n* calloc %ld\n* free %ld\n",
			   mallocs, mallocs, callocs, frees);
	_exit(write(1, report, lengths) != lengths);
}
