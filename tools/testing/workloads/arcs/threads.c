// SPDX-License-Identifier: MIT OR Apache-2.0
// Threads that return, exit early, are cancelled, have destructors, or still run at the end.
#include "expect.h"
#include <pthread.h>
#include <semaphore.h>

static pthread_key_t key;
static sem_t ready;

APART void leaf(void) { __asm__ volatile(""); }
APART void destroy(void *value) { leaf(); }
APART void *worker(void *value) { pthread_setspecific(key, &key); TIMES(1000) leaf(); return 0; }
APART void leave(void) { pthread_exit(0); }
APART void *quitter(void *value) { leave(); return 0; }
APART void *sleeper(void *value) { TIMES(5) leaf(); sem_post(&ready); for (;;) pause(); }

int main(void)
{
	pthread_t threads[4];

	pthread_key_create(&key, destroy);
	sem_init(&ready, 0, 0);
	TIMES(50) {
		for (int i = 0; i < 4; i++)
			pthread_create(&threads[i], 0, i ? worker : quitter, 0);
		for (int i = 0; i < 4; i++)
			pthread_join(threads[i], 0);
	}
	for (int i = 0; i < 3; i++) {
		pthread_create(&threads[i], 0, sleeper, 0);
		sem_wait(&ready);
	}
	pthread_cancel(threads[0]);
	pthread_join(threads[0], 0);
	EXPECT("- main", 1);
	EXPECT("- worker", 150);
	EXPECT("worker leaf", 150000);
	EXPECT("- destroy", 150);
	EXPECT("destroy leaf", 150);
	EXPECT("- quitter", 50);
	EXPECT("quitter leave", 50);
	EXPECT("- sleeper", 3);
	EXPECT("sleeper leaf", 15);
}
