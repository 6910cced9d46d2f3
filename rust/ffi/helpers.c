// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros, as functions that Rust can call. Logic belongs only in walks.h. */

#include "bindings.h"
#include "compat.h"
#include "arch_helpers.h"
#include "walks.h"

/* Contexts */
unsigned int oprofile_preempt_count(void) { return preempt_count(); }
bool oprofile_in_nmi(void) { return in_nmi(); }
bool oprofile_in_task(void) { return in_task(); }
bool oprofile_irqs_disabled(void) { return irqs_disabled(); }
struct pt_regs *oprofile_get_irq_regs(void) { return get_irq_regs(); }
bool oprofile_regs_irqs_disabled(struct pt_regs *regs) { return regs_irqs_disabled(regs); }
unsigned long oprofile_regs_sp(struct pt_regs *regs) { return kernel_stack_pointer(regs); }
bool oprofile_has_exit_work(void) { return local_softirq_pending() || need_resched(); }

/* CPUs */
unsigned long oprofile_irq_save(void) { unsigned long flags; local_irq_save(flags); return flags; }
void oprofile_irq_restore(unsigned long flags) { local_irq_restore(flags); }
bool oprofile_cpu_online(unsigned int cpu) { return cpu_online(cpu); }
int oprofile_cpu_to_node(unsigned int cpu) { return cpu_to_node(cpu); }
void oprofile_cpus_read_lock(void) { cpus_read_lock(); }
void oprofile_cpus_read_unlock(void) { cpus_read_unlock(); }
int oprofile_call_on(int cpu, void (*func)(void *), void *data, bool wait) { return smp_call_function_single(cpu, func, data, wait); }
int oprofile_print_cpus(char *to, size_t size, const unsigned long *cpus) { return scnprintf(to, size, "%*pbl\n", nr_cpu_ids, cpus); }

/* Tasks */
unsigned int oprofile_task_cpu(struct task_struct *task) { return task_cpu(task); }
struct mm_struct *oprofile_user_mm(struct task_struct *task) { return is_user_task(task) ? task->mm : NULL; }
bool oprofile_in_execve(struct task_struct *task) { return task->in_execve; }
int oprofile_mm_users(struct mm_struct *mm) { return atomic_read(&mm->mm_users); }
bool oprofile_is_oom_victim(struct task_struct *task) { return tsk_is_oom_victim(task); }
pid_t oprofile_task_ppid_nr(struct task_struct *task) { return task_ppid_nr(task); }
struct task_struct *oprofile_tgid_task(struct task_struct *task) { guard(rcu)(); return pid_task(task_tgid(task), PIDTYPE_TGID); }
struct pt_regs *oprofile_task_pt_regs(struct task_struct *task) { return task_pt_regs(task); }
pid_t oprofile_inner_tgid(struct task_struct *task) { guard(rcu)(); return task_tgid_nr_ns(task, task_active_pid_ns(task)); }
bool oprofile_task_is_runnable(struct task_struct *task) { return task_is_runnable(task); }
bool oprofile_is_own_code(unsigned long address) { return within_module(address, THIS_MODULE); }

/* Moves id on to the next ID that is in use, or to 0. Gives a reference to its thread, if it has one. */
struct task_struct *oprofile_thread_from(int *id)
{
	struct pid *pid;

	guard(rcu)();
	pid = find_ge_pid(*id, &init_pid_ns);
	*id = pid_nr(pid);
	return get_pid_task(pid, PIDTYPE_PID);
}

/* Cgroups of the unified hierarchy */
#ifdef CONFIG_CGROUPS
struct cgroup *oprofile_task_cgroup(struct task_struct *task) { return rcu_dereference_raw(task->cgroups)->dfl_cgrp; }
struct cgroup *oprofile_cgroup_parent(struct cgroup *cgroup) { return cgroup_parent(cgroup); }
u64 oprofile_cgroup_id(struct cgroup *cgroup) { return cgroup_id(cgroup); }
int oprofile_cgroup_path(struct cgroup *cgroup, char *to, size_t size) { return cgroup_path(cgroup, to, size); }
#else
struct cgroup *oprofile_task_cgroup(struct task_struct *task) { return NULL; }
struct cgroup *oprofile_cgroup_parent(struct cgroup *cgroup) { return NULL; }
u64 oprofile_cgroup_id(struct cgroup *cgroup) { return 0; }
int oprofile_cgroup_path(struct cgroup *cgroup, char *to, size_t size) { return -ENOENT; }
#endif

/* Address spaces */
unsigned int oprofile_mm_seq(struct mm_struct *mm) { return raw_read_seqcount(&mm->mm_lock_seq); }
unsigned long oprofile_mm_vdso(struct mm_struct *mm) { return (unsigned long)mm->context.vdso; }
unsigned long oprofile_vma_start(struct vm_area_struct *vma) { return READ_ONCE(vma->vm_start); }
unsigned long oprofile_vma_end(struct vm_area_struct *vma) { return READ_ONCE(vma->vm_end); }
unsigned long oprofile_vma_flags(struct vm_area_struct *vma) { return READ_ONCE(vma->vm_flags); }
bool oprofile_vma_is_anonymous(struct vm_area_struct *vma) { return vma_is_anonymous(vma); }
bool oprofile_vma_is_attached(struct vm_area_struct *vma) { return vma_is_attached(vma); }

