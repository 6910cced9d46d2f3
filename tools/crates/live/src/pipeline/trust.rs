// SPDX-License-Identifier: MIT OR Apache-2.0

//! Knows which programs' JITs keep frame pointers.
//!
//! Following the frame pointer through code that keeps none can skip callers without any sign. So it
//! counts as certain only in the runtimes that promise to keep them.

use oxprof_abi::Task;
use oxprof_helper::{Strand, Strands};
use oxprof_host::process::ProcDir;
use oxprof_profile::{ByteSlice, Cookie, ProgramKey, Runtime, ThreadId};
use oxprof_stream::Decoder;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// How many programs are remembered before all are forgotten.
const MAX_PROGRAMS: usize = 1 << 14;
/// How much of a JVM's command line and of its environment is searched.
const MAX_BYTES: u64 = 1 << 20;

/// How a program's generated code treats the frame pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    Unknown,
    /// Each function sets it up in its first few instructions.
    Prompt,
    /// Each function sets it up, but may do much else first, or call a helper for it. V8 does both.
    Late,
}

impl Framing {
    fn of(runtime: Runtime, keeps_frames: bool) -> Self {
        match runtime {
            _ if !keeps_frames => Self::Unknown,
            Runtime::Node => Self::Late,
            _ => Self::Prompt,
        }
    }
}

/// For each program whose runtime has been recognised, whether its JIT keeps frame pointers.
#[derive(Default)]
pub struct Trust {
    programs: FxHashMap<ProgramKey, (Runtime, Arc<AtomicBool>)>,
    /// Reading a process's options from `/proc` can hang, so a background thread does it.
    strands: Strands,
}

impl Trust {
    /// How the generated code of `task`, whose row is `thread`, treats frame pointers. The
    /// runtime is recognised by the name of the process, or else by the files of `cookies`, which
    /// its stack points into.
    pub fn framing(
        &mut self,
        task: &Task,
        thread: ThreadId,
        decoder: &Decoder,
        cookies: &[Cookie],
    ) -> Framing {
        let (key, profile) = (ProgramKey::of(task), &decoder.profile);
        if let Some((runtime, keeps)) = self.programs.get(&key) {
            return Framing::of(*runtime, keeps.load(Relaxed));
        }
        let process = &profile.processes[profile.threads[thread].process];
        let files = cookies.iter().filter_map(|&it| decoder.file(it));
        let runtime = match Runtime::of_process(process) {
            Runtime::Other => Runtime::of_paths(files.map(|it| &profile.files[it].path[..])),
            runtime => Some(runtime),
        };
        let Some(runtime) = runtime else {
            return Framing::Unknown;
        };
        let keeps = match runtime {
            Runtime::Node | Runtime::Dotnet => true,
            Runtime::Java => preserves_frame_pointer(&process.arguments),
            _ => false,
        };
        let answer = Arc::new(AtomicBool::new(keeps));
        if runtime == Runtime::Java && !keeps {
            // The option may be in the environment, or in arguments that were not recorded.
            let (answer, task, (account, resource)) = (answer.clone(), *task, (0, 0));
            self.strands.run(Strand { account, resource }, move || {
                if let Some(process) = ProcDir::open_exactly(task.pid, task.start_time) {
                    let texts =
                        ["environ", "cmdline"].map(|it| process.read_at_most(it, MAX_BYTES));
                    answer.store(preserves_frame_pointer(&texts), Relaxed);
                }
            });
        }
        if self.programs.len() == MAX_PROGRAMS {
            self.programs.clear();
        }
        self.programs.insert(key, (runtime, answer));
        Framing::of(runtime, keeps)
    }
}

/// Whether the last mention of HotSpot's option in `texts` turns it on.
fn preserves_frame_pointer(texts: &[impl AsRef<[u8]>]) -> bool {
    let last = texts.iter().rev().map(AsRef::as_ref).find_map(|text| {
        let at = text.rfind("PreserveFramePointer")?;
        Some(text[..at].ends_with(b"-XX:+"))
    });
    last == Some(true)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_option_counts() {
        let is_on = |texts: &[&str]| super::preserves_frame_pointer(texts);
        let (on, off) = ("-XX:+PreserveFramePointer", "-XX:-PreserveFramePointer");
        assert!(is_on(&[
            &format!("JAVA_TOOL_OPTIONS=-Xmx1g {on}\0"),
            "java\0Main\0"
        ]));
        assert!(is_on(&[off, on]) && !is_on(&[&format!("java\0{on}\0{off}\0")]));
        assert!(!is_on(&["java\0Main\0"]));
    }
}
