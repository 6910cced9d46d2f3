/* SPDX-License-Identifier: GPL-2.0 */
/* The part of rust/ffi/helpers.c for perf events, whose types are opaque in `kernel::bindings`. */

#include <linux/device.h>

#ifndef CONFIG_PERF_EVENTS
#error "oprofile.ko needs CONFIG_PERF_EVENTS"
#endif

enum { OPROFILE_PERF_ATTR_SIZE = sizeof(struct perf_event_attr) };

void *oprofile_perf_context(struct perf_event *event) { return event->overflow_handler_context; }
/* The value is MAX_INTERRUPTS, which the core keeps to itself. */
bool oprofile_perf_throttled(struct perf_event *event) { return event->hw.interrupts == U64_MAX; }
struct device *oprofile_perf_device(struct perf_event *event) { return event->pmu->dev; }
u32 oprofile_pmu_type(struct device *dev) { return ((struct pmu *)dev_get_drvdata(dev))->type; }
bool oprofile_perf_has_raw(struct perf_sample_data *data) { return data->sample_flags & PERF_SAMPLE_RAW; }
const void *oprofile_perf_raw(struct perf_sample_data *data) { return data->raw->frag.data; }
u32 oprofile_perf_raw_size(struct perf_sample_data *data) { return data->raw->frag.size; }
