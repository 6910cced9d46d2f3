// SPDX-License-Identifier: MIT OR Apache-2.0
/* Has the model in modules/pmu deliver IBS samples that blame this program's functions. */

#include "workload.h"
#include <fcntl.h>

#define NAMED(name) FUNCTION void name(void) { SPIN(1); }
NAMED(chase) NAMED(stream) NAMED(scatter) NAMED(decide) NAMED(cold)

#define BIT(n) (1ull << (n))
#define LOAD (BIT(0) | BIT(17) | BIT(18))
#define STORE (BIT(1) | BIT(17) | BIT(18))
#define L1_MISS(cycles) (BIT(7) | (uint64_t)(cycles) << 32)
#define L2_MISS BIT(20)
#define PAGE_WALK (BIT(2) | BIT(3))
#define BRANCH BIT(37)
#define MISPREDICTED BIT(36)
#define NO_ADDRESS BIT(38)
#define FETCHED(cycles) (BIT(48) | BIT(49) | BIT(50) | BIT(52) | (uint64_t)(cycles) << 32)

enum { DRAM = 3, REMOTE = 0x10 };

static int model;

static void deliver(int times, uint64_t unit, uint64_t size, const uint64_t *registers)
{
	struct {
		uint64_t unit, size;
		uint32_t caps;
		char registers[76];
	} replay = { unit, 4 + size, 0xbff, { 0 } };

	memcpy(replay.registers, registers, size);
	while (times--)
		CHECK(write(model, &replay, sizeof(replay)) == sizeof(replay));
}

static void op(int times, void *at, uint64_t data, uint64_t data2, uint64_t data3)
{
	deliver(times, 1, 64, (uint64_t[8]){ BIT(17) | BIT(18), (uintptr_t)at, data, data2, data3 });
}

static void fetch(int times, void *at, uint64_t control)
{
	deliver(times, 0, 32, (uint64_t[4]){ control, (uintptr_t)at });
}

int main(void)
{
	CHECK((model = open("/sys/kernel/debug/pmu_model/replay", O_WRONLY)) >= 0);
	op(30, chase + 4, 0, DRAM, LOAD | L1_MISS(300) | L2_MISS);
	op(10, chase + 4, 0, DRAM | REMOTE, LOAD | L1_MISS(600) | L2_MISS | PAGE_WALK);
	op(10, chase + 1, 0, 0, LOAD);
	op(50, stream, 0, 0, LOAD | L1_MISS(20));
	op(20, scatter, 0, 0, STORE | L1_MISS(999) | L2_MISS);
	op(6, decide + 1, BRANCH | MISPREDICTED, 0, 0);
	op(18, decide + 1, BRANCH, 0, 0);
	op(3, decide, NO_ADDRESS, DRAM, LOAD | L1_MISS(5000) | L2_MISS);
	fetch(5, cold, FETCHED(200) | BIT(51) | BIT(58));
	fetch(40, stream, FETCHED(5));
	return 0;
}
