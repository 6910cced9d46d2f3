// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the tests of unwinding share.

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

/// Runs `oxprof record ARGUMENTS`, which must lose no sample. Returns the user stacks, and its messages.
///
/// A thread that is killed keeps the user instruction that it had reached, but late in `do_exit` its
/// stack may be another thread's. A sample of that moment rightly has no callers, and is left out.
pub fn record(arguments: &str) -> (Vec<Stack>, String) {
    let scratch = Scratch::new();
    let said = scratch.sh(&format!("oxprof record {arguments} 2>&1"));
    let info = scratch.info("oxprof.data");
    println!(
        "{arguments}: {} recorded, {} lost",
        info["recorded"], info["lost"]
    );
    assert_eq!(info["lost"], 0, "{info}");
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
        let is_exiting = frames.clone().any(|frame| frame["function"] == "do_exit");
        let frames = frames.filter(|frame| frame["kernel"] == false);
        let frames: Vec<_> = frames
            .map(|it| (text(&it["function"]), text(&it["file"])))
            .collect();
        let end = text(&sample["stack_end"]);
        let has_left_stack = is_exiting && end == "no_user_state" && frames.len() == 1;
        (!frames.is_empty() && !has_left_stack).then_some(Stack { frames, end })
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

/// Checks the stacks whose innermost function is `leaf`. `name` says what a frame's function and
/// file count as, if anything. Each stack must be whole and equal one of `chains`, and each of
/// `chains` must occur. A stack may also be marked as having gone beyond its copy.
pub fn assert_chains(
    stacks: &[Stack],
    leaf: &str,
    chains: &[impl AsRef<str>],
    name: impl for<'a> Fn(&'a str, &str) -> Option<&'a str>,
) {
    let (mut counts, mut cut) = (BTreeMap::<_, u64>::new(), 0);
    for stack in stacks {
        let names = |it: &'_ (String, String)| name(&it.0, &it.1).map(str::to_owned);
        if names(stack.frames.last().unwrap()).as_deref() != Some(leaf) {
            continue;
        }
        let chain = Vec::from_iter(stack.frames.iter().filter_map(names)).join(" ");
        let mut chains = chains.iter().map(AsRef::as_ref);
        if stack.end == "copy_exhausted" && chains.clone().any(|it| it.ends_with(&chain)) {
            cut += 1;
            continue;
        }
        assert!(
            stack.end == "whole" && chains.any(|it| it == chain),
            "{chain}: {stack:?}"
        );
        *counts.entry(chain).or_default() += 1;
    }
    println!(
        "{cut} stacks are cut, and {} whole",
        counts.values().sum::<u64>()
    );
    assert!(
        chains.iter().all(|it| counts.contains_key(it.as_ref())),
        "{counts:#?}"
    );
    assert!(cut < counts.values().sum::<u64>());
}

/// Runs the shapes of the workload `program` by `route`, and checks them against the source.
pub fn check_shapes(program: &str, route: &str) -> String {
    let is_musl = program.ends_with("musl");
    let mut shapes = vec![
        ("deep", format!("main deep {}", "descend ".repeat(100))),
        ("variable", "main variable allocate descend ".into()),
        ("signalled", "main signalled provoke handler ".into()),
        ("other_stack", "main other_stack provoke handler ".into()),
        ("jit", "main jit generated ".into()),
        ("thread", "thread_main descend descend ".into()),
        ("vdso", "main variable allocate descend ".into()),
    ];
    // musl has no fibers, and only call frame information can describe a realigned frame.
    if !is_musl {
        shapes.push((
            "realigned",
            "main realigned realign allocate descend ".into(),
        ));
        shapes.push(("fiber", "fiber_main descend descend ".into()));
    }
    // Copies of the deep stack use up the time budget, so that the next ones would be cut.
    shapes.rotate_left(1);
    let names = Vec::from_iter(shapes.iter().map(|shape| shape.0)).join(" ");
    // Only about one sample in 15 of the shape `stubs` falls into the stub itself.
    let stubs = if program == "shapes" { 360 } else { 1 };
    let (stacks, said) = record(&format!(
        "-e timer -F 199 --unwind-route {route} -- sh -ec '$W/{program} 0 variable
        for shape in {names}; do $W/run-until sample_received 50 $W/{program} 600000 $shape; done
        $W/run-until sample_received {stubs} $W/{program} 600000 stubs'"
    ));
    let chains = Vec::from_iter(shapes.iter().map(|shape| format!("{}spin", shape.1)));
    let own = chains.join(" ");
    assert_chains(&stacks, "spin", &chains, |function, file| match file {
        "[anon]" => Some("generated"),
        // The C library's own functions differ from one build to the next.
        _ => (file == program && own.split(' ').any(|it| it == function)).then_some(function),
    });
    for stack in stacks.iter().filter(|stack| stack.end == "whole") {
        let has = |name| stack.frames.iter().any(|frame| frame.0 == name);
        let root = &stack.frames[0].0;
        assert!(!has("main") || root == "_start", "{stack:?}");
        assert!(
            !has("fiber_main") || stack.frames.iter().take(2).any(|it| it.0 == "fiber_main"),
            "{stack:?}"
        );
    }

    for (shape, leaf) in [("vdso", "[vdso]"), ("stubs", "labs@plt")] {
        let inside = stacks.iter().filter(|stack| {
            let (function, file) = stack.frames.last().unwrap();
            function == leaf || file == leaf
        });
        let inside = inside.filter(|stack| stack.end != "copy_exhausted");
        let mut under_shape = 0;
        for stack in inside
            .filter(|it| it.frames.iter().any(|frame| frame.0 == shape) || it.frames.len() == 1)
        {
            assert!(
                stack.end == "whole" && stack.frames[0].0 == "_start",
                "{stack:?}"
            );
            under_shape += 1;
        }
        assert!(
            under_shape > 0 || program != "shapes",
            "no sample was in {leaf}"
        );
    }
    said
}

