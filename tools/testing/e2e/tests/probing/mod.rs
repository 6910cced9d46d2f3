// SPDX-License-Identifier: MIT OR Apache-2.0

//! Checks of tracepoints, software events and probes, for each guest. The workload `hits` causes each a known
//! number of times from two callers.

use oxprof_e2e::{Folded, Scratch};

pub const TRACEPOINT: &str = "syscalls:sys_enter_close";

/// The stacks of one `event` in `oxprof.data`.
pub fn stacks_of(scratch: &Scratch, event: &str) -> Folded {
    Folded::parse(&scratch.sh(&format!("oxprof export --format folded --event '{event}'")))
}

/// How many of `stacks` are whole, and lead from each of the two callers to `probed`.
pub fn by_caller(stacks: &Folded) -> [u64; 2] {
    ["first", "second"].map(|caller| {
        let calls = |stack: &[String]| stack.windows(2).any(|it| it == [caller, "probed"]);
        let whole = stacks.count(|stack| calls(stack) && !stack[1].starts_with('['));
        assert_eq!(whole, stacks.count(calls), "{stacks:?}");
        whole
    })
}

/// Records all kinds of events at once. Each must have every hit, at the function that was hit.
pub fn check_counts(backend: &str) {
    let scratch = Scratch::new();
    let events = [
        (TRACEPOINT, None),
        ("page-faults", Some("probed")),
        ("kprobe:file_close_fd", Some("file_close_fd")),
        ("uprobe:./hits:probed", Some("probed")),
    ];
    let list = events.map(|it| it.0).join(",");
    scratch.sh(&format!(
        "cp $W/hits .; oxprof record --backend {backend} -e {list} -- ./hits 300 70"
    ));
    let info = match backend {
        "driver" => scratch.info("oxprof.data"),
        _ => scratch.partial_info("oxprof.data"),
    };
    assert_eq!(info["lost"], 0, "{info}");
    for (event, leaf) in events {
        let stacks = stacks_of(&scratch, event);
        assert_eq!(by_caller(&stacks), [300, 70], "{event}: {stacks:?}");
        let is_elsewhere = |stack: &[String]| {
            let last = stack.last().unwrap();
            stack.windows(2).any(|it| it == ["first", "probed"])
                && leaf.is_some_and(|leaf| last != leaf)
        };
        assert_eq!(stacks.count(is_elsewhere), 0, "{event}: {stacks:?}");
        assert!(
            !format!("{stacks:?}").contains("oprofile"),
            "{event}: {stacks:?}"
        );
    }
}
