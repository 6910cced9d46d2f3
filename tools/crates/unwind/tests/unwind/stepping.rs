// SPDX-License-Identifier: MIT OR Apache-2.0

//! Single-steps a program from its very first instruction, and unwinds its stack at every step. The
//! expected stack is the list of calls that the test has seen happen and not yet return.

use oxprof_abi::{
    Cookie, FileOffset, Frame, Head, RuntimeAddress, StackEnd, attachment, registers,
};
use oxprof_symbols::Image;
use oxprof_unwind::rule::{self, Machine, Row, Rule};
use oxprof_unwind::{RuleSource, Rules, StackCopy};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::{fs::FileExt, process::CommandExt};
use std::process::Command;
use std::sync::Arc;

/// The path, image and unwind table of each file that the process maps. A cookie is an index in
/// this list.
#[derive(Default)]
struct Files(Vec<(String, Arc<Image>, Vec<Row>)>);

impl RuleSource for Files {
    fn in_file(&mut self, cookie: Cookie, offset: FileOffset) -> Rule {
        rule::look_up(&self.0[cookie.0 as usize].2, offset.0)
    }

    fn anonymous(&mut self, _: RuntimeAddress) -> Rule {
        Rule::default()
    }
}

impl Files {
    /// Encodes the process's executable mappings as the words of an `attachment::CODE`.
    fn code(&mut self, pid: i32) -> Vec<u64> {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let mut code = Vec::new();
        for line in maps.lines().filter(|line| line.contains("r-xp")) {
            let fields: Vec<_> = line.split_whitespace().collect();
            let hex = |text| u64::from_str_radix(text, 16).unwrap();
            let (start, end) = fields[0].split_once('-').unwrap();
            let (cookie, offset) = (
                Cookie(self.cookie(pid, fields[5], hex(start)..hex(end))),
                FileOffset(hex(fields[2])),
            );
            code.extend([
                hex(start),
                hex(end) - hex(start),
                Frame::File { cookie, offset }.word(),
            ]);
        }
        code
    }

    fn cookie(&mut self, pid: i32, path: &str, range: std::ops::Range<u64>) -> u32 {
        let known = self.0.iter().position(|file| file.0 == path);
        known.unwrap_or_else(|| {
            let image = match path {
                "[vdso]" => {
                    let mut bytes = vec![0; (range.end - range.start) as usize];
                    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
                    memory.read_exact_at(&mut bytes, range.start).unwrap();
                    Arc::new(Image::from_bytes(&bytes).unwrap())
                }
                _ => crate::image(path),
            };
            let table = Rules::new(image.clone()).unwrap().table().unwrap();
            self.0.push((path.into(), image, table));
            self.0.len() - 1
        }) as u32
    }
}

struct Tracee {
    pid: i32,
    memory: File,
}

impl Tracee {
    #[allow(clippy::zombie_processes)] // `wait` reaps it.
    fn start(mut command: Command) -> Self {
        // SAFETY: The closure runs between fork and exec. It makes one system call, and neither
        // allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(_ = libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0))) };
        let pid = command.env_clear().spawn().unwrap().id() as i32;
        assert_eq!(Self::wait(pid), Some(libc::SIGTRAP));
        let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
        Self { pid, memory }
    }

    /// Waits for the process, and returns the signal that stopped it, or `None` if it has exited.
    fn wait(pid: i32) -> Option<i32> {
        let mut status = 0;
        // SAFETY: `waitpid` writes only to `status`, which is a live local variable.
        assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
        assert!(libc::WIFSTOPPED(status) || status == 0);
        libc::WIFSTOPPED(status).then(|| libc::WSTOPSIG(status))
    }

    fn step(&self, signal: i32) -> Option<i32> {
        // SAFETY: `PTRACE_SINGLESTEP` takes no pointer, so it touches none of our memory.
        unsafe { libc::ptrace(libc::PTRACE_SINGLESTEP, self.pid, 0usize, signal as usize) };
        Self::wait(self.pid)
    }

    fn registers(&self) -> libc::user_regs_struct {
        let mut registers = std::mem::MaybeUninit::uninit();
        // SAFETY: `PTRACE_GETREGS` writes one `user_regs_struct`, for which `registers` has room.
        // The assertion ensures that it did so before the value is read.
        unsafe {
            let filled = libc::ptrace(
                libc::PTRACE_GETREGS,
                self.pid,
                0usize,
                registers.as_mut_ptr(),
            );
            assert_eq!(filled, 0);
            registers.assume_init()
        }
    }

    fn words(&self, start: u64, end: u64) -> Vec<u64> {
        let mut words = vec![0; (end - start) as usize / 8];
        // Words in pages that the stack has not grown into yet cannot be read, and stay zero.
        let skipped = (0..words.len()).find(|&skip| {
            let bytes = bytemuck::cast_slice_mut(&mut words[skip..]);
            self.memory
                .read_exact_at(bytes, start + 8 * skip as u64)
                .is_ok()
        });
        assert!(skipped.is_some());
        words
    }
}

