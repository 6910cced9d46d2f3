// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the tests of `--call-graph table` share.

use oxprof_e2e::Scratch;
use serde_json::Value;
use std::collections::BTreeMap;

/// The user part of a sample's stack.
#[derive(Debug)]
pub struct Stack {
    /// Each function, or nothing if it has no name, and its file's name. Outermost first.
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

/// Asserts that the recorder's `messages` tell of `least` comparisons, and of no difference.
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

/// Asserts that each whole stack that ends in `spin` has one of `chains` as its functions in the
/// workload itself, that each chain occurs, and that no other stack is cut that has to be whole.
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
        let excused = stack.end == "copy_exhausted" && chain == may_be_cut;
        assert!(
            excused || (stack.end == "whole" && chains.contains(&chain)),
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
    // The stub itself gets about 4 of a turn's 60 samples, so one turn may miss it.
    shapes += &" stubs".repeat(6);
    let mut chains = vec![
        format!("_start main deep {}spin", "descend ".repeat(100)),
        "_start main variable allocate descend spin".into(),
        "_start main realigned realign allocate descend spin".into(),
        "_start main signalled provoke handler spin".into(),
        "_start main jit generated spin".into(),
        "thread_main descend descend spin".into(),
    ];
    // A copy is of one stack, so only the driver can go on in another.
    if route != "copy" {
        shapes += " other_stack";
        chains.push("_start main other_stack provoke handler spin".into());
    }
    let (stacks, said) = record(&format!(
        "-e timer -F 199 --unwind-route {route} -- $W/shapes 300 {shapes}"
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
