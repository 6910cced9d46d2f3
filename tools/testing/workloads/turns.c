// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * turns HOW TURNS MILLISECONDS ALPHA OMEGA [NOISE]: lets two variants take turns.
 *
 * HOW is one of `ways` below. NOISE is what a second thread does meanwhile: mmap, mprotect or fork.
 */

#include "turn.h"
#include <dlfcn.h>
#include <linux/bpf.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define SPAN (1 << 16)

typedef void outer_t(long milliseconds);

static const char *const variants[] = { "alpha", "omega" };
static char **paths, *milliseconds;
static long length;

static int open_variant(int turn)
{
	int fd = open(paths[turn % 2], O_RDONLY | O_CLOEXEC);

	CHECK(fd >= 0);
	return fd;
}

static void run_program(int fd, char *name)
{
	pid_t child = vfork();
	int status;

	if (child == 0)
		_exit(fexecve(fd, (char *[]){ name, milliseconds, NULL }, environ));
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	close(fd);
}

static void spawn(int turn)
{
	run_program(open_variant(turn), paths[turn % 2]);
}

static void copy(int to, int turn)
{
	int from = open_variant(turn);

	CHECK(lseek(to, 0, SEEK_SET) == 0 && sendfile(to, from, NULL, 1 << 30) > 0);
	close(from);
}

static void memfd(int turn)
{
	int fd = memfd_create("program", MFD_CLOEXEC);

	copy(fd, turn);
	run_program(fd, "program");
}

static outer_t *load(int turn, void **library)
{
	outer_t *outer;

	CHECK((*library = dlopen(paths[turn % 2], RTLD_NOW)));
	CHECK((outer = dlsym(*library, turn % 2 ? "omega_outer" : "alpha_outer")));
	return outer;
}

static void reopen(int turn)
{
	void *library;
	outer_t *outer = load(turn, &library);

	TURN(variants[turn % 2], outer(length));
	dlclose(library);
}

/* Runs the outer function of the library that is mapped whole at `base`. */
static void run_mapped(char *base, int turn)
{
	static long offset;

	if (!offset) {
		void *library;
		char *outer = (char *)load(turn, &library);
		Dl_info info;

		CHECK(dladdr(outer, &info));
		offset = outer - (char *)info.dli_fbase;
		dlclose(library);
	}
	TURN(variants[turn % 2], ((outer_t *)(base + offset))(length));
}

static void fixed(int turn)
{
	static char *base;
	int fd = open_variant(turn);

	base = mmap(base, SPAN, PROT_READ | PROT_EXEC, MAP_PRIVATE | (base ? MAP_FIXED : 0), fd, 0);
	CHECK(base != MAP_FAILED && close(fd) == 0);
	run_mapped(base, turn);
}

/* The mapping stays as it is, and the file is rewritten under it. */
static void overwrite(int turn)
{
	static char *base;
	static int fd;

	if (!base) {
		fd = open("mapped.so", O_RDWR | O_CREAT, 0755);
		/* Through a mapping of fd itself, the file could change without a sign. */
		base = mmap(NULL, SPAN, PROT_READ | PROT_EXEC, MAP_SHARED, open("mapped.so", O_RDONLY), 0);
		CHECK(base != MAP_FAILED);
	}
	copy(fd, turn);
	run_mapped(base, turn);
}

static void module(int turn)
{
	int fd = open_variant(turn);
	char parameters[32];

	snprintf(parameters, sizeof(parameters), "milliseconds=%s", milliseconds);
	TURN(variants[turn % 2], CHECK(syscall(SYS_finit_module, fd, parameters, 0) == 0 &&
				       syscall(SYS_delete_module, variants[turn % 2], 0) == 0));
	close(fd);
}

static void bpf(int turn)
{
	struct bpf_insn code[4000] = { { .code = BPF_ALU64 | BPF_MOV | BPF_K } };
	int last = sizeof(code) / sizeof(*code) - 1, fd;
	char packet[64] = { 0 };
	union bpf_attr load = {
		.prog_type = BPF_PROG_TYPE_SOCKET_FILTER,
		.insn_cnt = last + 1,
		.insns = (uintptr_t)code,
		.license = (uintptr_t) "GPL",
	};

	for (int i = 1; i < last; i++)
		code[i] = (struct bpf_insn){ .code = BPF_ALU64 | BPF_DIV | BPF_K, .imm = 3 };
	code[last].code = BPF_JMP | BPF_EXIT;
	snprintf(load.prog_name, sizeof(load.prog_name), "%s_inner", variants[turn % 2]);
	CHECK((fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load))) >= 0);

	union bpf_attr run = { .test = { .prog_fd = fd, .repeat = 20, .data_in = (uintptr_t)packet,
					 .data_size_in = sizeof(packet) } };
	uint64_t end = now() + length * 1000000;

	TURN(variants[turn % 2], do CHECK(syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof(run)) == 0);
				 while (now() < end));
	close(fd);
}

static const struct {
	const char *name;
	void (*take)(int turn);
} ways[] = {
	{ "spawn", spawn }, { "memfd", memfd }, { "dlopen", reopen }, { "fixed", fixed },
	{ "overwrite", overwrite }, { "module", module }, { "bpf", bpf },
};

static void *make_noise(void *kind)
{
	char *pages = mmap(NULL, SPAN, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	prctl(PR_SET_NAME, "noise");
	for (unsigned int round = 0;; round++) {
		if (!strcmp(kind, "mmap"))
			munmap(mmap(NULL, SPAN, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), SPAN);
		else if (!strcmp(kind, "mprotect"))
			mprotect(pages + 4096, 4096, round % 2 ? PROT_READ : PROT_NONE);
		else if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0)
			_exit(0);
		else
			wait(NULL);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t noise;

	CHECK(argc >= 6);
	milliseconds = argv[3];
	length = atoi(milliseconds);
	paths = argv + 4;
	if (argc > 6)
		CHECK(pthread_create(&noise, NULL, make_noise, argv[6]) == 0);
	for (size_t way = 0; way < sizeof(ways) / sizeof(*ways); way++) {
		if (!strcmp(argv[1], ways[way].name)) {
			for (int turn = 0; turn < atoi(argv[2]); turn++)
				ways[way].take(turn);
			return 0;
		}
	}
	return 2;
}
