// SPDX-License-Identifier: MIT OR Apache-2.0

//! Files that the tests build, so that the right answer is known.

use crate::builder::{pair, record, words};
use crate::records::*;
use crate::support::{Seen, read_bytes, run};
use oxprof_profile::{Profile, StackEnd};
use oxprof_symbols::Search;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

fn read(bytes: &[u8]) -> (Profile, Vec<Seen>) {
    read_bytes(bytes, &Search::default()).unwrap()
}

fn in_directory(directory: &tempfile::TempDir) -> Search {
    Search {
        symbol_dirs: vec![directory.path().into()],
        debuginfod: false,
    }
}

fn functions(samples: &[Seen]) -> Vec<&str> {
    samples.iter().map(|it| &*it.frames[0].1).collect()
}

#[test]
fn each_sample_sees_the_mappings_and_names_of_its_time() {
    let pipe = record(64, 0, &[attr(1, 0, 0, 0), words(&[1])].concat());
    let pipe = [b"PERFILE2".to_vec(), words(&[16]), pipe, story().concat()].concat();
    for bytes in [file(&story()), file(&compressed(&story())), pipe] {
        let (profile, samples) = read(&bytes);
        let expected = [
            "shell: /shell+0x110 /shell+0x1120",
            "shell: /shell+0x110 /plugin+0x20 /shell+0x2130",
            "shell: /shell+0x110 /shell+0x1120",
            "child: [unknown]+0x1010",
            "child: /child+0x10",
            "worker: /child+0x10 /child+0x20",
        ];
        assert_eq!(
            samples.iter().map(Seen::summary).collect::<Vec<_>>(),
            expected
        );
        assert_eq!(
            [samples[4].end, samples[5].end],
            [StackEnd::Whole, StackEnd::NotCode]
        );
        let processes = profile.processes.rows().iter();
        let processes: Vec<_> = processes
            .map(|it| (it.pid, it.name.to_string(), it.parent))
            .collect();
        let expected = [
            (10, "shell", None),
            (11, "shell", Some(10)),
            (11, "child", Some(10)),
        ];
        assert_eq!(
            processes,
            expected.map(|(pid, name, parent)| (pid, name.into(), parent))
        );
        assert!(!profile.counts.cut);
    }
}

#[test]
fn a_sample_that_comes_too_late_is_unknown_rather_than_wrong() {
    let (_, samples) = read(&file(&[
        map(1, 7, [0x1000, 0x1000, 0], "/old"),
        map(5, 7, [0x1000, 0x1000, 0], "/new"),
        sample(6, 7, 7, &[USER, 0x1010]),
        round(),
        round(),
        sample(3, 7, 7, &[USER, 0x1010]),
    ]));
    assert_eq!(samples[0].summary(), ":7: /new+0x10");
    assert_eq!(samples[1].summary(), ":7: [unknown]+0x1010");
}

#[test]
fn a_loss_that_perf_notes_twice_is_counted_once() {
    let (lost, again) = (side(2, 0, 2, &[1, 40], None), side(13, 0, 0, &[40], None));
    let (profile, _) = read(&file(&[sample(1, 7, 7, &[USER, 1]), lost, again]));
    assert_eq!((profile.counts.taken(), profile.counts.lost()), (41, 40));
    assert!(profile.warnings[0].contains("lost 40"));
}

#[test]
fn a_group_is_charged_what_each_counter_moved() {
    // READ, with ID and GROUP.
    let attrs = [attr(0, 0, 1 << 4, 0xc), attr(0, 1, 1 << 4, 0xc)];
    let sample = |time, cycles, instructions| {
        let fields = [
            1,
            0x10,
            pair(7, 7),
            time,
            1000,
            2,
            cycles,
            1,
            instructions,
            2,
            0,
        ];
        record(9, 2, &words(&fields))
    };
    let records = [sample(1, 100, 30), sample(2, 250, 30), sample(3, 300, 37)];
    let (_, samples) = read(&file_of(&attrs, &records));
    let costs = |event| {
        samples
            .iter()
            .filter(|it| it.event == event)
            .map(|it| it.cost)
            .collect()
    };
    let costs: [Vec<_>; 2] = ["cycles", "instructions"].map(costs);
    assert_eq!(costs, [vec![100, 150, 50], vec![30, 7]]);
}

