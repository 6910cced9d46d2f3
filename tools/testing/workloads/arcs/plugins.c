// SPDX-License-Identifier: MIT OR Apache-2.0
// Loads red.so, tan.so and sky.so at one address, and at one path, and then from two threads.
#include "expect.h"
#include <dlfcn.h>
#include <pthread.h>

APART void *use(const char *path, int calls)
{
	void *library = dlopen(path, RTLD_NOW);
	CHECK(library);
	void (*entry)(void) = dlsym(library, "entry");
	TIMES(calls) entry();
	dlclose(library);
	return entry;
}

APART void *churn(void *path) { TIMES(100) use(path, 1); return 0; }

int main(void)
{
	pthread_t threads[2];

	use("./red.so", 1);
	TIMES(3) CHECK(use("./red.so", 10) == use("./tan.so", 200));

	// Rewritten in place, and then deleted while it is loaded.
	CHECK(!system("cat red.so >same.so"));
	use("./same.so", 3000);
	CHECK(!system("cat sky.so >same.so"));
	void *held = dlopen("./same.so", RTLD_NOW);
	use("./same.so", 40000);
	unlink("same.so");
	use("./same.so", 5);
	dlclose(held);

	pthread_create(&threads[0], 0, churn, "./red.so");
	pthread_create(&threads[1], 0, churn, "./tan.so");
	pthread_join(threads[0], 0);
	pthread_join(threads[1], 0);
	EXPECT("- main", 1);
	EXPECT("main use", 10);
	EXPECT("- churn", 2);
	EXPECT("churn use", 200);
	EXPECT("use entry", 3131 + 700 + 40005);
	EXPECT("entry red", 3131);
	EXPECT("entry tan", 700);
	EXPECT("entry sky", 40005);
}
