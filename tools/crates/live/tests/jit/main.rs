// SPDX-License-Identifier: MIT OR Apache-2.0

//! Real processes and their files. The toy JIT says what it ran and when, and stands in for the
//! driver's samples.

mod toy;

use oxprof_host::clock::now;
use oxprof_jit::{AMBIGUOUS, Resolver};
use oxprof_profile::{ProgramKey, RuntimeAddress};
use std::fs;
use std::os::unix::fs::{chown, symlink};
use std::process::Command;
use toy::{Toy, record};

const F_THEN_G: [&str; 2] = ["f:300", "g:700"];

#[test]
fn one_address_has_two_names_in_turn() {
    for mode in ["dump", "buffered-dump"] {
        let run = record(&mut [Toy::start(mode, &F_THEN_G)]);
        assert_eq!(run.pairs(), [("f", "f"), ("g", "g")], "{mode}");
        assert_eq!(run.profile.warnings, [""; 0]);
    }
}

#[test]
fn a_map_is_ambiguous_only_around_the_change() {
    let run = record(&mut [Toy::in_lockstep("map", &F_THEN_G)]);
    let mut pairs = run.pairs();
    pairs.retain(|pair| pair.1 != AMBIGUOUS);
    assert_eq!(pairs, [("f", "f"), ("g", "g")]);
    assert!(run.count(AMBIGUOUS) <= 31, "of one sample a millisecond");
}

#[test]
fn a_buffered_map_names_a_sole_owner_and_guesses_at_no_other() {
    let run = record(&mut [Toy::start("buffered-map", &["f:100"])]);
    assert_eq!(run.pairs(), [("f", "f")]);
    let run = record(&mut [Toy::start("buffered-map", &["f:100", "g:100"])]);
    assert_eq!(run.pairs(), [("f", AMBIGUOUS), ("g", AMBIGUOUS)]);
    run.assert_warns(AMBIGUOUS);
}

#[test]
fn a_map_that_is_written_at_the_exit_is_not_believed() {
    let run = record(&mut [Toy::in_lockstep("exit-map", &["f:100", "g:200"])]);
    assert!(!run.pairs().contains(&("f", "g")));
    run.assert_warns("only afterwards");
}

#[test]
fn what_a_killed_jit_left_in_its_buffer_is_unknown() {
    // The loads in between push `f` into the file.
    let steps = ["f:50", "many:40", "g:50", "kill"];
    let run = record(&mut [Toy::start("buffered-dump", &steps)]);
    assert_eq!(run.pairs(), [("f", "f"), ("g", "")]);
    run.assert_warns("had not written out");
}

#[test]
fn a_sample_that_could_not_wait_is_named_in_the_end() {
    let mut toy = Toy::start("buffered-dump", &["f:100"]);
    toy.is_released_early = true;
    assert_eq!(record(&mut [toy]).pairs(), [("f", "f")]);

    let mut toy = Toy::start("buffered-dump", &["f:100", "g:100"]);
    toy.is_released_early = true;
    assert!(
        record(&mut [toy])
            .pairs()
            .iter()
            .all(|it| it.1.is_empty() || it.0 == it.1)
    );
}

#[test]
fn a_child_inherits_names_and_an_exec_ends_them() {
    for mode in ["dump", "map"] {
        let run = record(&mut [Toy::in_lockstep(mode, &["f:50", "fork", "-:50", "g:50"])]);
        let mut pairs = run.pairs();
        pairs.retain(|pair| pair.1 != AMBIGUOUS);
        assert_eq!(pairs, [("-", "f"), ("f", "f"), ("g", "g")], "{mode}");

        let steps = ["f:100", "exec", "many:1", "-:50", "g:100"];
        let run = record(&mut [Toy::in_lockstep(mode, &steps)]);
        let pairs = run.pairs();
        assert!(!pairs.contains(&("-", "f")), "{mode}");
        assert!(pairs.contains(&("f", "f")) && pairs.contains(&("g", "g")));
    }
}

#[test]
fn a_file_that_a_child_makes_just_before_its_exit_is_found() {
    // By then the searches for it are far apart.
    let run = record(&mut [Toy::start("dump", &["f:300", "fork", "-:400", "g:10"])]);
    assert_eq!(run.pairs(), [("-", "f"), ("f", "f"), ("g", "g")]);
}

#[test]
fn a_child_whose_file_was_emptied_does_not_get_its_parents_name() {
    let mut toy = Toy::start("dump", &["f:20", "fork", "g:20", "exec", "h:20"]);
    toy.wait();
    assert_eq!(
        record(&mut [toy]).pairs(),
        [("f", "f"), ("g", ""), ("h", "h")]
    );
}

#[test]
fn two_containers_never_mix() {
    for mode in ["dump", "map"] {
        let mut toys =
            ["left:100", "right:100"].map(|step| Toy::contained(None, mode, &[step, "wait"]));
        assert_eq!(
            record(&mut toys).pairs(),
            [("left", "left"), ("right", "right")]
        );
    }
}

#[test]
fn containers_that_share_a_map_get_no_names() {
    let tmp = tempfile::tempdir().unwrap();
    let start = |step| Toy::contained(Some(tmp.path()), "map", &[step, "wait"]);
    let run = record(&mut ["left:100", "right:100"].map(start));
    assert_eq!(run.pairs(), [("left", ""), ("right", "")]);
    run.assert_warns("is shared by processes");
}

