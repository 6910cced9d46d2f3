// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keys that tell processes apart while they are being recorded.
//!
//! A process ID alone is not enough: the kernel reuses IDs, and an exec replaces all of a process's
//! code without changing its ID.

use oxprof_abi::Task;
use serde::{Deserialize, Serialize};

/// Identifies a process from its fork to its exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessKey {
    /// The process's ID in the initial PID namespace. Other processes may have had the same ID.
    pub pid: u32,
    /// When the process was created, on the clock of the samples.
    pub start_time: u64,
}

impl ProcessKey {
    /// The process with this ID that was created at this time.
    pub fn new(pid: u32, start_time: u64) -> Self {
        Self { pid, start_time }
    }

    /// The program that this process ran while it had `exec_count`.
    pub fn program(self, exec_count: u64) -> ProgramKey {
        ProgramKey {
            process: self,
            exec_count,
        }
    }
}

/// Identifies a process while it runs one program: from a fork or exec to the next exec.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProgramKey {
    /// The process that runs the program.
    pub process: ProcessKey,
    /// The kernel's counter that rises at each exec. A fork copies it to the child.
    pub exec_count: u64,
}

impl ProgramKey {
    /// The program that `task` was running.
    pub fn of(task: &Task) -> Self {
        ProcessKey::new(task.pid, task.start_time).program(task.exec_count)
    }
}
