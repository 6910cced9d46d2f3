// SPDX-License-Identifier: MIT OR Apache-2.0

//! Makes up recordings with known contents, and runs commands on them.

use oxprof_profile::*;
use oxprof_recording::Writer;
use serde_json::Value;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

pub const OXPROF: &str = env!("CARGO_BIN_EXE_oxprof");
pub const MILLISECOND: u64 = 1_000_000;
pub const START: u64 = 5_000 * MILLISECOND;

/// Builds a recording. Each sample that is added is a copy of `next`, one millisecond after the one
/// before. Adding an event, a process or a thread makes it the current one in `next`.
pub struct Maker {
    pub profile: Profile,
    pub next: Sample<'static>,
    /// The file that holds new functions, except those whose names end in `@kernel`.
    pub file: FileId,
    kernel: FileId,
    samples: Vec<Sample<'static>>,
    named: HashMap<(FileId, String), LocationId>,
}

impl Maker {
    /// Starts a profile of the process `app`, with PID 100, which runs `/nowhere/app` and is
    /// sampled every millisecond.
    pub fn new() -> Self {
        let mut profile = Profile::default();
        profile.about.start = START;
        profile.about.call_graph = CallGraph::FramePointers;
        profile.about.command = vec!["app".into()];
        let kernel = profile.files.push(File {
            kind: FileKind::Kernel,
            path: "[kernel]".into(),
            ..File::default()
        });
        let next = Sample {
            time: START,
            cpu: Some(0),
            event: EventId(0),
            thread: ThreadId(0),
            stack: StackId(0),
            end: StackEnd::Whole,
            count: 1,
            cost: 0,
            state: ThreadState::Running,
            record: None,
        };
        let (samples, named) = Default::default();
        let mut maker = Self {
            profile,
            next,
            file: kernel,
            kernel,
            samples,
            named,
        };
        maker.event("timer", Unit::Nanoseconds, MILLISECOND);
        maker.process(100, &["app"]);
        maker.file(FileKind::Elf, "/nowhere/app", 1);
        maker
    }

    pub fn event(&mut self, name: &str, unit: Unit, period: u64) {
        let event = Event {
            name: name.into(),
            unit,
            period,
            ..Event::default()
        };
        (self.next.event, self.next.cost) = (self.profile.events.push(event), period);
    }

    pub fn process(&mut self, pid: u32, command: &[&str]) {
        let process = self.profile.processes.push(Process {
            pid,
            name: command[0].into(),
            parent: Some(1),
            arguments: command.iter().map(|&word| word.into()).collect(),
            ..Process::default()
        });
        let name = command[0].into();
        self.next.thread = self.profile.threads.push(Thread {
            process,
            tid: pid,
            name,
        });
    }

    pub fn thread(&mut self, tid: u32, name: &str) {
        let (process, name) = (self.profile.threads[self.next.thread].process, name.into());
        self.next.thread = self.profile.threads.push(Thread { process, tid, name });
    }

    pub fn file(&mut self, kind: FileKind, path: &str, build: u8) {
        let build_id = if kind == FileKind::Elf {
            vec![build; 20]
        } else {
            Vec::new()
        };
        self.file = self.profile.files.push(File {
            kind,
            path: path.into(),
            build_id,
            ..File::default()
        });
    }

    /// Adds a function to the current file, and returns a location in it.
    pub fn function(&mut self, name: &[u8], start: u64) -> LocationId {
        let (file, name) = (self.file, name.into());
        let function = Some(self.profile.functions.push(Function {
            file,
            name,
            start,
            size: 16,
        }));
        self.profile.locations.push(Location {
            function,
            ..Location::new(file, start + 4)
        })
    }

    /// Returns a location in the function `name`, adding the function if it is new.
    pub fn at(&mut self, name: &str) -> LocationId {
        let (file, name) = name
            .strip_suffix("@kernel")
            .map_or((self.file, name), |it| (self.kernel, it));
        if let Some(&location) = self.named.get(&(file, name.to_owned())) {
            return location;
        }
        let current = std::mem::replace(&mut self.file, file);
        let location = self.function(name.as_bytes(), 0x1000 + 16 * self.named.len() as u64);
        self.file = current;
        self.named.insert((file, name.to_owned()), location);
        location
    }

    /// Adds `count` samples of a stack that is written as names with spaces between, outermost
    /// first.
    pub fn add(&mut self, count: u64, stack: &str) {
        let frames: Vec<_> = stack.split(' ').map(|name| self.at(name)).collect();
        self.add_at(count, &frames);
    }

    pub fn add_at(&mut self, count: u64, frames: &[LocationId]) {
        self.next.stack = self
            .profile
            .stacks
            .intern_all(frames.iter().copied())
            .unwrap();
        for _ in 0..count {
            self.samples.push(self.next);
            self.next.time += MILLISECOND;
        }
    }

    /// Adds one sample that stands for `milliseconds` in `state`.
    pub fn wait(&mut self, state: ThreadState, milliseconds: u64, stack: &str) {
        let usual = self.next;
        (self.next.state, self.next.count) = (state, milliseconds);
        self.next.cost *= milliseconds;
        self.add(1, stack);
        let time = usual.time + milliseconds * MILLISECOND;
        self.next = Sample { time, ..usual };
    }

