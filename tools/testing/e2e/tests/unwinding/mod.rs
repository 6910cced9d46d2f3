// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the tests of `--call-graph table` share.

use oxprof_e2e::Scratch;
use serde_json::Value;
use std::collections::BTreeMap;

/// The user part of a sample's stack.
#[derive(Debug)]
pub struct Stack {
    /// For each frame, outermost first: its function, which is empty if unknown, and its file's name.
    pub frames: Vec<(String, String)>,
    pub end: String,
}

/// Runs `oxprof record --call-graph table ARGUMENTS`. Returns the user stacks, and its messages.
pub fn record(arguments: &str) -> (Vec<Stack>, String) {
    let scratch = Scratch::new();
    let said = scratch.sh(&format!(
        "oxprof record --call-graph table {arguments} 2>&1"
    ));
    let info = scratch.info("oxprof.data");
    println!(
        "{arguments}: {} recorded, {} lost",
        info["recorded"], info["lost"]
    );
    let dump = scratch.sh("oxprof dump --json");
    let records = dump
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let stacks = records.filter_map(|sample| {
        let text = |value: &Value| {
            value
                .as_str()
                .unwrap_or("")
                .rsplit('/')
                .next()
                .unwrap()
                .into()
        };
        let frames = sample["frames"].as_array()?.iter().rev();
        let frames = frames.filter(|frame| frame["kernel"] == false);
        let frames: Vec<_> = frames
            .map(|it| (text(&it["function"]), text(&it["file"])))
            .collect();
        let end = text(&sample["stack_end"]);
        (!frames.is_empty()).then_some(Stack { frames, end })
    });
    (stacks.collect(), said)
}

/// Asserts that the recorder's `messages` report at least `least` stacks that both the driver
/// and the recorder unwound, and no difference between the two.
pub fn assert_routes_agree(messages: &str, least: u64) {
    let line = messages
        .lines()
        .find(|line| line.contains("both routes"))
        .expect(messages);
    println!("{line}");
    let numbers: Vec<u64> = line
        .split(' ')
        .filter_map(|word| word.parse().ok())
        .collect();
    assert!(numbers[0] >= least && numbers[1] == 0, "{line}");
}

/// Checks the stacks that end in `spin`, by their functions in the workload itself. Each stack must
/// be whole and equal one of `chains`, and each of `chains` must occur. The one exception is a stack
/// equal to `may_be_cut`, which may end where the copy of the stack does.
fn assert_chains(stacks: &[Stack], chains: &[String], may_be_cut: &str) {
    let mut counts = BTreeMap::<_, u64>::new();
    for stack in stacks
        .iter()
        .filter(|it| it.frames.last().unwrap().0 == "spin")
    {
        let names = stack
            .frames
            .iter()
            .filter_map(|(function, file)| match &file[..] {
                "shapes" => Some(&function[..]),
                "[anon]" => Some("generated"),
                _ => None,
            });
        let chain = names.collect::<Vec<_>>().join(" ");
        let is_allowed_cut = stack.end == "copy_exhausted" && chain == may_be_cut;
        assert!(
            is_allowed_cut || (stack.end == "whole" && chains.contains(&chain)),
            "{stack:?}"
        );
        *counts.entry(chain).or_default() += 1;
    }
    assert!(
        chains.iter().all(|chain| counts.contains_key(chain)),
        "{counts:#?}"
    );
}

/// Runs every shape of the workload by `route`, and checks it against the source.
pub fn check_shapes(route: &str) -> String {
    let mut shapes = "variable realigned signalled vdso thread jit deep".to_owned();
    let mut chains = vec![
        format!("_start main deep {}spin", "descend ".repeat(100)),
        "_start main variable allocate descend spin".into(),
        "_start main realigned realign allocate descend spin".into(),
        "_start main signalled provoke handler spin".into(),
        "_start main jit generated spin".into(),
        "thread_main descend descend spin".into(),
    ];
    // The recorder gets a copy of only the interrupted stack, so only the driver can unwind from an
    // alternate signal stack into the main one.
    if route != "copy" {
        shapes += " other_stack";
        chains.push("_start main other_stack provoke handler spin".into());
    }
    // Only about one sample in 15 of the shape `stubs` falls into the stub itself.
    let (stacks, said) = record(&format!(
        "-e timer -F 199 --unwind-route {route} -- sh -ec '
        for shape in {shapes}; do $W/run-until sample_received 50 $W/shapes 600000 $shape; done
        $W/run-until sample_received 360 $W/shapes 600000 stubs'"
    ));
    assert_chains(&stacks, &chains, "handler spin");

    for (shape, leaf) in [("vdso", "[vdso]"), ("stubs", "labs@plt")] {
        let inside = stacks.iter().filter(|stack| {
            let (function, file) = stack.frames.last().unwrap();
            function == leaf || file == leaf
        });
        // The kernel builds this vDSO without unwind rules, so nothing is known of its callers.
        // Only the code that returns from a signal handler is recognised.
        if cfg!(target_arch = "aarch64") && shape == "vdso" {
            let (cut, others): (Vec<_>, Vec<_>) = inside.partition(|it| it.end == "no_rule");
            let returns = |it: &&Stack| {
                it.end == "whole" && it.frames.iter().any(|frame| frame.0 == "provoke")
            };
            assert!(!cut.is_empty() && others.iter().all(returns), "{others:?}");
            continue;
        }
        let mut under_shape = 0;
        for stack in inside {
            assert!(
                stack.end == "whole" && stack.frames[0].0 == "_start",
                "{stack:?}"
            );
            under_shape += stack.frames.iter().filter(|it| it.0 == shape).count();
        }
        assert!(under_shape > 0, "no sample was in {leaf}");
    }
    said
}
