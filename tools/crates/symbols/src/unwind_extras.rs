// SPDX-License-Identifier: MIT OR Apache-2.0

//! Collects what it takes to unwind the code that a file's `.eh_frame` does not cover.
//!
//! The recorder lets go of a file once it has read it, and only later learns which of its code has
//! run. So the [`Image`](crate::Image) keeps that code itself, from which rules can be worked out.
//! In most files that is a few hundred bytes of the C runtime.

use crate::{Blob, Elf, ElfAddress, GoTable, UnwindTables};
use object::elf;
use oxprof_profile::ByteSlice;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The most code that is kept of one file, and the most that is searched for landmarks.
const MAX_CODE_BYTES: u64 = 64 << 20;
/// The largest `.debug_frame` that is kept.
const MAX_DEBUG_FRAME_BYTES: u64 = 128 << 20;

/// Code that a stack can return to although no call precedes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Landmark {
    /// A fiber's function returns here.
    FiberExit,
    /// A signal handler returns here. The code has this many bytes.
    SignalReturn(u8),
    /// The same for a handler on 32-bit x86 without `SA_SIGINFO`, whose signal frame is another.
    OldSignalReturn(u8),
}

/// The instructions by which a landmark is recognised: the machine, the bytes, and the index of the
/// byte that is returned to.
#[rustfmt::skip]
const LANDMARKS: &[(u16, &[u8], usize, Landmark)] = {
    use Landmark::{FiberExit, OldSignalReturn, SignalReturn};
    use elf::{EM_386, EM_AARCH64, EM_X86_64};
    &[
        // glibc's __start_context: mov %rbx, %rsp; mov (%rsp), %rdi; test %rdi, %rdi
        (EM_X86_64, b"\x48\x89\xdc\x48\x8b\x3c\x24\x48\x85\xff", 0, FiberExit),
        // The end of glibc's makecontext: lea (%esp,%ebx,4), %esp; cmpl $0, (%esp)
        (EM_386, b"\x8d\x24\x9c\x83\x3c\x24\x00", 0, FiberExit),
        // Boost's make_fcontext: push %rbp; jmp *%rbx; [endbr64;] xor %rdi, %rdi; call _exit
        (EM_X86_64, b"\x55\xff\xe3\x48\x31\xff\xe8", 3, FiberExit),
        (EM_X86_64, b"\x55\xff\xe3\xf3\x0f\x1e\xfa\x48\x31\xff\xe8", 3, FiberExit),
        // The same on arm64: str x1, [x0, #0x98]; ret; mov x0, #0
        (EM_AARCH64, b"\x01\x4c\x00\xf9\xc0\x03\x5f\xd6\x00\x00\x80\xd2", 8, FiberExit),
        // The system call rt_sigreturn, and on 32-bit x86 also sigreturn.
        (EM_X86_64, b"\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05", 0, SignalReturn(9)),
        (EM_AARCH64, b"\x68\x11\x80\xd2\x01\x00\x00\xd4", 0, SignalReturn(8)),
        (EM_386, b"\xb8\xad\x00\x00\x00\xcd\x80", 0, SignalReturn(7)),
        (EM_386, b"\x58\xb8\x77\x00\x00\x00\xcd\x80", 0, OldSignalReturn(8)),
    ]
};

/// The sources of unwind rules other than `.eh_frame` and Go's table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UnwindExtras {
    /// `.debug_frame`, decompressed, from the file itself or from its debug file.
    #[serde(with = "serde_bytes")]
    pub debug_frame: Vec<u8>,
    /// The code that neither `.eh_frame` nor Go's table describes, in the order of its addresses.
    pub code: Vec<Blob>,
    /// The landmarks, in the order of their addresses.
    pub landmarks: Vec<(ElfAddress, Landmark)>,
    /// The file's entry point.
    pub entry: ElfAddress,
}

impl UnwindExtras {
    /// Reads the extras of `elf`. What is damaged or too large is left out, so that its code has no
    /// rules.
    ///
    /// The landmarks of a C library lie in code that `.eh_frame` covers. So all code is searched if
    /// the file is static, or if `names_landmarks`.
    pub(crate) fn read(
        elf: &Elf,
        tables: &UnwindTables,
        go: Option<&GoTable>,
        names_landmarks: bool,
    ) -> Self {
        let all = code_ranges(elf);
        let mut covered = tables.index().all();
        if let Some(go) = go {
            let described = go.functions().filter(|function| {
                function.frame_sizes().next().is_some() && !function.moves_stack()
            });
            covered.extend(described.map(|function| function.start..function.next));
            covered.sort_by_key(|range| range.start);
        }
        let header = elf.read(crate::FileOffset(24), 8).unwrap_or_default();
        let mut this = Self {
            code: read_all(elf, gaps(&all, &covered)).collect(),
            entry: ElfAddress(elf.format.word(&header, 0).unwrap_or(0)),
            ..Self::default()
        };
        let is_static = elf.dynamic(elf::DT_NEEDED).is_none() && go.is_none();
        let find = |code: &Blob| landmarks(elf.machine(), code);
        this.landmarks = if names_landmarks || is_static {
            read_all(elf, all).flat_map(|code| find(&code)).collect()
        } else {
            this.code.iter().flat_map(find).collect()
        };
        this.landmarks.sort_by_key(|landmark| landmark.0);
        // Go's `.debug_frame` only repeats its table.
        if go.is_none() {
            this.add_debug_frame(elf);
        }
        this
    }

