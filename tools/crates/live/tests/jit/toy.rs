// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs the toy JIT, and feeds a [`Pipeline`] the records that a producer would yield about it.

use oxprof_abi::Task;
use oxprof_host::clock::now;
use oxprof_live::{CookieFiles, Pipeline, PipelineOptions, SamplingConfig};
use oxprof_profile::{ByteSlice, Cookie, LocationId, Profile, ProgramKey, Sample, Sink};
use oxprof_stream::{Malformed, RawSample, Record, Records};
use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;
use tempfile::TempDir;

pub const CODE: u64 = 0x1000_0004;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("toy-jit");
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../testing/workloads/toy-jit.c"
    );
    let built = Command::new("cc")
        .args([source, "-o"])
        .arg(&program)
        .status();
    assert!(built.unwrap().success());
    program
});

pub struct Toy {
    child: Child,
    lines: Receiver<String>,
    /// The process that runs now, as the driver would describe it.
    task: Task,
    /// When its present run began, and the steps that are still to come.
    began: u64,
    steps: Vec<String>,
    /// When its last run ended.
    ended: u64,
    pids: Vec<u32>,
    directory: TempDir,
    /// Its samples are released at the end of each run, without waiting for their names.
    pub is_released_early: bool,
    /// It waits after each run until the pipeline has read its files.
    is_in_lockstep: bool,
}

impl Toy {
    pub fn start(mode: &str, steps: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self::spawn(Command::new(&*PROGRAM), directory, mode, steps)
    }

    /// Like [`Self::start`], but the toy goes on after each run only when the pipeline has read its
    /// files. So what the pipeline knows of a perf map's times does not depend on the scheduler.
    pub fn in_lockstep(mode: &str, steps: &[&str]) -> Self {
        let with_wait = |&step| std::iter::once(step).chain(is_run(step).then_some("wait"));
        let mut toy = Self::start(mode, &Vec::from_iter(steps.iter().flat_map(with_wait)));
        toy.go_in_lockstep();
        toy
    }

    /// Has each run followed by a reading of the files. A `wait` step must follow each run.
    pub fn go_in_lockstep(&mut self) {
        self.steps.retain(|step| step != "wait");
        self.is_in_lockstep = true;
    }

    /// As PID 1 of a container whose `/tmp` is `tmp`, or a new directory.
    pub fn contained(tmp: Option<&Path>, mode: &str, steps: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut command = Command::new("unshare");
        // The program is opened first, in case it lies under /tmp.
        let script = r#"exec 9<"$1" && mount --bind "$0" /tmp && cd /tmp && shift &&
            echo && exec /proc/self/fd/9 "$@""#;
        command.args(["-rmp", "--kill-child", "sh", "-c", script]);
        command.arg(tmp.unwrap_or(directory.path())).arg(&*PROGRAM);
        let mut toy = Self::spawn(command, directory, mode, steps);
        toy.lines.recv().expect("unshare failed");
        let children = format!("/proc/{0}/task/{0}/children", toy.task.pid);
        toy.task.pid = fs::read_to_string(children)
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        toy.task.inner_pid = 1;
        toy.task.start_time = start_time(toy.task.pid).unwrap();
        toy
    }

    fn spawn(mut command: Command, directory: TempDir, mode: &str, steps: &[&str]) -> Self {
        command.arg(mode).args(steps).current_dir(directory.path());
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (sender, lines) = channel();
        let output = BufReader::new(child.stdout.take().unwrap());
        thread::spawn(move || {
            output
                .lines()
                .try_for_each(|line| sender.send(line.unwrap()))
        });
        let pid = child.id();
        let task = Task {
            pid,
            inner_pid: pid,
            start_time: start_time(pid).unwrap(),
            process_name: *b"toy-jit\0\0\0\0\0\0\0\0\0",
            user: oxprof_helper::own_user(),
            ..Task::default()
        };
        Self {
            child,
            lines,
            task,
            began: 0,
            steps: steps.iter().rev().map(|&step| step.into()).collect(),
            ended: 0,
            pids: vec![pid],
            directory,
            is_released_early: false,
            is_in_lockstep: false,
        }
    }

    /// Has the toy's samples carry the name of Node's process.
    pub fn pose_as_node(&mut self) {
        self.task.process_name = *b"node\0\0\0\0\0\0\0\0\0\0\0\0";
    }

    pub fn task(&self) -> Task {
        self.task
    }

