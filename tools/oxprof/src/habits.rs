// SPDX-License-Identifier: MIT OR Apache-2.0

//! Answers the words of perf that oxprof does not have, each with one line on what to use instead.
//!
//! perf's words that do have a meaning here are hidden options of the commands themselves.

use clap::error::{ContextKind, Error, ErrorKind};

/// perf's commands.
const COMMANDS: &[(&str, &str)] = &[
    (
        "stat",
        "oxprof samples and does not count; keep `perf stat`, or use `oxprof arcs -e EVENT` for exact counts by function",
    ),
    (
        "sched timechart",
        "use `oxprof record -e wall` for waits and wakers, or `-e sched:sched_switch` for each switch",
    ),
    (
        "probe",
        "probes need no setting up; use `oxprof record -e kprobe:NAME` or `-e uprobe:FILE:NAME`",
    ),
    (
        "trace",
        "use `oxprof record -e syscalls:sys_enter_NAME` for the callers of a system call, or strace for its arguments",
    ),
    (
        "ftrace",
        "use `oxprof record -e kprobe:NAME` for the callers of a function, or trace-cmd for a trace",
    ),
    (
        "lock",
        "use `oxprof record -e wall` for the time that threads wait for locks, or `-e lock:contention_begin` for the kernel's",
    ),
    (
        "mem",
        "on AMD processors use `oxprof record -e ibs_op` and `oxprof report --memory`; elsewhere keep `perf mem`",
    ),
    (
        "kmem",
        "use `oxprof record -e kmem:kmalloc` or `-e kmem:mm_page_alloc` for who allocates how often",
    ),
    (
        "kvm",
        "`oxprof record -a` shows a guest's time as [guest]; to see inside, run oxprof in the guest",
    ),
    (
        "evlist buildid-list",
        "`oxprof info` describes a recording, and `oxprof bundle` gathers its binaries",
    ),
    (
        "buildid-cache",
        "`oxprof record` keeps your binaries by itself; name other places with --symbol-dir",
    ),
    (
        "data",
        "use `oxprof export`, or `oxprof dump --json` for each sample",
    ),
    (
        "daemon",
        "use `oxprof record --rotate 1min -o DIR`, or `systemctl enable --now oxprof`",
    ),
    ("kallsyms", "use `oxprof list kprobe:TEXT`"),
    ("version", "use `oxprof --version`"),
    ("test check", "use `oxprof doctor`"),
    (
        "c2c bench iostat kwork config",
        "oxprof has nothing like it; keep perf for that",
    ),
];

/// The commands of ours, perf's options for them, and what to do.
const OPTIONS: &[(&str, &str, &str)] = &[
    (
        "record top",
        "-b -j --branch-any --branch-filter lbr",
        "oxprof takes no branch records; stacks are whole without them, and `oxprof report` reads such a file of perf's",
    ),
    (
        "record",
        "-d -W --data --weight --phys-data",
        "on AMD processors use -e ibs_op, and `oxprof report --memory`",
    ),
    (
        "record",
        "-R --raw-samples",
        "a tracepoint's fields are not stored; choose among its hits with --filter",
    ),
    (
        "record",
        "-s --stat",
        "`oxprof report --by thread` gives each thread's share",
    ),
    (
        "record",
        "-k --clockid",
        "samples are always on CLOCK_MONOTONIC, as jitdump files need; leave it out",
    ),
    (
        "record top",
        "--all-user --all-kernel -K -U",
        "add :u or :k to the event, as in -e cycles:u or -e timer:k",
    ),
    (
        "record",
        "-i --no-inherit",
        "record the children too, and leave them out with `oxprof report --process NAME`",
    ),
    (
        "record",
        "--overwrite --tail-synthesize -S --snapshot",
        "use --keep-last TIME",
    ),
    (
        "record",
        "--max-size --switch-max-files",
        "use --rotate with --keep",
    ),
    ("record", "--switch-events", "use -e wall"),
    ("record", "--max-stack", "use --depth"),
    (
        "record",
        "--exclude-perf",
        "leave the recorder out afterwards, with `oxprof report --process '!oxprof'`",
    ),
    (
        "record",
        "--kcore",
        "the instructions of the kernel's costliest functions are always stored; leave it out",
    ),
    (
        "record",
        "-B -r --no-buildid --realtime --buildid-all --threads --aio --proc-map-timeout",
        "oxprof needs no such tuning; leave it out",
    ),
    (
        "top",
        "-s --sort",
        "press Tab to change the grouping, and s to change the order",
    ),
    ("top", "-d", "use --interval"),
    (
        "report script",
        "-D --dump-raw-trace --stats",
        "use `oxprof dump` for each sample, or `oxprof info` for the counts",
    ),
    ("report", "--header --header-only -I", "use `oxprof info`"),
    ("report", "-T --threads", "use --by thread"),
    (
        "report",
        "-H --hierarchy",
        "use --tree --by file, or --by with several keys",
    ),
    ("report", "-F --fields", "use --json, which has every field"),
    ("report", "--mem-mode", "use --memory"),
    (
        "report annotate script",
        "--kallsyms",
        "a recording has the kernel's names in it; for perf.data use --symbol-dir",
    ),
    ("annotate", "-M --disassembler-style", "use --intel"),
    (
        "annotate",
        "--tui",
        "use `oxprof report --tui`, and press a",
    ),
    (
        "script",
        "-s -g -l --script --gen-script --list",
        "pipe `oxprof dump --json` into your script",
    ),
    (
        "diff",
        "-c --compute",
        "the table has both differences and ratios; --shares compares percentages",
    ),
    (
        "inject",
        "-j --jit",
        "JIT code is named while it is recorded; nothing needs injecting",
    ),
    (
        "record top report annotate script diff",
        "-v --verbose",
        "oxprof always says what went wrong; `oxprof doctor` checks the set-up",
    ),
];

/// What to say instead of `error`, if that is about a word of perf's. `command` is the first argument.
pub fn advice(error: &Error, command: &str) -> Option<String> {
    let lists = |list: &str, word: &str| list.split(' ').any(|it| it == word);
    let word = |kind| Some(error.get(kind)?.to_string());
    match error.kind() {
        ErrorKind::InvalidSubcommand => {
            let word = word(ContextKind::InvalidSubcommand)?;
            let (_, advice) = COMMANDS.iter().find(|it| lists(it.0, &word))?;
            Some(format!("there is no `oxprof {word}`: {advice}"))
        }
        ErrorKind::UnknownArgument | ErrorKind::InvalidValue => {
            let word = word(ContextKind::InvalidValue).or(word(ContextKind::InvalidArg))?;
            let (.., advice) = OPTIONS
                .iter()
                .find(|it| lists(it.0, command) && lists(it.1, &word))?;
            Some(format!("`oxprof {command}` has no {word}: {advice}"))
        }
        _ => None,
    }
}
