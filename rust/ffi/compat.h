/* SPDX-License-Identifier: GPL-2.0 */
/*
 * All that depends on the kernel's version or configuration, but for what is in rust/sys/compat.rs.
 *
 * Much of what the driver relies on could change without breaking its build. So it builds only for a
 * series in which the following have been read, and on which `make test-kernels` has passed:
 *
 * - VMAs and files are type-stable, and a writer marks a VMA before it changes it (rust/sys/mm/vma.rs).
 * - The maple tree links a new node before it marks the old one dead, so that an NMI cannot spin.
 * - Tracepoints are readers of tracepoint_srcu, and leave preemption on, so that probes may sleep.
 * - file_user_path() gives the path of the overlay for a backing file of overlayfs.
 * - A throttled perf event has MAX_INTERRUPTS, which is U64_MAX, before its handler is called.
 * - perf_sample_event_took() averages over 128 samples (rust/sources/pace.rs).
 * - The text of sprint_symbol(), and the names of BPF's code (rust/sampler/generated.rs).
 * - An exiting task releases its futexes before it wakes the task that waits for it (rust/sys/task.rs).
 * - A module's code has pages of its own, and is freed only after the notifier has run.
 */

#include <linux/futex.h>
#include <linux/version.h>
#include <trace/events/sched.h>
#include <trace/events/task.h>

#if LINUX_VERSION_CODE < KERNEL_VERSION(7, 2, 0) || LINUX_VERSION_CODE >= KERNEL_VERSION(7, 4, 0)
#error "oprofile.ko has not been checked against this series of Linux; see rust/ffi/compat.h"
#endif

#if LINUX_VERSION_CODE < KERNEL_VERSION(7, 3, 0)
/* Modules cannot ask this here. */
int oprofile_perf_allow_cpu(void) { return 0; }
#else
int oprofile_perf_allow_cpu(void) { return perf_allow_cpu(); }
#endif

#ifdef CONFIG_FUTEX
bool oprofile_futexes_released(struct task_struct *task) { return READ_ONCE(task->futex.state) != FUTEX_STATE_OK; }
#else
bool oprofile_futexes_released(struct task_struct *task) { return true; }
#endif

#ifndef CONFIG_PER_VMA_LOCK
#error "oprofile.ko needs CONFIG_PER_VMA_LOCK to find mappings from an interrupt"
#endif
#if !defined(CONFIG_TRACEPOINTS) || !defined(CONFIG_KALLSYMS) || !defined(CONFIG_PERF_EVENTS)
#error "oprofile.ko needs CONFIG_TRACEPOINTS, CONFIG_KALLSYMS and CONFIG_PERF_EVENTS"
#endif
#if !defined(CONFIG_STACKTRACE) || !defined(CONFIG_SYSFS)
#error "oprofile.ko needs CONFIG_STACKTRACE and CONFIG_SYSFS"
#endif
#ifndef CONFIG_FSNOTIFY
#error "oprofile.ko needs CONFIG_FSNOTIFY, which CONFIG_INOTIFY_USER selects"
#endif

/* Probes are registered as void pointers. These are the prototypes that they have in Rust. */
#define PROBE(name, ...) check_trace_callback_type_##name((void (*)(void *, __VA_ARGS__))NULL)

static inline void check_probes(void)
{
	PROBE(sched_exit_tp, bool);
	PROBE(sched_migrate_task, struct task_struct *, int);
	PROBE(sched_process_exec, struct task_struct *, pid_t, struct linux_binprm *);
	PROBE(sched_process_exit, struct task_struct *, bool);
	PROBE(sched_process_fork, struct task_struct *, struct task_struct *);
	PROBE(sched_wakeup_new, struct task_struct *);
	PROBE(sched_waking, struct task_struct *);
	PROBE(task_newtask, struct task_struct *, u64);
}
