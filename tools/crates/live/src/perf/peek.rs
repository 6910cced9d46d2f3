// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the stack of a waiting thread without waking it.
//!
//! An ordinary user gets no sample from perf events when a thread leaves its CPU. But `/proc` gives a
//! blocked thread's stack pointer and program counter to whoever may trace it, and the stack can then be
//! copied. Those reads can wait for the process's locks, so a thread of their own makes them.

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use oxprof_abi::ThreadState;
use oxprof_host::clock;
use oxprof_perfdata::{Task, UserStack};
use oxprof_profile::ByteSlice;
use std::fs;
use std::io::{self, IoSliceMut};
use std::sync::mpsc::{self, Receiver, SyncSender};

/// The most requests that wait. A thread whose request finds no room gets no stack.
const MAX_REQUESTS: usize = 1 << 16;

/// The bits of the stack pointer and the program counter in a mask of perf's registers.
const REGISTERS: u64 = if cfg!(target_arch = "aarch64") {
    3 << 31
} else {
    3 << 7
};

/// A wait that is to be looked at.
#[derive(Clone, Copy)]
pub struct Request {
    pub task: Task,
    /// When the wait began.
    pub since: u64,
    /// The most bytes of the stack to copy.
    pub bytes: usize,
}

/// What a thread was found doing.
pub enum Found {
    /// It has exited.
    Gone,
    /// It is on a CPU, or waits for one.
    Running,
    Blocked(Peek),
}

/// A blocked thread. All this is true only if the thread has not run until `time`.
pub struct Peek {
    pub time: u64,
    pub state: ThreadState,
    /// The stack pointer and the program counter, if they are known.
    registers: Option<[u64; 2]>,
    bytes: Vec<u8>,
    is_short: bool,
}

impl Peek {
    pub fn stack(&self) -> Option<UserStack<'_>> {
        let registers = self.registers.as_ref()?;
        let is_32_bit = registers.iter().all(|&it| it <= u32::MAX.into());
        Some(UserStack {
            abi: if is_32_bit { 1 } else { 2 },
            mask: REGISTERS,
            registers: bytemuck::cast_slice(registers),
            bytes: &self.bytes,
            is_short: self.is_short,
        })
    }
}

pub type Replies = Receiver<(Request, Found)>;

/// Starts the thread that serves requests. It ends when either channel is dropped.
pub fn start() -> io::Result<(SyncSender<Request>, Replies)> {
    let (requests, queue) = mpsc::sync_channel(MAX_REQUESTS);
    let (sender, replies) = mpsc::channel();
    let thread = std::thread::Builder::new().name("oxprof-peek".into());
    thread.spawn(move || queue.iter().try_for_each(|it| sender.send((it, peek(it)))))?;
    Ok((requests, replies))
}

fn peek(Request { task, bytes, .. }: Request) -> Found {
    let read = |name| fs::read(format!("/proc/{}/task/{}/{name}", task.pid, task.tid));
    let stat = read("stat").unwrap_or_default();
    // The state follows the thread's name, which may itself hold parentheses.
    let state = match stat.rsplit_once_str(") ").and_then(|it| it.1.first()) {
        None | Some(b'Z' | b'X') => return Found::Gone,
        Some(b'R') => return Found::Running,
        Some(b'D') => ThreadState::Uninterruptible,
        Some(_) => ThreadState::Sleeping,
    };
    let registers = registers(&read("syscall").unwrap_or_default());
    let mut copy = vec![0; registers.map_or(0, |_| bytes)];
    let from = RemoteIoVec {
        base: registers.map_or(0, |[sp, _]| sp as usize),
        len: copy.len(),
    };
    let pid = Pid::from_raw(task.tid as i32);
    let len = process_vm_readv(pid, &mut [IoSliceMut::new(&mut copy)], &[from]).unwrap_or(0);
    Found::Blocked(Peek {
        time: clock::now(),
        state,
        registers,
        bytes: copy[..len].to_vec(),
        is_short: len < bytes,
    })
}

/// Finds the stack pointer and the program counter in the text of `/proc/PID/syscall`, which ends with
/// them. They do not count during an exec, where they may be those of the old program.
fn registers(text: &[u8]) -> Option<[u64; 2]> {
    /// The numbers of `execve` and `execveat` on 32-bit x86.
    const EXECS_32: [i64; 2] = [11, 358];
    let mut words = text.to_str().ok()?.split_ascii_whitespace();
    let call: i64 = words.next()?.parse().ok()?;
    let mut last = || u64::from_str_radix(words.next_back()?.strip_prefix("0x")?, 16).ok();
    let (pc, sp) = (last()?, last()?);
    let execs = match u32::try_from(sp) {
        Ok(_) => EXECS_32,
        Err(_) => [libc::SYS_execve, libc::SYS_execveat],
    };
    (sp != 0 && !execs.contains(&call)).then_some([sp, pc])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_blocked_user_thread_outside_an_exec_has_registers() {
        let tail = "0x1 0x2 0x3 0x4 0x5 0x6 0x7ffd00001000 0x401000\n";
        let of_call = |call: i64| registers(format!("{call} {tail}").as_bytes());
        assert_eq!(of_call(libc::SYS_read), Some([0x7ffd_0000_1000, 0x40_1000]));
        assert_eq!(of_call(libc::SYS_execve), None);
        assert_eq!(
            registers(b"-1 0x7ffd00001000 0x10\n"),
            Some([0x7ffd_0000_1000, 0x10])
        );
        for text in ["running\n", "", "0 0x0 0x0 0x0 0x0 0x0 0x0 0x0 0x0\n"] {
            assert_eq!(registers(text.as_bytes()), None);
        }
    }
}