/// Builds the workload with `compiler` and `flags`, and steps through it. Returns the number of steps with a whole
/// stack, and for each function the number of steps at which the walk stopped there.
fn step_through(compiler: &str, flags: &[&str]) -> (u64, BTreeMap<String, u64>) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(crate::shapes(folder.path(), compiler, flags));
    command.args(["0", "variable", "realigned", "signalled", "vdso", "stubs"]);
    let tracee = Tracee::start(command);
    let (mut files, mut at) = (Files::default(), tracee.registers());
    let is_32_bit = flags.contains(&"-m32");
    let word = if is_32_bit { 4 } else { 8 };
    let (origin, mut code) = (at.rsp, files.code(tracee.pid));
    // For each active call: the stack pointer above which the call has returned, and an address
    // within the call instruction.
    let mut calls: Vec<(u64, u64)> = Vec::new();
    let (mut whole, mut cut, mut signal) = (0, BTreeMap::new(), 0);
    loop {
        let frame = |address: u64| {
            let range = code
                .chunks(3)
                .find(|it| (it[0]..it[0] + it[1]).contains(&address));
            range.map(|range| range[2] + (address - range[0])).unwrap()
        };
        let callers = calls.iter().rev().map(|call| call.1);
        let truth: Vec<_> = [at.rip].into_iter().chain(callers).map(frame).collect();

        let (values, known) = if is_32_bit {
            let values = vec![
                at.rax, at.rcx, at.rdx, at.rbx, at.rsp, at.rbp, at.rsi, at.rdi,
            ];
            (values, 0xff | registers::COMPAT)
        } else {
            let first = [
                at.rax, at.rdx, at.rcx, at.rbx, at.rsi, at.rdi, at.rbp, at.rsp,
            ];
            let second = [at.r8, at.r9, at.r10, at.r11, at.r12, at.r13, at.r14, at.r15];
            ([first, second].concat(), 0xffff)
        };
        let values = [vec![at.rip, u64::MAX, 256], values].concat();
        let start = (at.rsp.min(origin) - 128) & !7;
        let stack = [vec![start, origin, origin], tracee.words(start, origin)].concat();
        let heads = (attachment::REGISTERS..)
            .map(|kind| Head::new(kind, 0, known | registers::INTERRUPTED));
        let parts = heads.zip([&values[..], &stack, &code, &[]]);
        let mut frames = vec![truth[0]];
        let end = StackCopy::of(Machine::X86_64, parts)
            .unwrap()
            .unwind(&mut files, &mut frames);
        if end == StackEnd::Whole {
            // The 32-bit `_start` calls a part of itself to learn its own address.
            let is_in_start =
                frames.len() == 1 && truth.len() == 2 && truth[0].abs_diff(truth[1]) < 64;
            assert!(
                frames == truth || (is_32_bit && is_in_start),
                "{:x?}",
                (&frames, &truth)
            );
            whole += 1;
        } else if end == StackEnd::Guessed {
            *cut.entry("a guess".into()).or_default() += 1;
        } else {
            assert!(
                truth.starts_with(&frames),
                "{end:?} {:x?}",
                (&frames, &truth)
            );
            let Frame::File { cookie, offset } = Frame::of(frames[frames.len() - 1]) else {
                unreachable!();
            };
            let (path, image, _) = &files.0[cookie.0 as usize];
            let symbol = image.symbol(offset);
            let name = symbol.map_or(format!("{path}+{:x}", offset.0 & !0xff), |it| {
                it.name.to_string()
            });
            // Some of glibc's 32-bit assembly has wrong rules.
            assert!(is_32_bit || end == StackEnd::NoRule, "{name}: {end:?}");
            *cut.entry(name).or_default() += 1;
        }

        let Some(stop) = tracee.step(signal) else {
            return (whole, cut);
        };
        let before = std::mem::replace(&mut at, tracee.registers());
        calls.retain(|call| call.0 >= at.rsp);
        let top = || tracee.words(at.rsp, at.rsp + 8)[0] & (u64::MAX >> (64 - 8 * word));
        if signal != 0 {
            calls.extend([(before.rsp - 1, before.rip), (at.rsp, top() - 1)]);
        } else if at.rsp == before.rsp - word
            && (2..=8).contains(&top().wrapping_sub(before.rip))
            && top() != at.rip
        {
            // A call of the next instruction is only 32-bit code's way to learn its address.
            calls.push((at.rsp, top() - 1));
        }
        signal = if stop == libc::SIGTRAP { 0 } else { stop };
        // 32-bit code maps files with `mmap2`.
        if at.orig_rax
            == if is_32_bit {
                192
            } else {
                libc::SYS_mmap as u64
            }
        {
            code = files.code(tracee.pid);
        }
    }
}

/// Asserts that the stack is exact or marked at every instruction, and marked at less than one in 50.
fn assert_exact(compiler: &str, flags: &[&str]) {
    let (whole, cut) = step_through(compiler, flags);
    println!("{compiler} {flags:?}: {whole} whole; cut: {cut:?}");
    assert!(cut.keys().all(|name| !name.ends_with("@plt")), "{cut:?}");
    assert!(whole > 50 * cut.values().sum::<u64>());
}

const NO_EH_FRAME: &str = "-fno-asynchronous-unwind-tables";

#[test]
fn stacks_from_eh_frame_are_exact() {
    // lld gives its stubs no unwind entries, and a static program has no `.eh_frame_hdr`.
    assert_exact("gcc", &["-Wl,-z,lazy"]);
    assert_exact("gcc", &["-Wl,-z,now", "-fuse-ld=lld"]);
    assert_exact("gcc", &["-static"]);
}

#[test]
fn stacks_of_32_bit_code_are_exact() {
    assert_exact("gcc", &["-m32", "-Wl,-z,lazy"]);
    assert_exact("gcc", &["-m32", "-static", "-g", NO_EH_FRAME]);
}

#[test]
fn stacks_from_instructions_are_exact() {
    assert_exact("musl-gcc", &["-static", NO_EH_FRAME]);
    assert_exact("musl-gcc", &["-static", "-s", NO_EH_FRAME]);
    assert_exact(
        "musl-gcc",
        &["-static", "-s", NO_EH_FRAME, "-fno-omit-frame-pointer"],
    );
}
