# SPDX-License-Identifier: MIT OR Apache-2.0
# shellcheck shell=bash disable=SC2034 # The caller reads the variables.
#
# Measures jobs in a guest of `vm --icount`, where a nanosecond is an instruction.
# `Documentation/figures/cost.rst` explains the method. Work in a folder on tmpfs, which is also the home.

# The timer's period in nanoseconds, where a part does not use the default.
PERIOD=100000
# How often each measurement is made.
RUNS=${OXPROF_RUNS:-2}

# The profilers take their own options, `--` and a command. Without the two --no options, perf would
# take seconds to start and to end, and the noise of that would drown the cost of its samples.
OXPROF="oxprof record -e timer -c $PERIOD"
PERF="perf record -q --no-buildid --no-bpf-event -e cpu-clock -c $PERIOD"

# The number of samples in the recording that the latest run has left, or 0.
samples() {
	if [ -e oxprof.data ]; then
		oxprof info --json | sed -E 's/.*"recorded": ?([0-9]+).*/\1/;t;d'
	elif [ -e perf.data ]; then
		perf report --stats 2>/dev/null | awk '/SAMPLE events/ { print $3; exit }'
	else
		echo 0
	fi
}

# run 'PROFILER' JOB...: runs a job under a profiler, which may be `env`, with that profiler's cache empty
# unless $WARM names a folder to fill it from. It sets these variables:
#   job     the instructions of the whole machine from the job's start to its end
#   all     the same from the profiler's start to its end
#   before  the nanoseconds from the profiler's start to the job's
#   after   the nanoseconds from the job's end to the profiler's
run() {
	local profiler began ended job_began job_ended
	read -ra profiler <<<"$1"
	shift
	rm -rf oxprof.data perf.data .cache .debug
	[ -z "${WARM-}" ] || cp -a "$WARM" .cache
	./stopwatch all.time "${profiler[@]}" -- ./stopwatch job.time "$@" >/dev/null 2>run.log ||
		{ cat run.log >&2 && return 1; }
	read -r began ended all <all.time
	read -r job_began job_ended job <job.time
	before=$((job_began - began)) after=$((ended - job_ended))
}

declare -A results

# note NAME FORMULA: adds one run's result for NAME.
note() { results[$1]+=" $(awk "BEGIN { printf \"%f\", $2 }")"; }

# median NAME: the median of the results for NAME. Says so on stderr if they spread by over a tenth.
median() {
	xargs -n 1 <<<"${results[$1]}" | sort -g | awk -v name="$1" '{ all[NR] = $1 } END {
		middle = (all[int((NR + 1) / 2)] + all[int(NR / 2) + 1]) / 2
		if (all[NR] - all[1] > middle / 10) print "unsteady: " name ", from " all[1] " to " all[NR] >"/dev/stderr"
		printf middle < 100 ? "%.3g" : "%.0f", middle
	}'
}

# row WHAT UNIT OURS PEERS PEER TARGET
row() { printf '%s\t%s\t%s\t%s\t%s\t%s\n' "$@"; }
