// SPDX-License-Identifier: MIT OR Apache-2.0
// fork, a fork behind libc's back, vfork and exec, with every descriptor closed on the way.
#include "expect.h"
#include <sys/syscall.h>
#include <sys/wait.h>

APART void leaf(void) { sink++; }
APART void second_life(void) { TIMES(9) leaf(); }
APART pid_t split(int raw) { return raw ? syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) : fork(); }
APART void replace(char *self) { execl(self, self, "2", "3", "4", "5", "6", "7", "8", "9", NULL); }

int main(int argc, char **argv)
{
	int status;

	if (argc > 1) {
		CHECK(argc == 9 && !strcmp(argv[5], "6") && !strcmp(argv[8], "9"));
		second_life();
		return 0;
	}
	for (int fd = 3; fd < 100; fd++)
		close(fd);
	TIMES(100) leaf();
	for (int raw = 0; raw < 2; raw++) {
		if (!split(raw)) {
			TIMES(7) leaf();
			_exit(3);
		}
		CHECK(wait(&status) > 0 && WEXITSTATUS(status) == 3);
	}
	if (!vfork())
		_exit(0);
	wait(0);
	replace("/nonexistent");
	EXPECT("- main", 2);
	EXPECT("main leaf", 100);
	EXPECT("main split", 2);
	EXPECT("main replace", 2);
	EXPECT("main second_life", 1);
	EXPECT("second_life leaf", 9);
	EXPECT("+main leaf", 14);
	replace(argv[0]);
}
