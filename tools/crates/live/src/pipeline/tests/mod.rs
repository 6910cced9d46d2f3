// SPDX-License-Identifier: MIT OR Apache-2.0

//! The recorder from a stream's bytes to a recording, with a stand-in for the driver's cookies.

mod counts;
mod sweeping;
#[path = "../../../../stream/tests/stream/words.rs"]
mod words;

use crate::{CookieFiles, Pipeline, PipelineOptions, SamplingConfig, Store};
use oxprof_profile::{Cookie, Loss, Profile, Sample};
use oxprof_stream::Buffer;
use std::fs::File;
use std::io::{self};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use words::{Stream, UNKNOWN, at, folded, landmark};

const STALE_BEFORE_READ: u64 = 20;
const STALE_AFTER_READ: u64 = 21;
const NOT_ELF: u64 = 22;

/// Gives the test program as the file of most cookies.
#[derive(Default)]
struct FakeFiles {
    located: Mutex<Vec<u64>>,
    released: Mutex<Vec<u32>>,
    forgotten: Mutex<Vec<Cookie>>,
    /// While it is locked, no file opens.
    gate: Mutex<()>,
    /// The cookies that stand for other files.
    others: Vec<(u32, PathBuf)>,
}

impl CookieFiles for FakeFiles {
    fn locate(&self, cookie: Cookie) -> io::Result<File> {
        drop(self.gate.lock());
        self.located.lock().unwrap().push(cookie.0.into());
        if let Some((_, path)) = self.others.iter().find(|other| other.0 == cookie.0) {
            return File::open(path);
        }
        match u64::from(cookie.0) {
            NOT_ELF => File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")),
            _ => File::open("/proc/self/exe"),
        }
    }

    fn check(&self, cookie: Cookie) -> io::Result<()> {
        let is_stale = match u64::from(cookie.0) {
            STALE_AFTER_READ => self.located.lock().unwrap().contains(&STALE_AFTER_READ),
            other => other == STALE_BEFORE_READ,
        };
        if is_stale {
            return Err(io::Error::from_raw_os_error(libc::ESTALE));
        }
        Ok(())
    }

    fn forget(&self, cookies: &[Cookie]) -> io::Result<()> {
        self.forgotten.lock().unwrap().extend(cookies);
        Ok(())
    }

    fn release(&self, cookie: Cookie) {
        self.released.lock().unwrap().push(cookie.0);
    }
}

/// The records of a short stream.
fn records(stream: &Stream) -> Buffer {
    let mut buffer = Buffer::default();
    buffer.fill(&stream.bytes()[..]).unwrap();
    buffer
}

struct Recorder {
    buffer: Buffer,
    pipeline: Pipeline,
    store: Store,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Recorder {
    fn new(files: Arc<FakeFiles>, last: Option<Duration>, arguments: bool) -> Self {
        let config = SamplingConfig {
            arguments,
            ..SamplingConfig::default()
        };
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("data");
        Self {
            buffer: Buffer::default(),
            pipeline: Pipeline::new(files, &config, PipelineOptions::default()),
            store: Store::create(
                &path,
                last.map_or(crate::Keeping::All, crate::Keeping::Last),
            )
            .unwrap(),
            path,
            _folder: folder,
        }
    }

    /// Takes the records out of `stream`, as one turn of the recorder's loop does.
    fn pump(&mut self, stream: &mut Stream) {
        let mut bytes: &[u8] = bytemuck::cast_slice(&stream.0);
        while self.buffer.fill(&mut bytes).unwrap() > 0 {
            (self.pipeline.feed(&mut self.buffer, &mut self.store)).unwrap();
        }
        self.pipeline.poll(&mut self.store).unwrap();
        self.store.tidy(&mut self.pipeline).unwrap();
        stream.0.clear();
    }

    fn finish(mut self) -> (Profile, Vec<String>) {
        let profile = self.pipeline.finish(&mut self.store).unwrap();
        self.store.finish(profile).unwrap();
        read(&self.path)
    }
}

fn read(path: &Path) -> (Profile, Vec<String>) {
    let mut stacks = Vec::new();
    let mut sink = |_: &Profile, sample: &Sample<'_>| {
        stacks.push(sample.stack);
        Ok(())
    };
    let profile = oxprof_recording::read_from(File::open(path).unwrap(), &mut sink).unwrap();
    let stacks = stacks
        .iter()
        .map(|&stack| folded(&profile, stack))
        .collect();
    (profile, stacks)
}

#[test]
fn only_unchanged_files_are_named_and_every_cookie_is_released() {
    let files = Arc::new(FakeFiles::default());
    let mut recorder = Recorder::new(files.clone(), None, true);
    let mut stream = Stream::new();
    stream.task(1, 2000, 0, "a");
    let cookies = [16, 17, STALE_BEFORE_READ, STALE_AFTER_READ, NOT_ELF];
    for cookie in cookies {
        stream
            .cookie(cookie, 0, [1, 2, 3], "/gone/app")
            .sample(0, &[], &[at(cookie, landmark())]);
    }
    // The samples are read and written while their files cannot be opened.
    let closed = files.gate.lock();
    recorder.pump(&mut stream);
    recorder.store.flush(&mut recorder.pipeline).unwrap();
    drop(closed);
    recorder.pump(stream.end(0, 5));

    let (profile, stacks) = recorder.finish();
    let (named, unnamed) = ("oxprof_landmark@app", &format!("app+{:x}", landmark())[..]);
    assert_eq!(stacks, [named, named, unnamed, unnamed, unnamed]);
    assert_eq!(
        profile.functions.len(),
        1,
        "two cookies of one file share their functions"
    );
    assert!(matches!(&profile.warnings[..], [only] if only.contains("/gone/app stays unnamed")));
    assert!(!files.located.lock().unwrap().contains(&STALE_BEFORE_READ));
    let mut released = files.released.lock().unwrap().clone();
    released.sort_unstable();
    assert_eq!(released, cookies.map(|cookie| cookie as u32));
}