    /// Lets it run to its end unwatched, and puts its files where they are looked for then.
    pub fn wait(&mut self) {
        assert!(self.child.wait().unwrap().success());
        for file in fs::read_dir(&self.directory).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), Path::new("/tmp").join(file.file_name())).unwrap();
        }
    }

    /// Ends a `wait` step.
    pub fn resume(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
    }

    /// Acts on what it has printed. Returns whether it has more runs to come, or has yet to exit.
    fn advance(&mut self, recorder: &mut Recorder) -> bool {
        if self.child.try_wait().unwrap().is_some() {
            while let Ok(line) = self.lines.recv() {
                self.act(&line, recorder);
            }
        }
        match self.lines.try_recv() {
            Ok(line) => self.act(&line, recorder),
            Err(TryRecvError::Empty) => return self.began > 0 || self.steps != ["wait"],
            Err(TryRecvError::Disconnected) => {
                let (time, process) = (now(), ProgramKey::of(&self.task).process);
                recorder.feed(Record::Exit { time, process });
                return false;
            }
        }
        true
    }

    fn act(&mut self, line: &str, recorder: &mut Recorder) {
        let words: Vec<_> = line.split(' ').collect();
        let (pid, time): (u32, u64) = (words[1].parse().unwrap(), words[2].parse().unwrap());
        if words[0] == "end" {
            for time in (self.began..time).step_by(1_000_000).skip(1) {
                recorder.sample(self.task, time, words[3]);
            }
            (self.began, self.ended) = (0, time);
            if self.is_released_early {
                recorder
                    .pipeline
                    .release_all(false, &mut recorder.samples)
                    .unwrap();
            }
            if self.is_in_lockstep {
                // After this long the poll is due, and so it really reads the files.
                thread::sleep(recorder.pipeline.poll_interval().unwrap());
                recorder.pipeline.poll(&mut recorder.samples).unwrap();
                self.resume();
            }
            return;
        }
        self.began = time;
        // The driver would give the times of these; just after the last run is near enough.
        while let Some(step) = self.steps.pop() {
            if step == "fork" {
                let parent = ProgramKey::of(&self.task);
                (self.task.pid, self.task.inner_pid) = (pid, pid);
                self.task.start_time = start_time(pid).unwrap_or(self.ended);
                let (time, child) = (self.ended, ProgramKey::of(&self.task).process);
                recorder.feed(Record::Fork {
                    time,
                    child,
                    parent,
                });
                self.pids.push(pid);
            } else if step == "exec" {
                self.task.exec_count += 1;
                recorder.feed(Record::Exec {
                    time: self.ended,
                    program: ProgramKey::of(&self.task),
                    parent: 1,
                    arguments: "".into(),
                });
            } else if is_run(&step) {
                return recorder.sample(self.task, time, step.split(':').next().unwrap());
            }
        }
    }
}

impl Drop for Toy {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        for pid in &self.pids {
            let _ = fs::remove_file(format!("/tmp/perf-{pid}.map"));
            let _ = fs::remove_file(format!("/tmp/jit-{pid}.dump"));
        }
    }
}

/// Whether the step runs a function.
fn is_run(step: &str) -> bool {
    step.contains(':') && !step.starts_with("many:")
}

/// When a process began, to within a clock tick.
fn start_time(pid: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let ticks: u64 = stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    let boot = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    let suspended =
        (boot.tv_sec as u64 * 1_000_000_000 + boot.tv_nsec as u64).saturating_sub(now());
    Some(ticks * 10_000_000 - suspended)
}

pub struct Run {
    pub profile: Profile,
    /// What each sample was really in, and where it was put.
    samples: Vec<(String, LocationId)>,
}

impl Run {
    fn name(&self, location: LocationId) -> &str {
        let function = self.profile.locations[location].function;
        function.map_or("", |id| self.profile.functions[id].name.to_str().unwrap())
    }

    /// Each truth with each name that it was given.
    pub fn pairs(&self) -> Vec<(&str, &str)> {
        let pairs = self
            .samples
            .iter()
            .map(|(truth, id)| (&truth[..], self.name(*id)));
        BTreeSet::from_iter(pairs).into_iter().collect()
    }

    pub fn count(&self, name: &str) -> usize {
        self.samples
            .iter()
            .filter(|it| self.name(it.1) == name)
            .count()
    }

    #[track_caller]
    pub fn assert_warns(&self, text: &str) {
        let warnings = &self.profile.warnings;
        assert!(warnings.iter().any(|it| it.contains(text)), "{warnings:?}");
    }
}

/// A source of at most one record.
struct One<'a>(Option<Record<'a>>);

impl Records for One<'_> {
    fn next_record(&mut self) -> Result<Option<Record<'_>>, Malformed> {
        Ok(self.0.take())
    }
}

struct NoFiles;

impl CookieFiles for NoFiles {
    fn locate(&self, _: Cookie) -> std::io::Result<fs::File> {
        unreachable!("no record defines a cookie")
    }
}

/// Each sample's thread name, which holds the truth, and its location.
struct Samples(Vec<(String, LocationId)>);

impl Sink for Samples {
    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> anyhow::Result<()> {
        let truth = profile.threads[sample.thread].name.to_string();
        self.0.push((truth, profile.stacks.location(sample.stack)));
        Ok(())
    }
}

struct Recorder {
    pipeline: Pipeline,
    samples: Samples,
}

impl Recorder {
    fn feed(&mut self, record: Record<'_>) {
        (self
            .pipeline
            .feed(&mut One(Some(record)), &mut self.samples))
        .unwrap();
    }

    /// Takes a sample at [`CODE`], which is really in the function `truth`.
    fn sample(&mut self, mut task: Task, time: u64, truth: &str) {
        task.thread_name[..truth.len()].copy_from_slice(truth.as_bytes());
        self.feed(Record::Task(task));
        self.feed(Record::Sample(RawSample {
            event: 0,
            end: 0,
            time,
            kernel: &[],
            user: &[CODE],
            attachments: &[],
        }));
    }
}

/// Samples the toys once a millisecond, until each has exited or waits for good.
pub fn record(toys: &mut [Toy]) -> Run {
    let (config, options) = (SamplingConfig::default(), PipelineOptions::default());
    let mut recorder = Recorder {
        pipeline: Pipeline::new(Arc::new(NoFiles), &config, options),
        samples: Samples(Vec::new()),
    };
    recorder.feed(Record::Event {
        number: 0,
        period: 1,
        name: "".into(),
    });
    while toys
        .iter_mut()
        .map(|toy| toy.advance(&mut recorder))
        .filter(|&busy| busy)
        .count()
        > 0
    {
        recorder.pipeline.poll(&mut recorder.samples).unwrap();
        thread::sleep(Duration::from_millis(4));
    }
    Run {
        profile: recorder.pipeline.finish(&mut recorder.samples).unwrap(),
        samples: recorder.samples.0,
    }
}
