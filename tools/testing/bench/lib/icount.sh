# SPDX-License-Identifier: MIT OR Apache-2.0
# shellcheck shell=bash
#
# The whole cost of a sample, in a guest of `vm --icount`, where a nanosecond is an instruction.
# `Documentation/figures/cost.rst` explains the method. Work in a folder on tmpfs.

RATE=10000
PERIOD=$((1000000000 / RATE))

# The nanoseconds for which any task has run, with the interrupts that it suffered.
busy() { awk '/^cpu/ { sum += $8 } END { printf "%.0f\n", sum }' /proc/schedstat; }

# instructions COMMAND...: what the whole machine executes while COMMAND runs.
instructions() {
	local before
	before=$(busy)
	"$@" >/dev/null 2>command.log || { cat command.log >&2 && return 1; }
	echo $(($(busy) - before))
}

# Without its two --no options perf would cost far more: it would read its whole file again.
# Both take the profiler's own options, `--` and a command.
with_oxprof() { rm -f oxprof.data && oxprof record -e timer -c $PERIOD "$@"; }
with_perf() { rm -f perf.data && perf record -q --no-buildid --no-bpf-event -o perf.data -e cpu-clock -c $PERIOD "$@"; }

oxprof_samples() { oxprof info --json | sed -E 's/.*"recorded": ?([0-9]+).*/\1/;t;d'; }
perf_samples() { perf report -i perf.data --stats 2>/dev/null | awk '/SAMPLE events/ { print $3; exit }'; }

# floor BARE COMMAND...: the instructions of an empty timer's interrupt. BARE is what COMMAND takes alone.
floor() {
	local bare=$1 total
	shift
	insmod "$OXPROF_MODULES/test/floor/floor.ko" period=$PERIOD
	total=$(instructions "$@")
	rmmod floor
	echo $(((total - bare) * PERIOD / total))
}

# sample_cost oxprof|perf BARE 'OPTIONS' COMMAND...: the instructions of one more sample.
# What happens only once is taken out by a run of the command in $SHORT.
sample_cost() {
	local profiler=$1 bare=$2 flags short fixed few total
	read -ra flags <<<"$3"
	shift 3
	read -ra short <<<"${SHORT:-true}"
	fixed=$(($(instructions "with_$profiler" "${flags[@]}" -- "${short[@]}") - $(instructions env "${short[@]}")))
	few=$("${profiler}_samples")
	total=$(instructions "with_$profiler" "${flags[@]}" -- "$@")
	echo $(((total - fixed - bare) / ($("${profiler}_samples") - ${few:-0})))
}

# Brings both profilers into the page cache. Debug files are hidden: whether one is read, once,
# depends on where a stray sample lands, and that would drown the cost of the samples.
warm_up() {
	[ ! -d /usr/lib/debug ] || mount -t tmpfs none /usr/lib/debug
	with_oxprof -g -- true 2>/dev/null && with_perf -g -- true && perf_samples >/dev/null
}

# row WHAT UNIT OURS PEERS PEER TARGET
row() { printf '%s\t%s\t%s\t%s\t%s\t%s\n' "$@"; }