#[test]
fn each_thread_has_its_own_inherited_counters() {
    let mut attr = attr(0, 0, 1 << 4, 0xc);
    attr[40] |= 2;
    let sample = |time, tid, cycles| {
        let fields = [1, 0x10, pair(7, tid), time, 1000, 1, cycles, 1, 0];
        record(9, 2, &words(&fields))
    };
    let records = [
        sample(1, 7, 100),
        sample(2, 8, 40),
        sample(3, 7, 150),
        sample(4, 8, 9),
    ];
    let (_, samples) = read(&file_of(&[attr], &records));
    let costs: Vec<_> = samples.iter().map(|it| it.cost).collect();
    assert_eq!(costs, [100, 40, 50, 9]);
}

#[test]
fn kernel_names_come_only_from_the_same_build_and_follow_it_when_it_moves() {
    const TEXT: u64 = 0xffff_ffff_9000_0000;
    let directory = tempfile::tempdir().unwrap();
    let place = directory.path().join(".build-id/ab/cd");
    fs::create_dir_all(&place).unwrap();
    let list = "ffffffff81000000 T _text\nffffffff81000100 t alias\nffffffff81000100 T first\n\
                ffffffff81000200 T second\nffffffff81000300 D datum\nffffffff81000400 B _end\n";
    fs::write(place.join("kallsyms"), list).unwrap();
    let bytes = |build_id: u64| {
        let fields = [u64::MAX, TEXT, 0x1000, TEXT, 2 | build_id << 32, 0, 0, 0];
        let program = |time, name| side(17, 0, time, &[TEXT + 0x8000, pair(64, 1)], Some(name));
        file(&[
            side(10, 1 | 1 << 14, 0, &fields, Some("[kernel.kallsyms]_text")),
            map(1, 7, [0x1000, 0x1000, 0], "/program"),
            sample(
                2,
                7,
                7,
                &[KERNEL, TEXT + 0x200, TEXT + 0x200, USER, 0x1010, 0x1021],
            ),
            sample(3, 7, 7, &[KERNEL, TEXT + 0x310]),
            program(4, "bpf_prog_a"),
            sample(5, 7, 7, &[KERNEL, TEXT + 0x8008]),
            program(6, "bpf_prog_b"),
            sample(7, 7, 7, &[KERNEL, TEXT + 0x8008]),
        ])
    };
    let (_, samples) = read_bytes(&bytes(0xcdab), &in_directory(&directory)).unwrap();
    assert_eq!(
        functions(&samples),
        ["second", "", "bpf_prog_a", "bpf_prog_b"]
    );
    // The caller ends where the next function begins.
    assert_eq!(samples[0].frames[1].1, "first");
    assert!(
        samples[0]
            .summary()
            .ends_with(" /program+0x10 /program+0x20")
    );

    let (profile, samples) = read_bytes(&bytes(0xceab), &in_directory(&directory)).unwrap();
    assert_eq!(functions(&samples)[0], "");
    assert!(profile.warnings[0].starts_with("the kernel has no names"));
}

#[test]
fn a_perf_map_names_what_only_one_function_has_held() {
    let directory = tempfile::tempdir().unwrap();
    let lines = "1000 100 first one\n1100 100 second\n1180 80 third\n";
    fs::write(directory.path().join("perf-7.map"), lines).unwrap();
    let mut records = vec![map(1, 7, [0x1000, 0x1000, 0], "//anon")];
    records.extend([0x10ff, 0x1100, 0x1180, 0x1200].map(|at| sample(2, 7, 7, &[USER, at])));
    let (_, samples) = read_bytes(&file(&records), &in_directory(&directory)).unwrap();
    assert_eq!(
        functions(&samples),
        ["first one", "second", "[ambiguous]", ""]
    );
}

#[test]
fn a_perf_map_names_shared_memory_and_all_tiers_alike() {
    let directory = tempfile::tempdir().unwrap();
    let lines = "1000 100 JS:~f\n1000 100 JS:o*f\n2000 100 JS:g\n";
    fs::write(directory.path().join("perf-7.map"), lines).unwrap();
    // A JIT maps a memfd with MAP_SHARED (1), and a loader with MAP_PRIVATE (2).
    let mut records = Vec::new();
    for (start, flags) in [(0x1000, 1), (0x2000, 2)] {
        let fields = [pair(7, 7), start, 0x1000, 0, 0, 0, 0, pair(5, flags)];
        records.push(side(10, 2, 1, &fields, Some("/memfd:code (deleted)")));
    }
    records.extend([0x1010, 0x2010].map(|at| sample(2, 7, 7, &[USER, at])));
    let (_, samples) = read_bytes(&file(&records), &in_directory(&directory)).unwrap();
    assert_eq!(functions(&samples), ["JS:f", ""]);
}

