// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs the toy JIT, and feeds a [`Jit`] what the driver would say about it.

use oxprof_abi::Task;
use oxprof_jit::{Image, Jit, now};
use oxprof_profile::{ByteSlice, LocationId, Profile};
use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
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
    /// Its samples are taken back at once.
    pub is_hurried: bool,
}

impl Toy {
    pub fn start(mode: &str, steps: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self::spawn(Command::new(&*PROGRAM), directory, mode, steps)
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
            is_hurried: false,
        }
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
    fn advance(&mut self, jit: &mut Jit<String>) -> bool {
        if self.child.try_wait().unwrap().is_some() {
            while let Ok(line) = self.lines.recv() {
                self.act(&line, jit);
            }
        }
        match self.lines.try_recv() {
            Ok(line) => self.act(&line, jit),
            Err(TryRecvError::Empty) => return self.began > 0 || self.steps != ["wait"],
            Err(TryRecvError::Disconnected) => {
                jit.resolver.exit(now(), Image::of(&self.task).process);
                return false;
            }
        }
        true
    }

    fn act(&mut self, line: &str, jit: &mut Jit<String>) {
        let words: Vec<_> = line.split(' ').collect();
        let (pid, time): (u32, u64) = (words[1].parse().unwrap(), words[2].parse().unwrap());
        if words[0] == "end" {
            for time in (self.began..time).step_by(1_000_000) {
                jit.hold(&self.task, time, 0, words[3].into());
            }
            (self.began, self.ended) = (0, time);
            if self.is_hurried {
                jit.hurry();
            }
            return;
        }
        self.began = time;
        // The driver would give the times of these; just after the last run is near enough.
        while let Some(step) = self.steps.pop() {
            if step == "fork" {
                let parent = Image::of(&self.task);
                (self.task.pid, self.task.inner_pid) = (pid, pid);
                self.task.start_time = start_time(pid).unwrap_or(self.ended);
                (jit.resolver).fork(self.ended, Image::of(&self.task).process, parent);
                self.pids.push(pid);
            } else if step == "exec" {
                self.task.exec_count += 1;
                jit.resolver.exec(self.ended, Image::of(&self.task));
            } else if step.contains(':') && !step.starts_with("many:") {
                break;
            }
        }
        jit.resolver.want(&self.task, time);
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

/// Samples the toys once a millisecond, until each has exited or waits for good.
pub fn record(toys: &mut [Toy]) -> Run {
    let (mut jit, mut profile, mut samples) = (Jit::default(), Profile::default(), Vec::new());
    loop {
        let busy = toys
            .iter_mut()
            .map(|toy| toy.advance(&mut jit))
            .filter(|&it| it)
            .count();
        match busy {
            0 => jit.hurry(),
            _ => jit.poll(&mut profile),
        }
        while let Some((truth, mut namer)) = jit.take() {
            samples.push((truth, namer.locate(&mut profile, CODE)));
        }
        if busy == 0 {
            jit.finish(&mut profile);
            return Run { profile, samples };
        }
        thread::sleep(Duration::from_millis(4));
    }
}
