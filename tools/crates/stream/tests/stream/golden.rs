// SPDX-License-Identifier: MIT OR Apache-2.0

//! A stream with every kind of record, written byte by byte.

use crate::decoding::read;
use crate::words::folded;
use oxprof_profile::{CallGraph, FileStamp, Loss, Profile, Sample, StackEnd, Unit};
use proptest::prelude::*;
use std::io::Read;

/// One line for each record, or for each part of one.
const GOLDEN: &[&[u8]] = &[
    b"OXSTRM\0\x02",
    // Header: x86-64, 4 CPUs.
    b"\x01\x08\0\x3e\0\0\0\0\x04\0\0\0\0\0\0\0",
    b"\x05\0\0\0\0\0\0\x007.3.8\0\0\0\x02\0\0\0\0\0\0\0#1\0\0\0\0\0\0\x03\0\0\0\0\0\0\0box\0\0\0\0\0",
    // Events: the timer every 1,000,000 ns, and IBS op every 4096.
    b"\x03\x04\0\x08\0\0\0\0\x40\x42\x0f\0\0\0\0\0\x05\0\0\0\0\0\0\0timer\0\0\0",
    b"\x03\x04\0\x0a\0\0\0\0\0\x10\0\0\0\0\0\0\x06\0\0\0\0\0\0\0ibs_op\0\0",
    // Start at 256.
    b"\x02\x03\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\x09\0\0\0\0\0\0\0",
    // Process 7 forks 42, which runs `ls -l`.
    b"\x09\x06\0\0\0\0\0\0\x10\x01\0\0\0\0\0\0\x2a\0\0\0\x07\0\0\0",
    b"\x10\x01\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0",
    b"\x0a\x07\0\0\0\0\0\0\x20\x01\0\0\0\0\0\0\x2a\0\0\0\x07\0\0\0",
    b"\x10\x01\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0ls\0-l\0\0\0",
    // The module ext4 is loaded.
    b"\x0c\x04\0\x01\0\0\0\0\x21\x01\0\0\0\0\0\0\x04\0\0\0\0\0\0\0ext4\0\0\0\0",
    // CPU 3 runs thread 43 of process 42.
    b"\x04\x01\0\x03\0\0\0\0",
    b"\x05\x09\0\0\0\0\0\0\x2a\0\0\0\x2b\0\0\0\x10\x01\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0",
    b"worker\0\0\0\0\0\0\0\0\0\0ls\0\0\0\0\0\0\0\0\0\0\0\0\0\0",
    // Cookie 16: device 1, inode 2, 100 bytes, written at 5 s and 6 ns.
    b"\x07\x09\0\x10\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0",
    b"\x64\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0/bin/ls\0",
    // 32 bytes of ext4 at 0xffffffffc0001000.
    b"\x08\x07\0\0\0\0\0\0\0\x10\0\xc0\xff\xff\xff\xff\x20\0\0\0\0\0\0\0",
    b"\x08\0\0\0\0\0\0\0ext4_map\x04\0\0\0\0\0\0\0ext4\0\0\0\0",
    // A whole stack at 512: one kernel frame, and then the vDSO, cookie 16 and anonymous memory.
    b"\x06\x06\0\x08\x01\x01\x30\0\0\x02\0\0\0\0\0\0\x1f\x10\0\xc0\xff\xff\xff\xff",
    b"\x50\x08\0\0\0\x01\0\x80\x34\x12\0\0\0\x10\0\x80\0\x70\0\0\0\0\0\0",
    // An IBS sample at 768 in an unknown mapping, with two words of its own.
    b"\x06\x06\0\x0a\0\0\x10\0\0\x03\0\0\0\0\0\0\x99\0\0\0\0\0\0\x40",
    b"\x20\x03\0\x0e\0\0\0\0\x0a\0\0\0\0\0\0\0\x0b\0\0\0\0\0\0\0",
    // A kind from the future.
    b"\xc8\x02\0\0\0\0\0\0whatever",
    // Five samples are lost to the time budget. This record has a word from the future.
    b"\x0d\x04\0\x02\0\0\0\0\0\x03\0\0\0\0\0\0\x05\0\0\0\0\0\0\0whatever",
    // Process 42 exits. IBS ran for 8 of 9 ns.
    b"\x0b\x04\0\0\0\0\0\0\x10\x03\0\0\0\0\0\0\x2a\0\0\0\0\0\0\0\x10\x01\0\0\0\0\0\0",
    b"\x0e\x03\0\x0a\0\0\0\0\x09\0\0\0\0\0\0\0\x08\0\0\0\0\0\0\0",
    // End at 1024: 7 taken, 1 idle, 2 unrelated, 3 overruns.
    b"\x0f\x07\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0",
    b"\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0",
];