struct vm_area_struct *oprofile_vma_walk(struct mm_struct *mm, unsigned long address,
					 unsigned long *first, unsigned long *last)
{
	MA_STATE(mas, &mm->mm_mt, address, address);
	void *entry;

	guard(rcu)();
	entry = mas_walk(&mas);
	*first = mas.index;
	*last = mas.last;
	return xa_is_zero(entry) ? NULL : entry;
}

/* Pages */
struct folio *oprofile_page_folio(struct page *page) { return page_folio(page); }
struct address_space *oprofile_folio_mapping(struct folio *f) { return READ_ONCE(f->mapping); }
pgoff_t oprofile_page_pgoff(struct folio *f, struct page *page) { return page_pgoff(f, page); }
bool oprofile_folio_put_unless_last(struct folio *f) { return atomic_add_unless(&f->_refcount, -1, 1); }
void oprofile_folio_put(struct folio *f) { folio_put(f); }
unsigned long oprofile_totalram_pages(void) { return totalram_pages(); }

/* User memory */
void oprofile_pagefault_disable(void) { pagefault_disable(); }
void oprofile_pagefault_enable(void) { pagefault_enable(); }

/* The two reads below return their results in registers. */
struct oprofile_pair { u64 first, second; };

/* Gives the word at an address, and 0 or an error number. */
struct oprofile_pair oprofile_get_user(unsigned long from)
{
	u64 __user *source = (u64 __user *)from;
	u64 word;

	scoped_user_read_access(source, fault)
		unsafe_get_user(word, source, fault);
	return (struct oprofile_pair){ word, 0 };
fault:
	return (struct oprofile_pair){ 0, EFAULT };
}

/* Gives the two words at an address, or all ones after a fault. */
struct oprofile_pair oprofile_get_user_pair(unsigned long from)
{
	u64 __user *words = (u64 __user *)from;
	struct oprofile_pair pair;

	scoped_user_read_access_size(words, 2 * sizeof(u64), fault) {
		unsafe_get_user(pair.first, words, fault);
		unsafe_get_user(pair.second, words + 1, fault);
	}
	return pair;
fault:
	return (struct oprofile_pair){ U64_MAX, U64_MAX };
}

/* Files */
bool oprofile_file_ref_get(struct file *file) { return file_ref_get(&file->f_ref); }
const struct path *oprofile_file_path(struct file *file) { return &file->f_path; }
const struct path *oprofile_file_user_path(struct file *file) { return file_user_path(file); }
bool oprofile_d_unlinked(struct dentry *dentry) { return d_unlinked(dentry); }
unsigned int oprofile_inode_nlink(struct inode *inode) { return READ_ONCE(inode->i_nlink); }
bool oprofile_inode_has_version(struct inode *inode) { return IS_I_VERSION(inode); }
bool oprofile_inode_writably_mapped(struct inode *inode) { return mapping_writably_mapped(&inode->i_data); }
u32 oprofile_inode_ctime_nsec(struct inode *inode) { return inode_get_ctime_nsec(inode); }
u32 oprofile_inode_dev(struct inode *inode) { return new_encode_dev(inode->i_sb->s_dev); }
u64 oprofile_sb_diskseq(struct super_block *sb) { return READ_ONCE(sb->s_bdev->bd_disk->diskseq); }
bool oprofile_sb_owns_bdi(struct super_block *sb) { return READ_ONCE(sb->s_iflags) & SB_I_PERSB_BDI; }
u64 oprofile_sb_bdi_id(struct super_block *sb) { return READ_ONCE(sb->s_bdi)->id; }
struct vfsmount *oprofile_internal_mount(struct dentry *root) { return vfs_create_mount(&(struct fs_context){ .root = root, .sb_flags = SB_KERNMOUNT }); }
struct mnt_idmap *oprofile_mnt_idmap(struct vfsmount *mnt) { return mnt_idmap(mnt); }
const struct cred *oprofile_current_cred(void) { return current_cred(); }

/* oprofilefs */
void oprofile_fc_set_ops(struct fs_context *fc, const struct fs_context_operations *ops) { fc->ops = ops; }
void oprofile_inode_set_fop(struct inode *inode, const struct file_operations *fop) { inode->i_fop = fop; }
int oprofile_perf_allow_kernel(void) { return perf_allow_kernel(); }
int oprofile_locked_down(void) { return security_locked_down(LOCKDOWN_PERF); }
const char *oprofile_uts_release(void) { return init_utsname()->release; }
const char *oprofile_uts_version(void) { return init_utsname()->version; }
const char *oprofile_uts_nodename(void) { return init_utsname()->nodename; }

