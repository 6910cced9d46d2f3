// SPDX-License-Identifier: MIT OR Apache-2.0
// Enters the sandbox that its first argument names, and then calls functions for the first time.
#include "expect.h"
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_##action)
#define ON(name, action) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), RETURN(action)
#define ALLOW(name) ON(name, ALLOW)
#define PROGRAM(rules) (&(struct sock_fprog){ sizeof(rules) / sizeof(*rules), rules })

static struct sock_filter tight[] = { LOAD(nr), ALLOW(exit_group), ALLOW(exit), RETURN(KILL_PROCESS) };
// Whatever this program and the dynamic loader do is allowed, but not all that the hooks do.
static struct sock_filter picky[] = {
	LOAD(nr), ON(sigaltstack, KILL_PROCESS), ON(getppid, KILL_PROCESS), RETURN(ALLOW),
};
// The calls that the manual lists, and then this program's own. Mappings must not be executable.
static struct sock_filter roomy[] = {
	LOAD(nr), ALLOW(clock_gettime), ALLOW(close), ALLOW(fstat), ALLOW(futex), ALLOW(getcwd),
	ALLOW(getpid), ALLOW(getppid), ALLOW(gettid), ALLOW(madvise), ALLOW(munmap), ALLOW(nanosleep),
	ALLOW(openat), ALLOW(prctl), ALLOW(prlimit64), ALLOW(pwrite64), ALLOW(read),
	ALLOW(rt_sigprocmask), ALLOW(sigaltstack), ALLOW(tgkill), ALLOW(uname), ALLOW(unlinkat),
	ALLOW(write), ALLOW(getrusage), ALLOW(perf_event_open),
	ALLOW(brk), ALLOW(clone), ALLOW(clone3), ALLOW(exit), ALLOW(exit_group), ALLOW(getrandom),
	ALLOW(mprotect), ALLOW(rseq), ALLOW(rt_sigaction), ALLOW(set_robust_list), ALLOW(wait4),
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mmap, 0, 3), LOAD(args[2]),
	BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, PROT_EXEC, 1, 0), RETURN(ALLOW), RETURN(KILL_PROCESS),
};
static jmp_buf back;

APART void outside(void) { sink++; }
APART void inside(void) { sink--; }
APART void leap(void) { _longjmp(back, 1); }
QUIET static void work(void) { TIMES(100) inside(); if (!_setjmp(back)) leap(); }
QUIET static void *worker(void *unused) { work(); return 0; }
// Each jump takes the slow path, so this thread is nearly always among system calls.
QUIET static void *jumper(void *unused) { for (;;) if (!_setjmp(back)) leap(); }

int main(int argc, char **argv)
{
	const char *how = argv[1];
	pthread_t thread;
	int status;

	TIMES(10) outside();
	CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	// libseccomp probes the kernel in these two ways.
	CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_STRICT, 1, NULL) == -1 && errno == EINVAL);
	CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, NULL) == -1 && errno == EFAULT);
	if (!strcmp(how, "prctl"))
		CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PROGRAM(tight)));
	if (!strcmp(how, "seccomp"))
		CHECK(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, PROGRAM(tight)));
	if (!strcmp(how, "clock"))
		prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
	// A process that has a filter already, as in a container, cannot enter strict mode.
	if (!strcmp(how, "strict"))
		CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) || errno == EINVAL);
	if (!strcmp(how, "threads")) {
		pthread_create(&thread, 0, jumper, 0);
		usleep(5000);
		CHECK(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, PROGRAM(tight)));
		TIMES(1000000) inside();
		_exit(7);
	}
	if (!strcmp(how, "exec")) {
		CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PROGRAM(picky)));
		execl(argv[0], argv[0], "none", NULL);
	}
	if (!strcmp(how, "picky") || !strcmp(how, "roomy")) {
		CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, *how == 'p' ? PROGRAM(picky) : PROGRAM(roomy)));
		TIMES(2) CHECK(!pthread_create(&thread, 0, worker, 0) && !pthread_join(thread, 0));
		if (!fork())
			work(), _exit(0);
		CHECK(wait(&status) > 0 && status == 0);
	}
	work();
	if (!strcmp(how, "strict"))
		syscall(SYS_exit, 7);
	return 7;
}
