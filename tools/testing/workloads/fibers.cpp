// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Usage: fibers MILLISECONDS
 *
 * Spends that long in one of Boost's fibers.
 */

#undef _GNU_SOURCE
#include "workload.h"
#include <boost/context/fiber.hpp>

extern "C" FUNCTION void spin(void)
{
	for (long left = 1000000; left > 0; left--)
		__asm__ volatile("");
}

extern "C" FUNCTION void in_fiber(uint64_t end)
{
	while (now() < end)
		spin();
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	boost::context::fiber([=](boost::context::fiber &&home) {
		in_fiber(now() + atol(argv[1]) * 1000000ull);
		return std::move(home);
	}).resume();
}
