// SPDX-License-Identifier: GPL-2.0
/*
 * A model of the PMUs that QEMU lacks: ibs_fetch, ibs_op, and one for ordinary counters.
 *
 * It stands where the kernel's own drivers would, refuses what they refuse, and calls overflow
 * handlers from real NMIs. The perf core times and throttles it as it does them, through two functions
 * that are not exported, and whose addresses are parameters. It counts nothing. In debugfs, pmu_model/ has:
 *
 *   replay     each `struct replay` that is written is delivered on the writer's CPU
 *   events     a line for each event that is active on CPU 0
 *   delivered  how many overflows there have been
 *
 * With `interval_us`, each CPU also sends NMIs to the next, where all active events overflow. A suspend
 * stops the events of CPU 0 behind the back of the core, as firmware does.
 */

#include <linux/debugfs.h>
#include <linux/hash.h>
#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/sched/clock.h>
#include <linux/seq_file.h>
#include <linux/suspend.h>
#include <asm/apic.h>
#include <asm/nmi.h>

enum { FETCH, OP, CORE, UNITS };
enum { SLOTS = 10, ZEN4_CAPS = 0xbff };

struct replay {
	u64 unit;
	u64 size;
	u8 raw[80];
};

struct model {
	struct perf_event *active[SLOTS];
	struct replay *replay;
	unsigned int cpu;
	bool ticked;
	u64 sequence;
	struct hrtimer timer;
};

static unsigned int interval_us;
module_param(interval_us, uint, 0444);
static unsigned long overflow_at, took_at;
module_param(overflow_at, ulong, 0);
module_param(took_at, ulong, 0);

static const char *const names[UNITS] = { "ibs_fetch", "ibs_op", "model_core" };
static struct pmu pmus[UNITS];
static DEFINE_PER_CPU(struct model, models);
static atomic_t delivered;
static struct dentry *directory;

static int model_event_init(struct perf_event *event)
{
	struct perf_event_attr *attr = &event->attr;
	int unit = event->pmu - pmus;

	if (unit == CORE) {
		bool known = attr->type == PERF_TYPE_HARDWARE && attr->config <= PERF_COUNT_HW_INSTRUCTIONS;

		return known || attr->type == PERF_TYPE_RAW ? 0 : -ENOENT;
	}
	if (attr->type != event->pmu->type)
		return -ENOENT;
	if (attr->config & ~(unit == OP ? IBS_OP_CNT_CTL : IBS_FETCH_RAND_EN))
		return -EINVAL;
	if (attr->exclude_user || attr->exclude_kernel || attr->exclude_hv || attr->exclude_host ||
	    attr->exclude_guest || attr->exclude_idle)
		return -EINVAL;
	return attr->sample_period < (unit == OP ? 0x90 : 0x10) ? -EINVAL : 0;
}

static int replace(struct perf_event *old, struct perf_event *new)
{
	struct perf_event **active = this_cpu_ptr(&models)->active;

	for (int slot = 0; slot < SLOTS; slot++) {
		if (active[slot] == old) {
			WRITE_ONCE(active[slot], new);
			return 0;
		}
	}
	return -EAGAIN;
}

static int model_add(struct perf_event *event, int flags)
{
	struct perf_event **active = this_cpu_ptr(&models)->active;

	/* Each unit of IBS takes one event. */
	for (int slot = 0; slot < SLOTS; slot++)
		if (event->pmu != &pmus[CORE] && active[slot] && active[slot]->pmu == event->pmu)
			return -ENOSPC;
	event->hw.state = flags & PERF_EF_START ? 0 : PERF_HES_STOPPED;
	return replace(NULL, event);
}

static void model_del(struct perf_event *event, int flags) { replace(event, NULL); }
static void model_start(struct perf_event *event, int flags) { WRITE_ONCE(event->hw.state, 0); }
static void model_stop(struct perf_event *event, int flags) { WRITE_ONCE(event->hw.state, PERF_HES_STOPPED); }
static void model_read(struct perf_event *event) { }

static void overflow(struct perf_event *event, struct pt_regs *regs, void *bytes, u32 size)
{
	struct perf_raw_record raw = { .frag = { .data = bytes, .size = size } };
	struct perf_sample_data data;

	perf_sample_data_init(&data, 0, event->attr.sample_period);
	perf_sample_save_raw_data(&data, event, &raw);
	atomic_inc(&delivered);
	((typeof(perf_event_overflow) *)overflow_at)(event, &data, regs);
}

/* Tags the interrupted instruction. The last registers are multiples of a sequence number. */
static void overflow_here(struct perf_event *event, struct pt_regs *regs, u64 sequence)
{
	struct {
		u32 caps;
		u64 regs[8];
	} __packed raw = { ZEN4_CAPS, { 0, regs->ip } };

	for (int index = 3; index < 8; index++)
		raw.regs[index] = sequence * index;
	overflow(event, regs, &raw, event->pmu == &pmus[OP] ? 68 : 36);
}

