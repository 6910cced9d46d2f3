// SPDX-License-Identifier: MIT OR Apache-2.0

//! Starts JVMs.

use oxprof_abi::Task;
use oxprof_host::clock;
use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use tempfile::TempDir;

pub fn agent() -> PathBuf {
    let test = std::env::current_exe().unwrap();
    test.with_file_name(oxprof_live::AGENT)
}

pub fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

#[track_caller]
pub fn output(command: &mut Command) -> String {
    let result = command.output().unwrap();
    let errors = String::from_utf8_lossy(&result.stderr);
    assert!(result.status.success(), "{command:?}: {errors}");
    String::from_utf8(result.stdout).unwrap()
}

pub fn classes() -> &'static Path {
    static CLASSES: LazyLock<PathBuf> = LazyLock::new(|| {
        let classes = Path::new(env!("CARGO_TARGET_TMPDIR")).join("classes");
        let mut javac = Command::new("javac");
        javac.current_dir(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../testing/workloads/java"
        ));
        javac.args([
            "-J-XX:TieredStopAtLevel=1",
            "work/Hot.java",
            "work/Reuse.java",
            "-d",
        ]);
        output(javac.arg(&classes));
        classes
    });
    &CLASSES
}

pub fn task(pid: u32, start_time: u64) -> Task {
    Task {
        pid,
        inner_pid: pid,
        start_time,
        user: oxprof_helper::own_user(),
        ..Task::default()
    }
}

/// A JVM that has compiled the methods of `Hot`, and now waits.
pub struct Jvm(Child);

impl Jvm {
    /// One that has only just been started.
    pub fn cold(options: &[impl AsRef<OsStr>]) -> Self {
        let mut java = Command::new("java");
        java.args(options).args(["-Xbatch", "-cp"]).arg(classes());
        java.args(["work.Hot", "0"]).stdin(Stdio::piped());
        Self(java.stdout(Stdio::piped()).spawn().unwrap())
    }

    pub fn warm(options: &[impl AsRef<OsStr>]) -> Self {
        let mut jvm = Self::cold(options);
        let mut line = String::new();
        let mut lines = BufReader::new(jvm.0.stdout.as_mut().unwrap());
        lines.read_line(&mut line).unwrap();
        assert_eq!(line, "warm\n");
        jvm
    }

    pub fn task(&self) -> Task {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
        let ticks: u64 = stat.split(' ').nth(21).unwrap().parse().unwrap();
        task(self.0.id(), ticks * 10_000_000 - clock::suspended())
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    /// The jitdump file that it has mapped, unless that was deleted.
    pub fn dump(&self) -> Option<PathBuf> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.0.id())).unwrap();
        let line = maps.lines().find(|line| line.ends_with(".dump"))?;
        Some(line[line.find('/')?..].into())
    }
}

impl Drop for Jvm {
    fn drop(&mut self) {
        // Its input ends, and it exits in good order.
        let status = self.0.wait().unwrap();
        assert!(status.success() || std::thread::panicking(), "{status}");
    }
}
