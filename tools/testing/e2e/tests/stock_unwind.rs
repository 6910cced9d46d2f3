// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unwinding, on programs whose calls are known, and on Debian's own.

mod unwinding;

use oxprof_e2e::{Scratch, percent, repeat_until};
use std::collections::BTreeMap;
use unwinding::{Stack, assert_routes_agree, check_shapes, record};

/// Records a fixed amount of work as often as it takes to get `least` stacks, which depends on the host's speed.
fn gather(least: usize, arguments: &str) -> Vec<Stack> {
    let mut stacks = Vec::new();
    repeat_until(|| {
        stacks.extend(record(arguments).0);
        stacks.len() >= least
    });
    stacks
}

#[test]
fn known_chains_are_exact_from_copies() {
    check_shapes("shapes", "copy");
}

#[test]
fn known_chains_are_exact_from_tables() {
    assert_routes_agree(&check_shapes("shapes", "both"), 100);
}

#[test]
fn paths_with_equal_frames_keep_their_own_callers() {
    unwinding::check_twins("twins", "--call-graph fp");
    for program in ["twins", "twins-frameless"] {
        assert_routes_agree(&unwinding::check_twins(program, "--unwind-route both"), 100);
    }
    unwinding::check_twins("twins-frameless", "");
}

#[test]
fn go_has_its_names_and_its_callers() {
    unwinding::check_go();
}

#[test]
fn stock_programs_have_whole_stacks() {
    for program in ["xz 1", "python3 1", "sqlite3 1", "gcc 3"] {
        let stacks = gather(200, &format!("-F 499 -- $W/stock-program {program}"));
        let mut cut = BTreeMap::<_, u64>::new();
        for stack in stacks.iter().filter(|stack| stack.end != "whole") {
            *cut.entry((&stack.end, &stack.frames[0])).or_default() += 1;
        }
        let share = percent(cut.values().sum(), stacks.len() as u64);
        println!("{share:.2}% of {} are cut: {cut:?}", stacks.len());
        // So few samples allow no tighter bound; the benchmark takes more.
        assert!(share < 4.0);
    }
}

#[test]
fn the_routes_agree_on_a_stock_program() {
    let (_, said) = record(
        "-F 499 --unwind-route both -- $W/run-until sample_received 400 $W/stock-program sqlite3 999",
    );
    assert_routes_agree(&said, 100);
}

#[test]
fn a_jitdump_unwind_record_leads_through_generated_code() {
    let (stacks, _) = record("-F 499 -- $W/recorded-jit 500");
    let spinning: Vec<_> = stacks
        .iter()
        .filter(|it| it.frames.last().unwrap().0 == "spin")
        .collect();
    assert!(spinning.len() > 50, "{stacks:?}");
    for stack in spinning {
        let names: Vec<_> = stack.frames.iter().map(|frame| &frame.0[..]).collect();
        assert!(
            stack.end == "whole" && names.ends_with(&["main", "generated", "spin"]),
            "{stack:?}"
        );
    }
}

#[test]
fn python_shows_its_functions() {
    let program = "
def inner(n): return sum(range(n))
def middle(): return [inner(2000) for _ in range(100)]
def outer():
    for _ in range(10): middle()
outer()";
    let libraries = "$OXPROF_TOOLCHAIN/usr/lib/x86_64-linux-gnu";
    let stacks = gather(
        300,
        &format!(
            "-F 499 -- {libraries}/ld-linux-x86-64.so.2 --library-path {libraries} \
         $OXPROF_TOOLCHAIN/usr/bin/python3 -S -X perf_jit -c '{program}'"
        ),
    );
    let mut inside = 0;
    for stack in &stacks {
        let names = stack
            .frames
            .iter()
            .filter_map(|frame| frame.0.strip_prefix("py::"));
        let names: Vec<_> = names.map(|name| name.split(':').next().unwrap()).collect();
        if names.last() == Some(&"inner") && stack.end == "whole" {
            assert_eq!(names, ["<module>", "outer", "middle", "inner"]);
            inside += 1;
        }
    }
    let whole = stacks.iter().filter(|stack| stack.end == "whole").count();
    println!(
        "of {} stacks, {whole} are whole and {inside} in inner",
        stacks.len()
    );
    assert!(
        inside > 50 && percent(whole as u64, stacks.len() as u64) > 96.0,
        "{stacks:?}"
    );
}

