// SPDX-License-Identifier: MIT OR Apache-2.0

//! The interface that OProfile's clients know: number files, `buffer` and its stream.

use oxprof_e2e::driver::{fresh, get, over_cpus, path, set, try_set};
use oxprof_e2e::{Scratch, percent, stream};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;

const ESC: u64 = u64::MAX;
const BUFFER_BYTES: usize = 131_072 * 8;

#[track_caller]
fn errno<T: std::fmt::Debug>(result: io::Result<T>) -> i32 {
    result.unwrap_err().raw_os_error().unwrap()
}

fn is_readable(file: &File, seconds: i64) -> bool {
    let timeout = Timespec {
        tv_sec: seconds,
        tv_nsec: 0,
    };
    poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

#[derive(Debug)]
struct Trace {
    pid: u64,
    executable: u64,
    kernel: bool,
    /// The cookie and the offset of each frame.
    frames: Vec<(u64, u64)>,
}

/// Parses the words of one read. Like OProfile's daemon, it keeps no state from earlier reads.
fn traces(mut words: &[u64]) -> Vec<Trace> {
    assert_eq!(words[..2], [ESC, 2]);
    let (mut traces, mut begun) = (Vec::<Trace>::new(), false);
    let (mut task, mut kernel, mut cookie) = (None, None, None);
    while !words.is_empty() {
        let len = match *words {
            [ESC, 1, _, executable, ESC, 7, pid, ..] => task.insert((pid, executable, 7)).2,
            [ESC, 2, _, ..] => {
                (task, kernel, cookie) = (None, None, None);
                3
            }
            [ESC, 3, new, ..] => cookie.insert((new, 3)).1,
            [ESC, mode @ (4 | 5), ..] => kernel.insert((mode == 4, 2)).1,
            [ESC, 6, ..] => 2,
            [ESC, 8, ..] => {
                begun = true;
                2
            }
            [value, 0, ..] if value != ESC => {
                let ((pid, executable, _), (kernel, _)) = (task.unwrap(), kernel.unwrap());
                if std::mem::take(&mut begun) {
                    traces.push(Trace {
                        pid,
                        executable,
                        kernel,
                        frames: Vec::new(),
                    });
                }
                let cookie = if kernel { 0 } else { cookie.unwrap().0 };
                traces.last_mut().unwrap().frames.push((cookie, value));
                2
            }
            _ => panic!(
                "oprofiled would abort at {:x?}",
                &words[..words.len().min(4)]
            ),
        };
        words = &words[len..];
    }
    traces
}

#[test]
fn number_files_have_the_classic_defaults_and_syntax() {
    fresh(&[]);
    let defaults = [
        "buffer_size",
        "buffer_watershed",
        "cpu_buffer_size",
        "backtrace_depth",
        "pointer_size",
        "enable",
    ];
    assert_eq!(defaults.map(get), [131_072, 32_768, 8192, 0, 8, 0]);
    assert_eq!(fs::read_to_string(path("cpu_type")).unwrap(), "timer");
    assert_eq!(rustix::fs::statfs(path("")).unwrap().f_type, 0x6f70_726f);
    for (text, value) in [
        ("12\r\n", 12),
        ("0x1f", 31),
        ("017", 15),
        ("5 apples", 5),
        (" 7", 0),
        ("9", 9),
        ("", 9),
    ] {
        set("backtrace_depth", text);
        assert_eq!(get("backtrace_depth"), value, "{text:?}");
    }
    for text in ["1025", "18446744073709551617", &"0".repeat(50)] {
        assert_eq!(
            errno(try_set("backtrace_depth", text)),
            libc::EINVAL,
            "{text}"
        );
    }
    let file = File::options()
        .read(true)
        .write(true)
        .open(path("buffer_size"))
        .unwrap();
    assert_eq!(errno(file.write_at(b"8192", 1)), libc::EINVAL);
    let mut piece = [0; 3];
    assert_eq!((file.read_at(&mut piece, 4).unwrap(), &piece), (3, b"72\n"));
    assert_eq!(errno(try_set("pointer_size", 4)), libc::EINVAL);
    assert_eq!(errno(fs::read(path("dump"))), libc::EINVAL);
}

#[test]
fn a_new_superblock_restores_the_sizes_but_not_the_depth() {
    fresh(&[("buffer_size", 65_536), ("backtrace_depth", 5)]);
    Scratch::new().sh("umount /dev/oprofile; mount -t oprofilefs nodev /dev/oprofile");
    assert_eq!(["buffer_size", "backtrace_depth"].map(get), [131_072, 5]);
}

#[test]
fn the_buffer_file_follows_the_classic_states() {
    fresh(&[("buffer_size", 32_768)]);
    assert_eq!(errno(try_set("enable", 1)), libc::EINVAL);
    assert_eq!(errno(File::open(path("buffer"))), libc::EINVAL);
    set("buffer_size", 131_072);
    let mut buffer = File::open(path("buffer")).unwrap();
    assert_eq!(errno(File::open(path("stream"))), libc::EBUSY);
    assert_eq!(errno(buffer.rewind()), libc::ESPIPE);
    assert_eq!(errno(buffer.read(&mut [0; 4096])), libc::EINVAL);

    let mut bytes = vec![0; BUFFER_BYTES];
    assert!(!is_readable(&buffer, 0));
    set("dump", 1);
    assert_eq!(buffer.read(&mut bytes).unwrap(), 0);

    set("buffer_watershed", 1);
    for _ in 0..2 {
        set("enable", 1);
        assert_eq!(errno(try_set("backtrace_depth", 1)), libc::EBUSY);
        assert!(!is_readable(&buffer, 1));
        set("enable", 0);
        assert!(buffer.read(&mut bytes).unwrap() > 0);
    }
    set("enable", 1);
    drop(buffer);
    assert_eq!(get("enable"), 0);
}

#[test]
fn the_watershed_wakes_the_reader() {
    fresh(&[("buffer_watershed", 131_072 - 200)]);
    let buffer = File::open(path("buffer")).unwrap();
    set("enable", 1);
    assert!(is_readable(&buffer, 200));
}

#[test]
fn a_shell_captures_a_classic_stream_whose_offsets_name_the_code() {
    fresh(&[("backtrace_depth", 8), ("timer_period", 1_000_000)]);
    let scratch = Scratch::new();
    let pid = scratch.sh(
        r#"cp "$W/split" 'a split'; exec 3</dev/oprofile/buffer; echo 1 >/dev/oprofile/enable
        taskset 2 './a split' 600 & echo $!; until grep -q split /proc/$!/comm; do :; done
        $W/run-until cpu1/sample_received 1000; kill $!; wait; echo 0 >/dev/oprofile/enable
        dd bs=1048576 count=1 of=raw <&3; cat /dev/oprofile/cookies >cookies"#,
    );
    let traces = traces(&stream::words(
        &fs::read(scratch.path().join("raw")).unwrap(),
    ));
    assert_eq!(
        traces.len() as u64 + get("stats/sample_lost_no_mapping"),
        over_cpus("sample_received")
    );

    let cookies = scratch.sh("cat cookies");
    let line = cookies
        .lines()
        .find(|line| line.ends_with("/a\\040split"))
        .expect(&cookies);
    let cookie: u64 = line.split(' ').next().unwrap().parse().unwrap();
    let ours = traces
        .iter()
        .filter(|trace| trace.pid.to_string() == pid.trim() && !trace.kernel);
    let ours: Vec<_> = ours
        .filter(|trace| trace.frames[0].0 == cookie && trace.frames.len() > 1)
        .collect();
    assert!(ours.len() > 300 && ours.iter().all(|trace| trace.executable == cookie));

    let offsets = ours
        .iter()
        .map(|trace| format!("{:x} {:x} ", trace.frames[0].1, trace.frames[1].1));
    let names = scratch.sh(&format!(
        "addr2line -fe 'a split' {} | sed -n 1~2p",
        offsets.collect::<String>()
    ));
    let heavy = names.matches("heavy\nheavy_caller\n").count();
    assert!(
        (60.0..80.0).contains(&percent(heavy as u64, ours.len() as u64)),
        "{heavy} of {}",
        ours.len()
    );
}

#[test]
fn an_old_daemon_gets_its_paths_from_lookup_dcookie() {
    fresh(&[("timer_period", 1_000_000)]);
    let scratch = Scratch::new();
    let ask = |arguments: &str| scratch.sh(&format!("oxprof classic -- {arguments}"));
    assert_eq!(ask("$W/dcookie 16 4096"), "Invalid argument\n");

    let _buffer = File::open(path("buffer")).unwrap();
    set("enable", 1);
    scratch.sh(r"cp $W/split 'a b\c'; $W/run-until sample_received 100 './a b\c' 600");
    set("enable", 0);
    let cookie = scratch.sh(r"grep -F 'a\040b' /dev/oprofile/cookies | cut -d' ' -f1");
    let (cookie, file) = (
        cookie.trim(),
        format!(r"{}/a b\c", scratch.path().display()),
    );
    let len = file.len() + 1;
    assert_eq!(
        scratch.sh(&format!("$W/dcookie {cookie} 4096")),
        "Function not implemented\n"
    );
    assert_eq!(
        ask(&format!("$W/dcookie {cookie} {len}")),
        format!("{len} {file}\n")
    );
    assert_eq!(
        ask(&format!("$W/dcookie {cookie} {}", len - 1)),
        "Numerical result out of range\n"
    );
    let as_nobody = format!("setpriv --reuid 65534 ./dcookie {cookie} 4096");
    scratch.sh("cp $W/dcookie .; chmod 755 .");
    assert_eq!(ask(&as_nobody), "Operation not permitted\n");

    // A daemon is served after the command has returned, and the server ends with the daemon.
    let answer = scratch.sh(&format!(
        "mkfifo go; oxprof classic -- sh -c '(cat go; ./dcookie {cookie} 4096) & exit 7' || echo $?
        : >go; while pgrep -f '^oxprof classic' >/dev/null; do sleep 0.1; done"
    ));
    assert_eq!(answer, format!("7\n{len} {file}\n"));
}
