// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Usage: recorded-jit MILLISECONDS
 *
 * Spins below generated code that spoils the frame pointer, so that only the unwind record in its
 * jitdump leads on to `main`.
 */

#include "workload.h"
#include <fcntl.h>
#include <sys/mman.h>

static const uint8_t generated[16] = {
	0x55,			/* push %rbp */
	0x48, 0x83, 0xec, 0x20,	/* sub $32, %rsp */
	0x31, 0xed,		/* xor %ebp, %ebp */
	0xff, 0xd7,		/* call *%rdi */
	0x48, 0x83, 0xc4, 0x20,	/* add $32, %rsp */
	0x5d, 0xc3,		/* pop %rbp; ret */
};

/* The unwind rules of that code. A jitdump's rules are read as if they lay right after the code. */
static const uint8_t eh_frame[56] = {
	20, 0, 0, 0, 0, 0, 0, 0, 1, 'z', 'R', 0, 1, 0x78, 16, 1, 0x1b,
	0x0c, 7, 8, 0x90, 1, 0, 0,	/* CFA = rsp + 8, with the return address below it */
	28, 0, 0, 0, 28, 0, 0, 0, -48, -1, -1, -1, 16, 0, 0, 0, 0,
	0x41, 0x0e, 16, 0x86, 2,	/* 1: CFA = rsp + 16, and rbp is saved */
	0x44, 0x0e, 48,			/* 5: rsp + 48 */
	0x48, 0x0e, 16,			/* 13: rsp + 16 */
	0x41, 0x0e, 8, 0,		/* 14: rsp + 8 */
};

#define PUT(type, ...) CHECK(write(dump, (type[]){ __VA_ARGS__ }, sizeof((type[]){ __VA_ARGS__ })) > 0)
#define PUT_BYTES(bytes) CHECK(write(dump, bytes, sizeof(bytes)) > 0)

static void describe(char *code)
{
	char path[64];

	snprintf(path, sizeof(path), "jit-%d.dump", getpid());
	int dump = open(path, O_RDWR | O_CREAT | O_EXCL, 0600);

	PUT(uint32_t, 0x4a695444, 1, 40, 62, 0, getpid());
	PUT(uint64_t, now(), 0);
	CHECK(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, dump, 0) != MAP_FAILED);

	PUT(uint32_t, 4, 40 + sizeof(eh_frame));
	PUT(uint64_t, now(), sizeof(eh_frame), 0, 0);
	PUT_BYTES(eh_frame);

	PUT(uint32_t, 0, 56 + sizeof("generated") + sizeof(generated));
	PUT(uint64_t, now());
	PUT(uint32_t, getpid(), getpid());
	PUT(uint64_t, (uintptr_t)code, (uintptr_t)code, sizeof(generated), 0);
	PUT_BYTES("generated");
	PUT_BYTES(generated);
}

FUNCTION static void spin(void)
{
	for (long left = 1000000; left > 0; left--)
		__asm__ volatile("");
}

int main(int argc, char **argv)
{
	char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
			  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(argc == 2 && code != MAP_FAILED);
	memcpy(code, generated, sizeof(generated));
	describe(code);
	for (uint64_t end = now() + atol(argv[1]) * 1000000ull; now() < end;)
		((void (*)(void (*)(void)))code)(spin);
	return 0;
}