/// Has `plant` make the map of a process that writes none, and returns the run.
fn planted(plant: impl FnOnce(&std::path::Path)) -> toy::Run {
    let tmp = tempfile::tempdir().unwrap();
    let mut toy = Toy::contained(Some(tmp.path()), "map", &["wait", "-:50", "wait"]);
    plant(&tmp.path().join("perf-1.map"));
    toy.resume();
    record(&mut [toy])
}

#[test]
fn only_a_plain_and_current_file_of_the_right_user_is_believed() {
    const LINE: &str = "10000000 100 planted\n";
    let run = planted(|path| fs::write(path, LINE).unwrap());
    assert_eq!(run.pairs(), [("-", "planted")]);

    let link = planted(|path| {
        fs::write(path.with_file_name("other"), LINE).unwrap();
        symlink("other", path).unwrap();
    });
    let fifo =
        planted(|path| assert!(Command::new("mkfifo").arg(path).status().unwrap().success()));
    for run in [link, fifo] {
        assert_eq!(run.pairs(), [("-", "")]);
        run.assert_warns("is a link or a special file");
    }

    let tmp = tempfile::tempdir().unwrap();
    fs::write(tmp.path().join("perf-1.map"), LINE).unwrap();
    // The process must begin later than the 30 ms by which a file's time may be out.
    std::thread::sleep(std::time::Duration::from_millis(60));
    let stale = record(&mut [Toy::contained(Some(tmp.path()), "map", &["-:50", "wait"])]);
    assert_eq!(stale.pairs(), [("-", "")]);

    // Only root can give a file away. The guest tests do this too.
    if rustix::process::geteuid().is_root() {
        let foreign = planted(|path| {
            fs::write(path, LINE).unwrap();
            chown(path, Some(12345), None).unwrap();
        });
        assert_eq!(foreign.pairs(), [("-", "")]);
        foreign.assert_warns("belongs to user 12345");
    }
}

/// Makes a `/tmp` in which an earlier PID 1 has left a map with the contents `text`.
fn with_old_map(text: &str) -> tempfile::TempDir {
    let tmp = tempfile::tempdir().unwrap();
    fs::write(tmp.path().join("perf-1.map"), text).unwrap();
    // The next process must begin later than the 40 ms by which the two times may be out.
    std::thread::sleep(std::time::Duration::from_millis(60));
    tmp
}

#[test]
fn appending_to_an_old_map_does_not_revive_its_names() {
    for text in ["10000000 100 old\n", "10000000 100 cut_o"] {
        let tmp = with_old_map(text);
        let steps = ["many:1", "-:50", "wait", "g:50", "wait"];
        let mut toy = Toy::contained(Some(tmp.path()), "map", &steps);
        toy.go_in_lockstep();
        // The warning is for a map that has grown before the recorder first sees it.
        while fs::read(tmp.path().join("perf-1.map")).unwrap() == text.as_bytes() {
            std::thread::yield_now();
        }
        let run = record(&mut [toy]);
        let mut pairs = run.pairs();
        pairs.retain(|pair| pair.1 != AMBIGUOUS);
        assert_eq!(pairs, [("-", ""), ("g", "g")]);
        run.assert_warns("lines of an earlier program");
    }
}

#[test]
fn only_node_is_believed_to_have_emptied_an_old_map() {
    for (is_node, name) in [(true, "f"), (false, "")] {
        let tmp = with_old_map("10000000 100 old\n");
        let mut toy = Toy::contained(Some(tmp.path()), "truncated-map", &["f:50", "wait"]);
        if is_node {
            toy.pose_as_node();
        }
        let run = record(&mut [toy]);
        assert_eq!(run.pairs(), [("f", name)]);
        assert_eq!(run.profile.warnings.is_empty(), is_node);
    }
}

#[test]
fn nodes_map_is_whole_even_if_it_ends_with_a_block() {
    // With one of these lengths, 256 lines take 4,096 bytes.
    for name in ["fff", "ffff"] {
        let mut toy = Toy::start("map", &[&*format!("{name}:1"); 256]);
        toy.pose_as_node();
        toy.wait();
        assert_eq!(record(&mut [toy]).pairs(), [(name, name)]);
    }
}

#[test]
fn appending_after_an_exec_does_not_revive_the_names_before_it() {
    let steps = ["f:100", "exec", "-:50", "many:1", "-:50"];
    let mut toy = Toy::start("map", &steps);
    toy.wait();
    let run = record(&mut [toy]);
    assert!(!run.pairs().contains(&("-", "f")));
}

#[test]
fn code_without_a_file_earns_a_hint() {
    let run = record(&mut [Toy::start("map", &["-:50"])]);
    run.assert_warns("toy-jit: it has no perf map or jitdump file");
}

#[test]
fn nothing_is_said_about_a_time_that_the_files_have_not_reached() {
    let mut toy = Toy::start("dump", &["wait", "f:1"]);
    let (task, mut resolver) = (toy.task(), Resolver::default());
    let time = now();
    resolver.want(&task, time);
    assert!(resolver.may_learn(ProgramKey::of(&task), time));
    assert!(
        resolver
            .resolve(ProgramKey::of(&task), RuntimeAddress(toy::CODE), time)
            .is_none()
    );
    resolver.poll_to_end();
    assert!(
        resolver
            .resolve(ProgramKey::of(&task), RuntimeAddress(toy::CODE), time)
            .is_some()
    );
    toy.resume();
}
