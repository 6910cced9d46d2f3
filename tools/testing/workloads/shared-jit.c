// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * shared-jit: a JIT whose code lies in each kind of shared memory. It runs the pieces in turn until
 * it is killed, and its perf map calls each by the kind of its memory.
 */

#include "workload.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/shm.h>

#define SIZE 0x4000
#define PLACE 0x1040
#define ALL (PROT_READ | PROT_WRITE | PROT_EXEC)

/* Sets up a frame, and counts its argument down. */
static const uint8_t loop[] = { 0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3 };

static void (*pieces[4])(long);
static int count;
static FILE *map;

static void compile(char *writable, char *runnable, const char *name)
{
	CHECK(writable != MAP_FAILED && runnable != MAP_FAILED);
	memcpy(writable + PLACE, loop, sizeof(loop));
	fprintf(map, "%p %zx %s\n", runnable + PLACE, sizeof(loop), name);
	pieces[count++] = (void (*)(long))(runnable + PLACE);
}

static void compile_in_two_views(int fd, const char *name)
{
	CHECK(ftruncate(fd, SIZE) == 0);
	compile(mmap(NULL, SIZE, PROT_WRITE, MAP_SHARED, fd, 0),
		mmap(NULL, SIZE, PROT_READ | PROT_EXEC, MAP_SHARED, fd, 0), name);
}

int main(void)
{
	int segment = shmget(IPC_PRIVATE, SIZE, 0700);
	char path[64], *memory;

	snprintf(path, sizeof(path), "/tmp/perf-%d.map", getpid());
	CHECK((map = fopen(path, "w")));
	compile_in_two_views(memfd_create("code", 0), "in_memfd");
	compile_in_two_views(open(".", O_TMPFILE | O_RDWR, 0700), "in_deleted_file");
	memory = mmap(NULL, SIZE, ALL, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	compile(memory, memory, "in_shared_memory");
	memory = shmat(segment, NULL, SHM_EXEC);
	shmctl(segment, IPC_RMID, NULL);
	compile(memory, memory, "in_system_v_segment");
	CHECK(fclose(map) == 0);
	for (int turn = 0;; turn++)
		pieces[turn % count](200000);
}
