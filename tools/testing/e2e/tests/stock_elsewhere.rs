// SPDX-License-Identifier: MIT OR Apache-2.0

//! Code that does not run from an ordinary mapping of its own file has its names and its callers.

use oxprof_e2e::{Folded, Scratch, percent};

/// Runs the workload for at least two seconds, so that the recorder has time to look at it.
fn record(scratch: &Scratch, arguments: &str) -> Folded {
    scratch.record(&format!(
        "-e timer -F 200 -- $W/run-until sample_received 450 $W/elsewhere {arguments}"
    ))
}

#[track_caller]
fn assert_whole(stacks: &Folded) {
    let chain = ["main", "outer", "inner"];
    let names = |stack: &[String]| {
        let frames = stack
            .iter()
            .map(|frame| frame.split(" [").next().unwrap().to_owned());
        Vec::from_iter(frames)
    };
    let whole = stacks.count(|stack| names(stack).windows(3).any(|it| it == chain));
    let all = stacks.count(|stack| stack[0] == "elsewhere");
    assert!(percent(whole, all) > 85.0, "{stacks:?}");
}

#[test]
fn text_that_was_copied_over_itself_is_still_the_programs() {
    assert_whole(&record(&Scratch::new(), "moved"));
}

#[test]
fn other_code_in_the_place_of_the_text_does_not_get_its_names() {
    let stacks = record(&Scratch::new(), "replaced");
    let anonymous = stacks.count(|stack| stack.last().unwrap().starts_with("[anon]"));
    assert!(
        anonymous > 200 && stacks.through(&["inner"]) == 0,
        "{stacks:?}"
    );
}

#[test]
fn a_program_inside_an_archive_is_named_in_the_recording() {
    let scratch = Scratch::new();
    scratch.sh("echo head >archive; truncate -s 8192 archive; cat $W/elsewhere >>archive");
    record(&scratch, "archive 8192");
    assert!(
        scratch
            .sh("rm archive; oxprof report")
            .contains("archive@0x2000")
    );
    assert_whole(&scratch.folded("oxprof.data"));
}