#[test]
fn every_kind_of_record_is_understood() {
    let (mut samples, mut records) = (Vec::new(), Vec::new());
    let mut sink = |_: &Profile, sample: &Sample<'_>| {
        records.push(sample.record.map(|it| (it.kind, it.words.to_vec())));
        samples.push(Sample {
            record: None,
            ..*sample
        });
        Ok(())
    };
    let profile = oxprof_stream::read_from(&GOLDEN.concat()[..], None, &mut sink).unwrap();
    assert_eq!(profile.warnings, [""; 0]);
    assert_eq!(records, [None, Some((14, vec![10, 11]))]);

    let [timer, ibs] = samples[..] else {
        panic!("{samples:?}")
    };
    let frames = "[anon]+7000;ls+1234;[vdso]+850;ext4_map@[ext4]";
    assert_eq!(folded(&profile, timer.stack), frames);
    assert_eq!(folded(&profile, ibs.stack), "[unknown]+99");
    assert_eq!(
        (timer.time, timer.cpu, timer.cost),
        (512, Some(3), 1_000_000)
    );
    assert_eq!(
        (timer.end, ibs.end, ibs.cost),
        (StackEnd::Whole, StackEnd::NotWalked, 4096)
    );
    let event = &profile.events[ibs.event];
    assert_eq!(
        (&event.name[..], event.unit, event.enabled, event.running),
        ("ibs_op", Unit::Count, 9, 8)
    );

    let thread = &profile.threads[timer.thread];
    let process = &profile.processes[thread.process];
    assert_eq!((thread.tid, process.pid, process.parent), (43, 42, Some(7)));
    assert_eq!([&thread.name, &process.name], ["worker", "ls"]);
    assert_eq!(process.arguments, ["ls", "-l"]);
    let stamp = FileStamp {
        size: 100,
        seconds: 5,
        nanoseconds: 6,
    };
    assert_eq!(profile.files.rows()[0].stamp, Some(stamp));

    let (about, counts) = (&profile.about, &profile.counts);
    assert_eq!(
        (about.machine, about.cpus, about.call_graph),
        (62, 4, CallGraph::FramePointers)
    );
    assert_eq!((about.start, about.end, about.wall_start), (256, 1024, 9));
    assert_eq!([&about.kernel, &about.host], ["7.3.8", "box"]);
    assert_eq!(
        (counts.recorded, counts.lost[&Loss::Budget], counts.taken()),
        (2, 5, 7)
    );
    assert_eq!(
        (counts.idle, counts.unrelated, counts.overruns, counts.cut),
        (1, 2, 3, false)
    );
}

#[test]
fn reads_may_split_records_anywhere_and_a_cut_is_reported() {
    let bytes = GOLDEN.concat();
    let whole = read(&bytes[..]);
    let sample_ends = [20, 22].map(|lines| GOLDEN[..lines].concat().len());
    for at in 0..bytes.len() {
        assert_eq!(read(bytes[..at].chain(&bytes[at..])), whole);
        let (profile, stacks) = read(&bytes[..at]);
        assert_eq!(
            stacks,
            whole.1[..sample_ends.iter().filter(|&&end| end <= at).count()]
        );
        assert!(profile.counts.cut && profile.warnings[0].contains("cut short"));
    }
}

proptest! {
    #![proptest_config(crate::decoding::seeded(1000))]

    #[test]
    fn changed_bytes_leave_a_profile_that_adds_up(changes: [(usize, u8); 3]) {
        let mut bytes = GOLDEN.concat();
        let length = bytes.len();
        for (at, byte) in changes {
            bytes[8 + at % (length - 8)] = byte;
        }
        let (profile, stacks) = read(&bytes[..]);
        prop_assert_eq!(profile.counts.recorded, stacks.len() as u64);
        prop_assert!(!profile.counts.cut || !profile.warnings.is_empty());
    }
}

/// `version-2.raw` was captured with `cat` from the driver of 0.1.0. The expected figures are that
/// driver's own statistics and what the command of 0.1.0 made of the file.
#[test]
fn a_stream_from_the_first_release_opens_whole() {
    let (profile, samples) = read(&include_bytes!("version-2.raw")[..]);
    let counts = &profile.counts;
    assert_eq!((samples.len(), counts.taken(), counts.lost()), (22, 22, 0));
    assert_eq!((counts.idle, counts.cut), (22, false));
    let has_file = |path: &str| profile.files.rows().iter().any(|file| file.path == path);
    assert!(has_file("/dev/shm/split") && has_file("/usr/lib/x86_64-linux-gnu/libc.so.6"));
    let functions = profile.functions.rows();
    assert!(functions.iter().any(|it| it.name == "do_group_exit"));
}