    /// Takes the `.debug_frame` of `elf`, if there is none yet.
    pub(crate) fn add_debug_frame(&mut self, elf: &Elf) {
        if self.debug_frame.is_empty() && !self.code.is_empty() {
            let section = crate::dwarf::contents(elf, ".debug_frame", MAX_DEBUG_FRAME_BYTES);
            self.debug_frame = section.unwrap_or_default();
        }
    }
}

/// The addresses of the file's code, sorted.
fn code_ranges(elf: &Elf) -> Vec<Range<ElfAddress>> {
    let sections = elf.sections().iter().filter(|it| it.is_code());
    let mut ranges: Vec<_> = sections.map(|section| section.range()).collect();
    if ranges.is_empty() {
        let segments = elf.segments().iter().filter(|it| it.executable);
        ranges.extend(
            segments.map(|it| it.address..ElfAddress(it.address.0.saturating_add(it.size))),
        );
    }
    ranges.sort_by_key(|range| range.start);
    ranges
}

/// The parts of `all` that are neither `covered` nor padding. Both lists are sorted by their starts.
fn gaps(all: &[Range<ElfAddress>], covered: &[Range<ElfAddress>]) -> Vec<Range<ElfAddress>> {
    let (mut gaps, mut at) = (Vec::new(), ElfAddress(0));
    let mut covered = covered.iter().peekable();
    for range in all {
        at = at.max(range.start);
        while at < range.end {
            let next = covered.next_if(|next| next.start < range.end);
            let end = next.map_or(range.end, |next| next.start);
            if at < end {
                let alignment = 1 << end.0.trailing_zeros().min(6);
                let is_padding = at.0 % 16 != 0 && end.0 - at.0 < alignment && at != range.start;
                gaps.extend((!is_padding).then_some(at..end));
            }
            at = at.max(next.map_or(range.end, |next| next.end));
        }
    }
    gaps
}

/// Reads `ranges`, up to [`MAX_CODE_BYTES`] in all.
fn read_all(elf: &Elf, ranges: Vec<Range<ElfAddress>>) -> impl Iterator<Item = Blob> {
    let mut left = MAX_CODE_BYTES;
    ranges.into_iter().filter_map(move |range| {
        let len = (range.end.0 - range.start.0).min(left);
        left -= len;
        (len > 0).then(|| elf.read_loaded(range.start, len).ok())?
    })
}

fn landmarks(machine: u16, code: &Blob) -> Vec<(ElfAddress, Landmark)> {
    let mut found = Vec::new();
    for &(_, bytes, index, landmark) in LANDMARKS.iter().filter(|it| it.0 == machine) {
        found.extend(code.bytes.find_iter(bytes).map(|at| (at + index, landmark)));
    }
    if machine == elf::EM_AARCH64 {
        // glibc's __startcontext up to 2.40: mov x0, x19; cbnz x0, setcontext; b exit. Other code
        // may look the same, but no stack returns to it unless a call precedes it.
        for at in code.bytes.find_iter(b"\xe0\x03\x13\xaa") {
            let around = at
                .checked_sub(4)
                .and_then(|from| code.bytes.get(from..at + 12));
            if let Some(
                &[
                    _,
                    _,
                    _,
                    before,
                    _,
                    _,
                    _,
                    _,
                    _,
                    _,
                    _,
                    0xb5,
                    _,
                    _,
                    _,
                    0x14..=0x17,
                ],
            ) = around
            {
                let is_call =
                    before & 0xfc == 0x94 || matches!(code.bytes[at - 2..at], [0x3f, 0xd6 | 0xd7]);
                found.extend((!is_call).then_some((at, Landmark::FiberExit)));
            }
        }
    }
    let address = |at: usize| ElfAddress(code.address.0.wrapping_add(at as u64));
    found.into_iter().map(|it| (address(it.0), it.1)).collect()
}
