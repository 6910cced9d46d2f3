// SPDX-License-Identifier: MIT OR Apache-2.0
/* kvm-guest SECONDS: runs a virtual machine that spins in real mode. */

#include "workload.h"
#include <fcntl.h>
#include <linux/kvm.h>
#include <signal.h>
#include <sys/ioctl.h>

static unsigned char memory[4096] __attribute__((aligned(4096)));

static void end(int signal) { _exit(signal != SIGALRM); }

int main(int argc, char **argv)
{
	/* A processor starts 16 bytes below 4 GiB. The instruction there jumps to itself. */
	struct kvm_userspace_memory_region region = {
		.guest_phys_addr = 0xfffff000, .memory_size = sizeof(memory), .userspace_addr = (uintptr_t)memory,
	};
	int machine = ioctl(open("/dev/kvm", O_RDWR), KVM_CREATE_VM, 0);

	CHECK(argc == 2 && machine >= 0);
	memcpy(&memory[0xff0], "\xeb\xfe", 2);
	CHECK(ioctl(machine, KVM_SET_USER_MEMORY_REGION, &region) == 0);
	signal(SIGALRM, end);
	alarm(atoi(argv[1]));
	ioctl(ioctl(machine, KVM_CREATE_VCPU, 0), KVM_RUN, 0);
	perror("the guest has stopped");
	return 1;
}
