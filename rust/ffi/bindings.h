/* SPDX-License-Identifier: GPL-2.0 */
/* The headers that the driver needs, and the constants that bindgen cannot evaluate. */

#include <linux/backing-dev-defs.h>
#include <linux/blkdev.h>
#include <linux/cgroup.h>
#include <linux/cpu.h>
#include <linux/cpuhotplug.h>
#include <linux/device.h>
#include <linux/fs.h>
#include <linux/fs_context.h>
#include <linux/fsnotify_backend.h>
#include <linux/interrupt.h>
#include <linux/irq_work.h>
#include <linux/iversion.h>
#include <linux/kallsyms.h>
#include <linux/kprobes.h>
#include <linux/kthread.h>
#include <linux/magic.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/oom.h>
#include <linux/oprofile.h>
#include <linux/pagemap.h>
#include <linux/perf_event.h>
#include <linux/pid_namespace.h>
#include <linux/random.h>
#include <linux/sched/mm.h>
#include <linux/sched/task_stack.h>
#include <linux/shmem_fs.h>
#include <linux/stacktrace.h>
#include <linux/suspend.h>
#include <linux/trace_events.h>
#include <linux/tracepoint.h>
#include <linux/uaccess.h>
#include <linux/uprobes.h>
#include <linux/utsname.h>
#include <asm/irq_regs.h>

enum {
	OPROFILE_ELF_MACHINE = ELF_ARCH,
	OPROFILE_FMODE_OPENED = (__force u32)FMODE_OPENED,
	OPROFILE_FUSE_MAGIC = FUSE_SUPER_MAGIC,
	OPROFILE_KSYM_SYMBOL_LEN = KSYM_SYMBOL_LEN,
	OPROFILE_PERF_ATTR_SIZE = sizeof(struct perf_event_attr),
	OPROFILE_PID_MAX_LIMIT = PID_MAX_LIMIT,
	OPROFILE_REQUEST_OPEN_COOKIE = OPROFILE_IOC_OPEN_COOKIE,
	OPROFILE_REQUEST_CHECK_COOKIE = OPROFILE_IOC_CHECK_COOKIE,
	OPROFILE_REQUEST_RELEASE_COOKIE = OPROFILE_IOC_RELEASE_COOKIE,
	OPROFILE_REQUEST_LOAD_TABLE = OPROFILE_IOC_LOAD_TABLE,
	OPROFILE_REQUEST_LOCATE_COOKIE = OPROFILE_IOC_LOCATE_COOKIE,
	OPROFILE_REQUEST_FORGET_COOKIES = OPROFILE_IOC_FORGET_COOKIES,
	OPROFILE_REQUEST_ADD_PROBE = OPROFILE_IOC_ADD_PROBE,
	OPROFILE_REQUEST_ADD_SCOPE = OPROFILE_IOC_ADD_SCOPE,
	OPROFILE_TICK_NSEC = TICK_NSEC,
	OPROFILE_UTS_LEN = __NEW_UTS_LEN,
	OPROFILE_VM_EXEC = VM_EXEC,
	OPROFILE_VM_DEVICE = VM_IO | VM_PFNMAP | VM_MIXEDMAP,
	OPROFILE_VM_HUGETLB = VM_HUGETLB,
	OPROFILE_VM_MAYSHARE = VM_MAYSHARE,
};