    pub fn save(mut self) -> Recording {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("oxprof.data");
        self.profile.about.end = self.next.time;
        self.profile.counts.recorded = self.samples.iter().map(|it| it.count).sum();
        let mut writer = Writer::create(&path).unwrap();
        for sample in &self.samples {
            writer.sample(&self.profile, sample).unwrap();
        }
        writer.flush(&self.profile).unwrap();
        writer.finish(&self.profile).unwrap();
        Recording { folder, path }
    }
}

/// A file `oxprof.data` in a temporary folder, which is the working directory of the commands.
pub struct Recording {
    pub folder: TempDir,
    pub path: PathBuf,
}

impl Recording {
    pub fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(self.folder.path());
        for variable in ["COLUMNS", "LINES", "NO_COLOR", "DEBUGINFOD_URLS"] {
            command.env_remove(variable);
        }
        command
    }

    pub fn tool(&self, program: &str, arguments: &[&str]) -> String {
        output(&mut self.command(program, arguments))
    }

    pub fn run(&self, arguments: &[&str]) -> String {
        self.tool(OXPROF, arguments)
    }

    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat())).unwrap()
    }

    /// Runs a command with `--json`, and returns the rows of its first event.
    pub fn rows(&self, arguments: &[&str]) -> Vec<Value> {
        self.json(arguments)["events"][0]["rows"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// Runs a flat report, and returns each row's own and total count under the value of its `key`.
    pub fn counts(&self, key: &str, options: &[&str]) -> Counts {
        let rows = self.rows(&[&["report"], options].concat());
        let entry = |row: &Value| (text(&row[key]), [count(row, "self"), count(row, "total")]);
        let counts: Counts = rows.iter().map(entry).collect();
        assert_eq!(counts.len(), rows.len(), "two rows have one {key}");
        counts
    }

    /// Runs a command that must fail without output, and returns the last line of its errors.
    pub fn refusal(&self, arguments: &[&str]) -> String {
        let output = self.command(OXPROF, arguments).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(
            (output.status.code(), &*output.stdout),
            (Some(1), &b""[..]),
            "{said}"
        );
        said.lines().last().unwrap().to_owned()
    }

    /// Returns the path of the file `name` in the recording's folder.
    pub fn beside(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }
}

/// The own and the total number of samples, by name.
pub type Counts = BTreeMap<String, [u64; 2]>;

pub fn counts<const N: usize>(rows: [(&str, u64, u64); N]) -> Counts {
    rows.map(|(name, own, total)| (name.to_owned(), [own, total]))
        .into()
}

pub fn count(row: &Value, key: &str) -> u64 {
    row[key]["count"].as_u64().unwrap()
}

pub fn text(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

pub fn output(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}",
        output.stderr.as_bstr()
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the lines of `text`, with each run of spaces reduced to one.
pub fn squeezed(text: &str) -> Vec<String> {
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    text.lines().map(squeeze).collect()
}

/// Asserts that `text` contains each of `wanted`, however its columns are padded.
#[track_caller]
pub fn assert_has(text: &str, wanted: &[&str]) {
    let all = squeezed(text).join("\n");
    for wanted in wanted {
        assert!(all.contains(wanted), "no `{wanted}` in:\n{text}");
    }
}

/// Makes a profile of 100 samples that has recursion, a function with several callers, kernel code,
/// and a stack that lacks its outermost frame.
pub fn typical() -> Maker {
    let mut maker = Maker::new();
    maker.add(50, "main parse hash");
    maker.add(20, "main walk walk visit walk hash");
    maker.add(15, "main walk");
    maker.add(10, "main write sys_write@kernel");
    maker.add(5, "hash");
    maker
}

pub fn typical_counts() -> Counts {
    counts([
        ("main", 0, 95),
        ("parse", 0, 50),
        ("hash", 75, 75),
        ("walk", 15, 35),
        ("visit", 0, 20),
        ("write", 0, 10),
        ("sys_write", 10, 10),
    ])
}

/// Makes a recording with names that need escaping in one format or another. Also returns the names
/// and the counts that every view must show.
pub fn awkward() -> (Recording, Counts) {
    let huge = format!("huge<{}int>(int)", "pair<a, b>, ".repeat(1700));
    let script = "</script><script>document.documentElement.id='run'</script>]]>&amp;";
    let names: [(&[u8], &str); 16] = [
        (b"f::<[u8; 2]>", "f::<[u8; 2]>"),
        (b"operator\"\"_km", "operator\"\"_km"),
        (b"node", "node"),
        (script.as_bytes(), script),
        (b"trailing\\", "trailing\\"),
        (b"two\nlines", r"two\nlines"),
        (b"\x1b[2Jclear", r"\u{1b}[2Jclear"),
        (b"bad\xff\xfe", r"bad\xff\xfe"),
        (huge.as_bytes(), &huge),
        (b"(1) \\N", "(1) \\N"),
        ("関数".as_bytes(), "関数"),
        (b"_Z4overi", "over(int)"),
        (b"_Z4overd", "over(double)"),
        (b"twin", "twin@0x20d0"),
        (b"twin", "twin@0x20e0"),
        (b"", "app+0x20f0"),
    ];
    let mut maker = Maker::new();
    maker.process(101, &["a;b\n<p>\"\\", "\x1b]0;x\x07"]);
    let main = maker.at("main");
    let mut expected = counts([("main", 0, (10..26).sum())]);
    for ((raw, shown), index) in names.into_iter().zip(0..) {
        let function = maker.function(raw, 0x2000 + 16 * index);
        maker.add_at(10 + index, &[main, function]);
        expected.insert(shown.to_owned(), [10 + index; 2]);
    }
    (maker.save(), expected)
}