#[test]
fn builds_with_one_path_stamp_and_build_id_keep_their_own_names() {
    let folder = tempfile::tempdir().unwrap();
    // The padding decides whether the file is small enough to be read whole.
    for padding in [1, 2 << 20] {
        let script = format!(
            "for name in old new; do
                 echo \"char pad[{padding}] = {{1}}; static void $name() {{}} int main() {{}}\" >a.c
                 gcc -Wl,--build-id=0x1234 a.c -o $name; touch -d @1 $name
             done
             cp -p old again; objdump -dF old | sed -n 's/^0.*<old> (File Offset: 0x//p'"
        );
        let mut shell = std::process::Command::new("sh");
        let output = shell.args(["-ec", &script]).current_dir(&folder).output();
        let offset = String::from_utf8(output.unwrap().stdout).unwrap();
        let offset = u64::from_str_radix(offset.trim_end_matches("):\n"), 16).unwrap();
        let paths = ["old", "new", "again"].map(|name| folder.path().join(name));
        let files = FakeFiles {
            others: (16..).zip(paths).collect(),
            ..FakeFiles::default()
        };
        let mut recorder = Recorder::new(Arc::new(files), None, true);
        let mut stream = Stream::new();
        stream.task(1, 2000, 0, "a");
        for cookie in 16..19 {
            stream.cookie(cookie, 0, [1, 2, 3], "/gone/app");
            stream.sample(0, &[], &[at(cookie, offset)]);
        }
        recorder.pump(stream.end(0, 3));
        let (profile, stacks) = recorder.finish();
        assert_eq!(stacks, ["old@app", "new@app", "old@app"]);
        assert_eq!(profile.functions.len(), 2);
    }
}

#[test]
fn a_running_process_gets_its_command_line_unless_that_is_withheld() {
    let pid = u64::from(std::process::id());
    let name = std::fs::read_to_string("/proc/self/comm").unwrap();
    let line: Vec<_> = std::env::args().collect();
    for (name, wanted, expected) in [
        (name.trim(), true, &line[..]),
        (name.trim(), false, &[]),
        ("earlier", true, &[]),
    ] {
        let mut recorder = Recorder::new(Arc::default(), None, wanted);
        recorder.pump(
            Stream::new()
                .task(pid, 1, 0, name)
                .sample(0, &[], &[UNKNOWN | 1])
                .end(0, 1),
        );
        assert_eq!(recorder.finish().0.processes.rows()[0].arguments, expected);
    }
}

#[test]
fn the_flight_recorder_keeps_only_its_window() {
    const SECOND: u64 = 1_000_000_000;
    let mut recorder = Recorder::new(Arc::default(), Some(Duration::from_secs(10)), true);
    let mut stream = Stream::new();
    let expected = |seconds: std::ops::Range<u64>| {
        Vec::from_iter(seconds.map(|second| format!("[unknown]+1;f{second}@[kernel]")))
    };
    for second in 1..100 {
        stream
            .task(second, 2000, 0, "a")
            .symbol(second, 1, &format!("f{second}"), "");
        stream
            .sample(second * SECOND, &[second], &[UNKNOWN | 1])
            .record(13, 0, &[second * SECOND, 2]);
        recorder.pump(&mut stream);
        assert!(recorder.pipeline.profile().stacks.len() < 6);
        if second == 50 {
            let path = recorder
                .store
                .snapshot(&mut recorder.pipeline, 50 * SECOND + 1);
            assert_eq!(read(&path.unwrap().unwrap()).1, expected(41..51));
        }
    }
    recorder.pump(stream.end(100 * SECOND, 3 * 99));
    let (profile, stacks) = recorder.finish();
    assert_eq!(stacks, expected(90..100));
    assert_eq!(
        (
            profile.counts.recorded,
            profile.counts.lost[&Loss::RingFull]
        ),
        (10, 20)
    );
    assert_eq!(
        (profile.counts.taken_by_producer, &profile.warnings[..]),
        (Some(30), &[][..])
    );
    assert_eq!((profile.processes.len(), profile.functions.len()), (10, 10));
    assert_eq!(
        (profile.about.start, profile.about.end),
        (90 * SECOND, 100 * SECOND)
    );
}

#[test]
fn a_process_with_millions_of_addresses_loses_only_its_own_frames() {
    let mut recorder = Recorder::new(Arc::default(), None, true);
    let mut stream = Stream::new();
    stream.task(1, 2000, 0, "greedy");
    for sample in 0..3000 {
        let frames = Vec::from_iter((0..1000).map(|it| UNKNOWN | (1000 * sample + it + 9)));
        recorder.pump(stream.sample(sample, &[], &frames));
    }
    stream.task(2, 2000, 0, "modest");
    recorder.pump(stream.sample(3000, &[], &[UNKNOWN | 1]).end(0, 3001));
    let profile = recorder.pipeline.finish(&mut recorder.store).unwrap();
    assert_eq!(profile.counts.recorded, 3001);
    assert!(profile.locations.len() < (2 << 20) + 2000);
    assert_eq!(profile.locations.rows().last().unwrap().offset, 1);
    assert!(matches!(&profile.warnings[..], [only] if only.contains("frames of greedy")));
}
