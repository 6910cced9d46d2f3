// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Does to files what a profiler does not expect.
 *
 *   unruly overwrite FROM TO   writes FROM over TO through a shared mapping
 *   unruly inflate PROGRAM     makes the symbol table of PROGRAM claim 1 GiB of a hole
 *   unruly touch               keeps changing the time of its own program, until it is killed
 *   unruly unmount PROGRAM DEVICE ROUNDS
 *                              mounts DEVICE on m, runs PROGRAM, unmounts, and checks that the device
 *                              is free, so many times
 */

#include "workload.h"
#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>

static char *map(int file, size_t *size)
{
	char *bytes;

	*size = lseek(file, 0, SEEK_END);
	bytes = mmap(NULL, *size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	CHECK(bytes != MAP_FAILED);
	return bytes;
}

static void overwrite(const char *from, const char *to)
{
	size_t size, room;
	const char *source = map(open(from, O_RDWR), &size);
	volatile char *target = map(open(to, O_RDWR), &room);

	CHECK(size == room);
	/* After a read, tmpfs has made the page writable, so that the write causes no fault. */
	for (size_t at = 0; at < size; at++)
		if (target[at] != source[at])
			target[at] = source[at];
}

static void inflate(const char *program)
{
	int file = open(program, O_RDWR);
	size_t size;
	char *bytes = map(file, &size);
	Elf64_Shdr *section = (void *)(bytes + ((Elf64_Ehdr *)bytes)->e_shoff);

	while (section->sh_type != SHT_SYMTAB)
		section++;
	section->sh_size = 1 << 30;
	CHECK(ftruncate(file, size + section->sh_size) == 0);
}

static FUNCTION void touch(void)
{
	int file = open("/proc/self/exe", O_RDONLY);

	for (time_t time = 1;; time++) {
		CHECK(futimens(file, (struct timespec[]){ { time, 0 }, { time, 0 } }) == 0);
		SPIN(2000);
	}
}

static void unmount(const char *program, const char *device, int rounds)
{
	int status, exclusive;

	while (rounds-- > 0) {
		CHECK(mount(device, "m", "squashfs", MS_RDONLY, NULL) == 0);
		if (fork() == 0)
			_exit(execl(program, program, "2", NULL));
		CHECK(wait(&status) > 0 && status == 0);
		CHECK(umount("m") == 0);
		CHECK((exclusive = open(device, O_RDONLY | O_EXCL)) >= 0);
		close(exclusive);
	}
}

int main(int argc, char **argv)
{
	if (argc == 4 && !strcmp(argv[1], "overwrite"))
		overwrite(argv[2], argv[3]);
	else if (argc == 3 && !strcmp(argv[1], "inflate"))
		inflate(argv[2]);
	else if (argc == 5 && !strcmp(argv[1], "unmount"))
		unmount(argv[2], argv[3], atoi(argv[4]));
	else
		touch();
	return 0;
}