static int model_nmi(unsigned int type, struct pt_regs *regs)
{
	struct model *model = this_cpu_ptr(&models);
	struct replay *replay = READ_ONCE(model->replay);
	bool ticked = xchg(&model->ticked, false), overflowed = false;
	u64 began = sched_clock();

	model->sequence += ticked;
	for (int slot = 0; slot < SLOTS; slot++) {
		struct perf_event *event = READ_ONCE(model->active[slot]);

		if (!event || READ_ONCE(event->hw.state))
			continue;
		if (replay && event->pmu == &pmus[replay->unit])
			overflow(event, regs, replay->raw, replay->size);
		if (ticked)
			overflow_here(event, regs, model->sequence);
		overflowed = true;
	}
	if (overflowed)
		((typeof(perf_sample_event_took) *)took_at)(sched_clock() - began);
	if (replay)
		WRITE_ONCE(model->replay, NULL);
	/* One NMI can do the work of the next, which must not count as unknown then. */
	return NMI_HANDLED;
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	unsigned int next = cpumask_next_wrap(container_of(timer, struct model, timer)->cpu, cpu_online_mask);

	WRITE_ONCE(per_cpu(models, next).ticked, true);
	__apic_send_IPI_mask(cpumask_of(next), NMI_VECTOR);
	/* An uneven pace keeps it out of step with the driver's timer. */
	hrtimer_forward_now(timer, interval_us * (500ull + hash_64(ktime_get_ns(), 10)));
	return HRTIMER_RESTART;
}

static void start_ticking(void *unused)
{
	struct hrtimer *timer = &this_cpu_ptr(&models)->timer;

	/* The timer moves if its CPU goes offline, and must go on sending to the same one. */
	this_cpu_ptr(&models)->cpu = smp_processor_id();
	hrtimer_start(timer, us_to_ktime(interval_us), HRTIMER_MODE_REL_PINNED_HARD);
}

static ssize_t replay_write(struct file *file, const char __user *from, size_t len, loff_t *offset)
{
	struct replay replay;
	struct model *model;

	if (len < sizeof(replay) || copy_from_user(&replay, from, sizeof(replay)))
		return -EINVAL;
	if (replay.unit >= UNITS || replay.size > sizeof(replay.raw))
		return -EINVAL;
	model = get_cpu_ptr(&models);
	smp_store_release(&model->replay, &replay);
	__apic_send_IPI_mask(cpumask_of(smp_processor_id()), NMI_VECTOR);
	while (READ_ONCE(model->replay))
		cpu_relax();
	put_cpu_ptr(&models);
	return sizeof(replay);
}

static const struct file_operations replay_fops = { .owner = THIS_MODULE, .write = replay_write };

static void list_events(void *file)
{
	for (int slot = 0; slot < SLOTS; slot++) {
		struct perf_event *event = this_cpu_ptr(&models)->active[slot];

		if (event)
			seq_printf(file, "%s %#llx %llu %s%s%s\n",
				   event->attr.type == PERF_TYPE_RAW ? "raw" : event->pmu->name,
				   event->attr.config, event->attr.sample_period,
				   event->attr.exclude_user ? "" : "u",
				   event->attr.exclude_kernel ? "" : "k",
				   event->attr.exclude_guest ? "" : "g");
	}
}

static int events_show(struct seq_file *file, void *unused)
{
	return smp_call_function_single(0, list_events, file, true);
}
DEFINE_SHOW_ATTRIBUTE(events);

static void stop_events(void *unused)
{
	for (int slot = 0; slot < SLOTS; slot++)
		if (this_cpu_ptr(&models)->active[slot])
			model_stop(this_cpu_ptr(&models)->active[slot], 0);
}

static int power_changed(struct notifier_block *block, unsigned long action, void *unused)
{
	if (action == PM_SUSPEND_PREPARE)
		smp_call_function_single(0, stop_events, NULL, true);
	return NOTIFY_DONE;
}

static struct notifier_block power = { .notifier_call = power_changed };

static void unregister_pmus(int count)
{
	while (count--)
		perf_pmu_unregister(&pmus[count]);
}

static int __init model_init(void)
{
	int unit, cpu, error = 0;

	if (!overflow_at || !took_at)
		return -EINVAL;
	for (unit = 0; unit < UNITS; unit++) {
		pmus[unit] = (struct pmu){
			.module = THIS_MODULE,
			.task_ctx_nr = unit == CORE ? perf_hw_context : perf_invalid_context,
			.event_init = model_event_init,
			.add = model_add,
			.del = model_del,
			.start = model_start,
			.stop = model_stop,
			.read = model_read,
		};
		error = perf_pmu_register(&pmus[unit], names[unit], -1);
		if (error)
			break;
	}
	error = error ?: register_nmi_handler(NMI_LOCAL, model_nmi, 0, "pmu_model");
	if (error) {
		unregister_pmus(unit);
		return error;
	}
	for_each_possible_cpu(cpu)
		hrtimer_setup(&per_cpu(models, cpu).timer, tick, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	if (interval_us)
		on_each_cpu(start_ticking, NULL, true);

	register_pm_notifier(&power);
	directory = debugfs_create_dir("pmu_model", NULL);
	debugfs_create_file("replay", 0200, directory, NULL, &replay_fops);
	debugfs_create_file("events", 0400, directory, NULL, &events_fops);
	debugfs_create_atomic_t("delivered", 0600, directory, &delivered);
	return 0;
}

static void __exit model_exit(void)
{
	int cpu;

	debugfs_remove(directory);
	unregister_pm_notifier(&power);
	for_each_possible_cpu(cpu)
		hrtimer_cancel(&per_cpu(models, cpu).timer);
	/* An NMI that is on its way arrives before this call does. */
	kick_all_cpus_sync();
	unregister_nmi_handler(NMI_LOCAL, "pmu_model");
	unregister_pmus(UNITS);
}

module_init(model_init);
module_exit(model_exit);
MODULE_DESCRIPTION("A model of x86 counters and AMD IBS, for testing oprofile.ko");
MODULE_LICENSE("GPL");
