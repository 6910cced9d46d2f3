// SPDX-License-Identifier: MIT OR Apache-2.0
/* One process, in which 4,000 threads begin and end, 100 at a time. */
#include <pthread.h>

#define BATCH 100

static void *work(void *unused)
{
	for (volatile int i = 0; i < 20000; i++)
		;
	return unused;
}

int main(void)
{
	pthread_t threads[BATCH];

	for (int round = 0; round < 40; round++) {
		for (int i = 0; i < BATCH; i++)
			if (pthread_create(&threads[i], NULL, work, NULL))
				return 1;
		for (int i = 0; i < BATCH; i++)
			pthread_join(threads[i], NULL);
	}
	return 0;
}
