// SPDX-License-Identifier: GPL-2.0
/* An empty timer on each CPU. The benchmarks measure it as the least that a timer's sample can cost. */

#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/percpu.h>
#include <linux/smp.h>

static unsigned int period = 100000;
module_param(period, uint, 0);

static DEFINE_PER_CPU(struct hrtimer, timers);

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	hrtimer_forward_now(timer, period);
	return HRTIMER_RESTART;
}

static void start(void *unused)
{
	struct hrtimer *timer = this_cpu_ptr(&timers);

	hrtimer_setup(timer, tick, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	hrtimer_start(timer, period, HRTIMER_MODE_REL_PINNED_HARD);
}

static int __init floor_init(void)
{
	on_each_cpu(start, NULL, true);
	return 0;
}

static void __exit floor_exit(void)
{
	int cpu;

	for_each_online_cpu(cpu)
		hrtimer_cancel(per_cpu_ptr(&timers, cpu));
}

module_init(floor_init);
module_exit(floor_exit);
MODULE_DESCRIPTION("An empty timer, for oxprof's benchmarks");
MODULE_LICENSE("GPL");