#[test]
fn a_forked_process_is_named_from_its_own_map_before_its_parents() {
    let directory = tempfile::tempdir().unwrap();
    let parents = "1000 100 early\n1100 100 parents\n";
    fs::write(directory.path().join("perf-7.map"), parents).unwrap();
    fs::write(directory.path().join("perf-8.map"), "1100 100 childs\n").unwrap();
    let mut records = vec![map(1, 7, [0x1000, 0x1000, 0], "//anon"), fork(2, 8, 8, 7)];
    let taken = [(8, 0x1000), (8, 0x1100), (7, 0x1100)];
    records.extend(taken.map(|(pid, at)| sample(3, pid, pid, &[USER, at])));
    let (_, samples) = read_bytes(&file(&records), &in_directory(&directory)).unwrap();
    assert_eq!(functions(&samples), ["early", "childs", "parents"]);
}

/// Builds the library `name`, which holds only `spin`, and sets its modification time with `touch
/// -d time`. Returns the name of a sample in it, from a perf.data that says that the library was
/// mapped a minute ago with the inode generation `generation`.
fn name_by_inode(directory: &Path, name: &str, time: &str, generation: u64) -> String {
    let script = format!(
        "echo 'void spin(void) {{}}' | gcc -xc - -shared -nostdlib -Wl,-Ttext=0x1000 -o {name}
         touch -d '{time}' {name}"
    );
    run(directory, &script);
    let path = directory.join(name);
    let inode = path.metadata().unwrap().ino();
    let fields = [
        pair(7, 7),
        0x1000,
        0x1000,
        0x1000,
        0,
        inode,
        generation,
        pair(5, 2),
    ];
    let (_, samples) = read(&file(&[
        side(10, 2, 1, &fields, path.to_str()),
        sample(60_000_000_000, 7, 7, &[USER, 0x1000]),
    ]));
    functions(&samples)[0].into()
}

#[test]
fn a_file_written_after_it_was_mapped_has_names_only_if_perf_inject_made_it() {
    let directory = tempfile::tempdir().unwrap();
    let name = |name, time| name_by_inode(directory.path(), name, time, 0);
    assert_eq!(name("old.so", "-1 hour"), "spin");
    assert_eq!(name("new.so", "-1 second"), "");
    assert_eq!(name("jitted-7-1.so", "-1 second"), "spin");
}

#[test]
fn a_later_file_with_the_same_inode_number_has_no_names_where_inodes_have_generations() {
    let directory = tempfile::tempdir().unwrap();
    // On a file system without generations, the inode's number alone must decide. The unit test of
    // `Identity::is_inode` checks both cases on any machine.
    let has_generations = !run(directory.path(), "lsattr -dv . || true").is_empty();
    let expected = if has_generations { "" } else { "spin" };
    let name = name_by_inode(directory.path(), "a.so", "-1 hour", 1 << 32);
    assert_eq!(name, expected);
}

#[test]
fn long_runs_of_small_and_huge_records_are_merged_by_time() {
    let (cpus, turns) = (3u64, 600u64);
    let mut records = vec![map(1, 7, [0, 1 << 20, 0], "/program")];
    for batch in 0..4 {
        for cpu in 0..cpus {
            // The later CPUs are copied later, so they reach into the next round.
            let reach = |batch: u64| {
                if batch == 0 {
                    0
                } else {
                    batch * turns + cpu * 50
                }
            };
            records.extend((reach(batch)..reach(batch + 1)).map(|turn| {
                let time = 2 + turn * cpus + cpu;
                let depth = if turn % 500 == 7 { 8000 } else { 1 + turn % 5 };
                sample(
                    time,
                    7,
                    7,
                    &[vec![USER], vec![time; depth as usize]].concat(),
                )
            }));
        }
        records.push(round());
    }
    let count = records.len() - 5;
    for bytes in [file(&records), file(&compressed(&records))] {
        let (_, samples) = read(&bytes);
        assert_eq!(samples.len(), count);
        assert!(samples.is_sorted_by(|a, b| a.frames[0].2 < b.frames[0].2));
    }
}

#[test]
fn compressed_records_cannot_expand_without_bound() {
    // A zstd stream may have many frames. Each of these holds 8 MiB of a record of no known type.
    let frame = zstd::encode_all(&record(200, 0, &[0; 32760]).repeat(256)[..], 1).unwrap();
    let mut records = vec![sample(1, 7, 7, &[USER, 1])];
    records.resize(50, record(81, 0, &frame));
    let (profile, samples) = read(&file(&records));
    assert!(profile.counts.cut && samples.len() == 1);
    assert!(profile.warnings[0].contains("expands to more than"));
}
