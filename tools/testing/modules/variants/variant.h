/* SPDX-License-Identifier: GPL-2.0 */
/* A module that spins as it is loaded, in its init text and in its core text. For tests only. */

#include <linux/ktime.h>
#include <linux/module.h>

static unsigned int milliseconds;
module_param(milliseconds, uint, 0);

static __always_inline void spin(void)
{
	ktime_t end = ktime_add_us(ktime_get(), milliseconds * USEC_PER_MSEC / 2);

	while (ktime_before(ktime_get(), end))
		for (int i = 0; i < 20000; i++)
			barrier();
}

static noinline void INNER(void)
{
	spin();
}

static noinline void __init OUTER(void)
{
	INNER();
	spin();
}

static int __init enter(void)
{
	OUTER();
	return 0;
}

static void __exit leave(void)
{
}

module_init(enter);
module_exit(leave);
MODULE_DESCRIPTION("Code that comes and goes, for oxprof's tests");
MODULE_LICENSE("GPL");
