// SPDX-License-Identifier: MIT OR Apache-2.0

//! `script` against `perf script` and one of its readers, and the shapes of folded stacks.

use crate::support::*;

const COLLAPSE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../testing/setup/inferno-collapse-perf"
);
const WORKLOAD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../testing/workloads/hits.c");

fn sorted(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines
}

/// Has `recorder` record the page faults of a real program.
fn real(recorder: &str) -> Recording {
    let recording = Maker::new().save();
    let script = format!(
        "cc -static -O1 -fno-omit-frame-pointer -fno-optimize-sibling-calls -pthread -o hits '{WORKLOAD}'
        {recorder} -N -e page-faults:u -c 1 -g -o oxprof.data ./hits 30 7"
    );
    recording.tool("sh", &["-ec", &script]);
    recording
}

#[test]
fn collapsed_by_inferno_it_equals_the_folded_export() {
    // inferno weighs each sample by its period, if it is given that.
    for (recording, options) in [
        (real(&format!("'{OXPROF}' record")), ""),
        (typical().save(), "-F -period"),
    ] {
        let collapsed = recording.tool(
            "sh",
            &[
                "-ec",
                &format!("'{OXPROF}' script {options} | '{COLLAPSE}'"),
            ],
        );
        let folded = recording.run(&["export", "--format", "folded"]);
        assert!(folded.contains(";main;"));
        assert_eq!(sorted(&collapsed), sorted(&folded));
    }
}

#[test]
fn it_prints_perfs_file_as_perf_does() {
    let recording = real("perf record --no-bpf-event");
    let ours = recording.run(&["script"]);
    let theirs = recording.tool("perf", &["script", "-i", "oxprof.data"]);
    // Only perf takes the rubbish in a frame pointer for a caller, so the first lines of a sample are compared.
    let heads = |text: &str| {
        let samples = text
            .split("\n\n")
            .filter(|it| it.contains(" first+") || it.contains(" second+"));
        Vec::from_iter(samples.map(|it| squeezed(it)[..2].to_vec()))
    };
    assert!(heads(&ours).len() >= 37, "{ours}");
    assert_eq!(heads(&ours), heads(&theirs));
}

#[test]
fn stacks_can_be_split_by_thread_turned_over_and_have_their_recursion_folded() {
    let mut maker = Maker::new();
    maker.add(2, "main walk walk visit walk hash");
    maker.thread(101, "worker");
    maker.add(3, "run hash");
    let recording = maker.save();
    for (option, wanted) in [
        (
            "--by=thread",
            [
                "app (100);main;walk;walk;visit;walk;hash 2",
                "worker (101);run;hash 3",
            ],
        ),
        (
            "--bottom-up",
            ["app;hash;run 3", "app;hash;walk;visit;walk;walk;main 2"],
        ),
        (
            "--fold-recursion",
            ["app;main;walk;hash 2", "app;run;hash 3"],
        ),
    ] {
        assert_eq!(
            sorted(&recording.run(&["export", "-f", "folded", option])),
            wanted
        );
    }
}

#[test]
fn the_name_of_an_export_chooses_its_format_and_view_opens_the_flame_graph() {
    let recording = typical().save();
    for (name, format) in [
        ("a.svg", "flamegraph"),
        ("a.folded", "folded"),
        ("a.dot", "dot"),
        ("a.pb.gz", "pprof"),
    ] {
        recording.run(&["export", "-o", name]);
        recording.run(&["export", "-f", format, "-o", "named"]);
        recording.tool("cmp", &[name, "named"]);
    }
    assert!(
        recording
            .refusal(&["export", "-o", "a.png"])
            .contains("--format")
    );
    let script = format!(
        "mkfifo seen; BROWSER='absent:sh -c \"cat $0 >seen\"' '{OXPROF}' view; cmp seen a.svg"
    );
    recording.tool("sh", &["-ec", &script]);
}

#[test]
fn a_filter_can_leave_out() {
    let recording = typical().save();
    for (filter, left) in [
        ("--no-kernel", 90),
        ("--file=!kernel", 90),
        ("--through=!walk", 65),
        ("--function=!h*", 25),
    ] {
        let own: u64 = recording
            .counts("function", &[filter])
            .values()
            .map(|it| it[0])
            .sum();
        assert_eq!(own, left, "{filter}");
    }
}
