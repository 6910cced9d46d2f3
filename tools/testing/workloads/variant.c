// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Built twice, with VARIANT as alpha and as omega. The two builds have the same code at the same
 * addresses, under different names.
 *
 * As a program: variant MILLISECONDS [EXECS OTHER [thread]] takes a turn, and then becomes OTHER,
 * perhaps from a second thread, until the execs are used up.
 */

#include "turn.h"
#include <pthread.h>

#define PASTE(a, b) a##b
#define OWN(variant, suffix) PASTE(variant, suffix)
#define QUOTE(word) #word
#define TEXT(word) QUOTE(word)

/* Calling the clock would need relocations, and `turns` maps this code without applying any. */
#ifdef __x86_64__
#define TICKS() __builtin_ia32_rdtsc()
/* This assumes a TSC of 2.5 GHz. */
#define TICKS_PER_MILLISECOND 2500000
#else
#define REGISTER(name) ({ uint64_t value; __asm__ volatile("mrs %0, " name : "=r"(value)); value; })
#define TICKS() REGISTER("cntvct_el0")
#define TICKS_PER_MILLISECOND (REGISTER("cntfrq_el0") / 1000)
#endif

#ifdef FAR
__attribute__((section(".far")))
#endif
static FUNCTION void OWN(VARIANT, _inner)(long milliseconds)
{
	for (uint64_t end = TICKS() + milliseconds * TICKS_PER_MILLISECOND; TICKS() < end;)
		SPIN(200);
}

FUNCTION void OWN(VARIANT, _outer)(long milliseconds)
{
	OWN(VARIANT, _inner)(milliseconds);
}

#ifndef LIBRARY
static void *run(void *arguments)
{
	char **argv = arguments, execs[16];
	long milliseconds = atoi(argv[1]);

	TURN(TEXT(VARIANT), OWN(VARIANT, _outer)(milliseconds));
	if (!argv[2] || atoi(argv[2]) == 0)
		exit(0);
	snprintf(execs, sizeof(execs), "%d", atoi(argv[2]) - 1);
	CHECK(execl(argv[3], argv[3], argv[1], execs, argv[0], argv[4], NULL) == 0);
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	CHECK(argc >= 2);
	if (argc < 5)
		run(argv);
	CHECK(pthread_create(&thread, NULL, run, argv) == 0);
	return pthread_join(thread, NULL);
}
#endif