#[test]
fn the_depth_limit_holds_for_copies() {
    let (stacks, _) = record("-F 199 --unwind-route copy --depth 9 -- $W/shapes 200 deep");
    let deep: Vec<_> = stacks
        .iter()
        .filter(|it| it.frames.last().unwrap().0 == "spin")
        .collect();
    assert!(stacks.iter().all(|stack| stack.frames.len() <= 10));
    assert!(deep.iter().all(|stack| stack.end == "depth_limit"));
    assert!(deep.iter().any(|stack| stack.frames.len() == 10));
}

#[test]
fn chains_of_32_bit_code_are_exact() {
    assert_routes_agree(&check_shapes("shapes-32", "both"), 100);
}

#[test]
fn chains_of_code_without_any_rules_are_exact() {
    check_shapes("shapes-musl", "auto");
}

#[test]
fn a_boost_fiber_is_whole() {
    let (stacks, _) = record("-F 499 -- $W/run-until sample_received 150 $W/fibers 600000");
    unwinding::assert_chains(&stacks, "spin", &["entry in_fiber spin"], |function, _| {
        Some(if function.contains("fiber_entry") {
            "entry"
        } else {
            function
        })
    });
}

#[test]
fn frame_pointers_through_code_without_frames_are_marked() {
    // `variable` has a frame, and the functions below it have none.
    let scratch = Scratch::new();
    scratch.record(
        "--call-graph fp -F 499 -- $W/run-until sample_received 200 $W/shapes 600000 variable",
    );
    let ends = scratch.sh(
        r#"oxprof dump --json | jq -r 'select(.frames[0]?.function == "spin") | .stack_end' | uniq"#,
    );
    assert_eq!(ends, "guessed\n");
    let report = scratch.sh("oxprof report --function spin");
    assert!(
        report.contains("may skip callers: record with `oxprof record` and no"),
        "{report}"
    );

    let scratch = Scratch::new();
    scratch.record("--call-graph fp -F 499 -- $W/run-until sample_received 300 $W/split 600");
    let broken = scratch.sh("oxprof report --json --function heavy | jq '.events[0].broken.count'");
    assert!(broken.trim().parse::<u64>().unwrap() < 10, "{broken}");
}

#[test]
fn copies_give_way_to_samples() {
    // The recorder stands still while each sample would copy 100 kB. `record` asserts that none is lost.
    let (stacks, _) = record(
        "-F 999 --unwind-route copy -- sh -ec 'kill -STOP $PPID
        $W/run-until sample_received 1000 $W/shapes 600000 deep; kill -CONT $PPID'",
    );
    let count = |end| stacks.iter().filter(|it| it.end == end).count();
    assert!(
        count("whole") > 5 && count("copy_exhausted") > 500,
        "{stacks:?}"
    );
}

#[test]
fn a_mapping_that_may_be_a_devices_is_not_read() {
    for method in ["table", "fp"] {
        for (shape, is_read) in [("other_stack", true), ("device_stack", false)] {
            let (stacks, _) = record(&format!(
                "--call-graph {method} -F 499 -- $W/run-until sample_received 80 $W/shapes 600000 {shape}"
            ));
            let spinning = stacks
                .iter()
                .filter(|it| it.frames.last().unwrap().0 == "spin");
            let has_callers = Vec::from_iter(spinning.map(|it| it.frames.len() > 1));
            assert!(
                has_callers.contains(&is_read),
                "{method} {shape}: {stacks:?}"
            );
            assert!(
                is_read || !has_callers.contains(&true),
                "{method}: {stacks:?}"
            );
        }
    }
}