/* Perf events, whose types are opaque in `kernel::bindings` */
void *oprofile_perf_context(struct perf_event *event) { return event->overflow_handler_context; }
/* U64_MAX is MAX_INTERRUPTS, which kernel/events/core.c defines privately. */
bool oprofile_perf_throttled(struct perf_event *event) { return event->hw.interrupts == U64_MAX; }
struct device *oprofile_perf_device(struct perf_event *event) { return event->pmu->dev; }
u32 oprofile_pmu_type(struct device *dev) { return ((struct pmu *)dev_get_drvdata(dev))->type; }
bool oprofile_perf_has_raw(struct perf_sample_data *data) { return data->sample_flags & PERF_SAMPLE_RAW; }
const void *oprofile_perf_raw(struct perf_sample_data *data) { return data->raw->frag.data; }
u32 oprofile_perf_raw_size(struct perf_sample_data *data) { return data->raw->frag.size; }
const struct perf_event_attr *oprofile_perf_attr(struct perf_event *event) { return &event->attr; }

/* The event of a file from perf_event_open(), or NULL. Only the kernel names its anonymous inodes. */
struct perf_event *oprofile_file_perf_event(struct file *file)
{
	struct dentry *dentry = file->f_path.dentry;

	if (dentry->d_sb->s_magic != ANON_INODE_FS_MAGIC || strcmp(dentry->d_name.name, "[perf_event]"))
		return NULL;
	return file->private_data;
}

/* Probes */
#ifdef CONFIG_EVENT_TRACING
struct event_filter *oprofile_perf_filter(struct perf_event *event) { return READ_ONCE(event->filter); }
bool oprofile_filter_matches(struct event_filter *filter, const void *record) { return filter_match_preds(filter, (void *)record); }
#else
struct event_filter *oprofile_perf_filter(struct perf_event *event) { return NULL; }
bool oprofile_filter_matches(struct event_filter *filter, const void *record) { return true; }
#endif
struct inode *oprofile_real_inode(struct file *file) { return d_real_inode(file->f_path.dentry); }

bool oprofile_has_page_cache(struct inode *inode) { return S_ISREG(inode->i_mode) && (inode->i_mapping->a_ops->read_folio || shmem_mapping(inode->i_mapping)); }

#ifdef CONFIG_KPROBES
int oprofile_register_kprobe(struct kprobe *probe, const char *name, kprobe_pre_handler_t handler)
{
	int error;

	probe->symbol_name = name;
	probe->pre_handler = handler;
	probe->flags = KPROBE_FLAG_DISABLED;
	error = register_kprobe(probe);
	if (error)
		return error;
	/* A function that is hidden from ftrace may be one that an NMI calls while the probe steps over it. */
	error = IS_ENABLED(CONFIG_KPROBES_ON_FTRACE) && !kprobe_ftrace(probe) ? -EINVAL : enable_kprobe(probe);
	if (error)
		unregister_kprobe(probe);
	return error;
}

u64 oprofile_unregister_kprobe(struct kprobe *probe) { unregister_kprobe(probe); return probe->nmissed; }
void oprofile_rewind_to_kprobe(struct kprobe *probe, struct pt_regs *regs) { instruction_pointer_set(regs, (unsigned long)probe->addr); }
#endif

/* Deferred work and hooks */
void oprofile_hrtimer_set_expires(struct hrtimer *timer, ktime_t time) { hrtimer_set_expires(timer, time); }
/* On PREEMPT_RT a plain item runs in a thread, which a real-time task can starve. */
void oprofile_init_irq_work(struct irq_work *work, void (*func)(struct irq_work *)) { *work = IRQ_WORK_INIT_HARD(func); }
void oprofile_init_work(struct work_struct *work, work_func_t func) { INIT_WORK(work, func); }
void oprofile_init_delayed_work(struct delayed_work *work, work_func_t func) { INIT_DELAYED_WORK(work, func); }
bool oprofile_queue_work(struct workqueue_struct *queue, struct work_struct *work) { return queue_work(queue, work); }
struct workqueue_struct *oprofile_alloc_workqueue(const char *name, unsigned int flags) { return alloc_workqueue("%s", flags, 0, name); }
bool oprofile_queue_delayed_work(struct workqueue_struct *queue, struct delayed_work *work, unsigned long delay) { return queue_delayed_work(queue, work, delay); }
int oprofile_register_pm(struct notifier_block *block) { return register_pm_notifier(block); }
int oprofile_unregister_pm(struct notifier_block *block) { return unregister_pm_notifier(block); }
struct kset *oprofile_module_set(void) { return THIS_MODULE->mkobj.kobj.kset; }

/* The other half of tracepoint_synchronize_unregister() serves only system-call tracepoints. */
void oprofile_tracepoint_synchronize(void) { synchronize_srcu_expedited(&tracepoint_srcu); }

#ifdef CONFIG_KUNIT
struct file *oprofile_shmem_file(const char *name, loff_t size) { return shmem_file_setup(name, size, EMPTY_VMA_FLAGS); }
#endif