/// Checks that no sample gets the other's caller, if two call paths with equal frames take turns.
pub fn check_twins(program: &str, options: &str) -> String {
    let (stacks, said) = record(&format!(
        "-e timer -F 999 {options} -- $W/run-until sample_received 1000 $W/{program}"
    ));
    for side in ["left", "right"] {
        let leaf = format!("under_{side}");
        let inside = stacks
            .iter()
            .filter(|it| it.frames.last().unwrap().0 == leaf);
        let mut whole = 0;
        for stack in inside {
            let callers = stack.frames.iter().rev().skip(1).take(4);
            let callers = Vec::from_iter(callers.map(|frame| &frame.0[..]));
            let truth = ["inner", "middle", side, "main"];
            // Frame pointers skip the caller of a leaf that has no frame yet, and the stack says so.
            let skips = stack.end == "guessed" && callers.starts_with(&truth[1..]);
            assert!(skips || truth.starts_with(&callers), "{stack:?}");
            whole += usize::from(callers == truth);
        }
        assert!(whole > 200, "only {whole} stacks lead to {leaf}");
    }
    said
}

/// Checks a stripped Go program: frameless leaves, calls into C and back, and the system stack.
pub fn check_go() {
    let (stacks, _) = record(
        "-e timer -F 499 -- sh -ec 'for shape in leaf c back collect; do
            $W/run-until sample_received 500 $W/chains 600000 $shape; done'",
    );
    let main = "runtime.goexit runtime.main main.main";
    let into_c = "main._Cfunc_c_outer runtime.cgocall runtime.asmcgocall";
    let back = "crosscall2 runtime.cgocallback main.goBack";
    let chains = [
        format!("{main} main.leaf main.spin"),
        format!("{main} main.andBack {into_c} C {back} main.leaf main.spin"),
    ];
    // The C functions have lost their names, and compilers differ in which of them call their next.
    let stacks = Vec::from_iter(stacks.into_iter().map(|mut stack| {
        stack.frames.retain(|it| {
            !it.0.contains("cgocallbackg")
                && !it.0.contains("_cgoexp")
                && !it.0.ends_with("_landingpad")
        });
        for frame in stack.frames.iter_mut().filter(|it| it.1 == "chains") {
            if frame.0.is_empty() || frame.0 == "goBack" {
                frame.0 = "C".into();
            }
        }
        stack.frames.dedup_by(|a, b| a.0 == "C" && b.0 == "C");
        stack
    }));
    assert_chains(&stacks, "main.spin", &chains, |function, _| Some(function));
    let has = |stack: &Stack, name: &str| stack.frames.iter().any(|frame| frame.0 == name);
    let count = |names: &[&str]| {
        let whole = stacks
            .iter()
            .filter(|it| it.end == "whole" && it.frames[0].0 == "runtime.goexit");
        whole
            .filter(|it| names.iter().all(|name| has(it, name)))
            .count()
    };
    let in_c = count(&["main.intoC", "runtime.cgocall", "runtime.asmcgocall", "C"]);
    let collecting = count(&[
        "runtime.gcBgMarkWorker",
        "runtime.systemstack",
        "runtime.gcDrain",
    ]);
    let mut cut = BTreeMap::<_, usize>::new();
    // The shell that starts the program is not Go's concern.
    let is_in_go = |stack: &Stack| stack.frames.iter().any(|frame| frame.1 == "chains");
    for stack in stacks.iter().filter(|it| it.end != "whole" && is_in_go(it)) {
        *cut.entry((&stack.end, &stack.frames[0])).or_default() += 1;
    }
    println!(
        "of {}, {in_c} are in C and {collecting} collecting; cut: {cut:?}",
        stacks.len()
    );
    assert!(in_c > 200 && collecting > 20);
    cut.retain(|cause, _| cause.0 != "copy_exhausted");
    assert!(cut.values().sum::<usize>() < stacks.len() / 30);
}
