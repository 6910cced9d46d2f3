// SPDX-License-Identifier: MIT OR Apache-2.0

//! The parser on bare records, as the ring of a live event holds them.

use crate::builder::{pair, words};
use crate::records::{USER, attr, fork, map, name, sample, side, story};
use oxprof_abi::{FileOffset, RuntimeAddress};
use oxprof_perfdata::{Attr, Aux, Fork, Mmap, Mode, Parser, RawRecord, Record, Task};

fn parser() -> Parser {
    Parser::new(vec![Attr::parse(&attr(1, 0, 0, 0), &words(&[1]))])
}

fn parse(bytes: &[u8]) -> Option<Record<'_>> {
    parser().parse(&RawRecord::new(bytes)?)
}

#[test]
fn each_field_comes_from_its_place() {
    let task = Task::new(7, 8);
    let mmap = Mmap {
        task: Task::new(7, 7),
        mode: Mode::User,
        start: RuntimeAddress(0x1000),
        size: 0x2000,
        offset: FileOffset(0x300),
        path: b"/a",
        ..Mmap::default()
    };
    let mmap2 = |misc, file: [u64; 3]| {
        let fields = [
            &[pair(7, 7), 0x1000, 0x2000, 0x300],
            &file[..],
            &[pair(5, 2)],
        ];
        side(10, misc, 1, &fields.concat(), Some("/a"))
    };
    let forked = Fork {
        child: task,
        parent: Task::new(5, 5),
        is_synthesized: false,
    };
    let aux = Aux {
        offset: 1,
        size: 2,
        flags: 3,
    };
    let cases = [
        (
            side(1, 2, 1, &[pair(7, 7), 0x1000, 0x2000, 0x300], Some("/a")),
            Record::Mmap(mmap),
        ),
        (map(1, 7, [0x1000, 0x2000, 0x300], "/a"), Record::Mmap(mmap)),
        (
            mmap2(2, [9, 40, 41]),
            Record::Mmap(Mmap {
                device: 9 << 8,
                inode: (40, 41),
                ..mmap
            }),
        ),
        (
            mmap2(2 | 1 << 14, [pair(2, 0xcdab), 0, 0]),
            Record::Mmap(Mmap {
                build_id: &[0xab, 0xcd],
                ..mmap
            }),
        ),
        (name(1, 7, 8, false, "b"), Record::Comm(task, b"b")),
        (name(1, 7, 8, true, "b"), Record::Exec(task, b"b")),
        (fork(1, 7, 8, 5), Record::Fork(forked)),
        (
            side(4, 0, 1, &[pair(7, 5), pair(8, 6), 1], None),
            Record::Exit(task),
        ),
        (side(2, 0, 1, &[1, 40], None), Record::Lost(40)),
        (side(13, 0, 1, &[40], None), Record::LostSamples(40)),
        (side(13, 1 << 15, 1, &[40], None), Record::Other),
        (side(11, 0, 1, &[1, 2, 3], None), Record::Aux(aux)),
        (side(14, 0, 1, &[], None), Record::SwitchIn),
        (side(14, 1 << 13, 1, &[], None), Record::Other),
        (
            side(15, 0, 1, &[pair(7, 8)], None),
            Record::SwitchCpuWide(task),
        ),
    ];
    for (bytes, expected) in &cases {
        assert_eq!(parse(bytes), Some(*expected));
        let id = parser().sample_id(&RawRecord::new(bytes).unwrap());
        assert_eq!(id.unwrap().time, Some(1));
    }
    let bytes = sample(3, 7, 8, &[USER, 0x1010]);
    let Some(Record::Sample(it)) = parse(&bytes) else {
        panic!("not a sample");
    };
    assert_eq!((it.id.task, it.id.time), (task, Some(3)));
    assert_eq!((it.mode, it.ip.0, it.period), (Mode::User, 0x1010, 1000));
}

#[test]
fn a_record_of_any_type_and_size_is_parsed_or_refused() {
    for whole in story() {
        for (kind, size) in (0..90).flat_map(|kind| (8..=whole.len()).map(move |size| (kind, size)))
        {
            let mut bytes = whole[..size].to_vec();
            (bytes[0], bytes[6]) = (kind, size as u8);
            let parsed = parse(&bytes);
            let needs_fields =
                [1, 2, 3, 4, 7, 9, 10, 11, 13, 15, 17, 21, 22, 67, 71].contains(&kind);
            assert!(size > 8 || parsed.is_none() == needs_fields, "{kind}");
        }
    }
}
