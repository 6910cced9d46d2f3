// SPDX-License-Identifier: MIT OR Apache-2.0

//! The rules of code whose effect on the stack is known: PLT stubs, and the places to which signal
//! handlers and fibers return.

use super::File;
use crate::instructions::LINK_REGISTER;
use crate::rows::Rows;
use crate::rule::{Machine, Rule, form};
use oxprof_symbols::Landmark;

/// The offset in an x86 PLT stub from which a lazy stub has pushed its relocation index. Stubs of
/// other kinds have jumped away before this offset.
const STUB_HAS_PUSHED: u64 = 11;

/// How far above the stack pointer the registers lie on 32-bit x86, once a handler has returned: in
/// `struct rt_sigframe_ia32`, and in `struct sigframe_ia32`.
const X86_CONTEXT: i32 = 160;
const X86_OLD_CONTEXT: i32 = 4;

/// The rule for code that, since it was called, has only lowered the stack pointer by `bytes`.
pub fn leaf_rule(machine: Machine, bytes: i32) -> Rule {
    let word = i32::from(machine.word_size());
    let (form, offset, link) = match machine {
        Machine::X86_64 | Machine::X86 => (form::PLAIN, bytes.saturating_add(word), -word),
        Machine::Arm64 => (form::IN_REGISTER, bytes, LINK_REGISTER.into()),
    };
    Rule {
        offset,
        link,
        base: machine.sp(),
        ..Rule::bare(form)
    }
}

/// The rules of the PLT stubs, to which some linkers give no call frame information.
pub fn stubs(file: File<'_>) -> Rows {
    let (machine, mut rows) = (file.machine, Rows::default());
    for stub in file.image.stubs().map(|stub| file.offsets(stub)) {
        let pushed = match machine {
            Machine::Arm64 => stub.end,
            _ => stub.end.min(stub.start.saturating_add(STUB_HAS_PUSHED)),
        };
        rows.push(stub.start..pushed, leaf_rule(machine, 0));
        rows.push(
            pushed..stub.end,
            leaf_rule(machine, machine.word_size().into()),
        );
    }
    rows
}

/// The rules of the file's [`Landmark`]s. A caller's rule is looked up one byte before its return
/// address, so that byte gets the landmark's rule, whatever code it belongs to.
pub fn landmarks(file: File<'_>) -> Rows {
    let mut rows = Rows::default();
    let signal = |offset| Rule {
        offset: if file.machine == Machine::X86 {
            offset
        } else {
            0
        },
        ..Rule::bare(form::SIGNAL)
    };
    for &(address, landmark) in &file.image.unwind_extras().landmarks {
        let from_before = |len: u8| {
            file.offsets(address.0.saturating_sub(1)..address.0.saturating_add(len.into()))
        };
        match landmark {
            Landmark::FiberExit => rows.push(from_before(0), Rule::bare(form::PLANTED)),
            Landmark::SignalReturn(len) => rows.push(from_before(len), signal(X86_CONTEXT)),
            Landmark::OldSignalReturn(len) => {
                // Its first instruction pops the signal's number.
                rows.push(from_before(1), signal(X86_OLD_CONTEXT));
                rows.push(from_before(len), signal(0));
            }
        }
    }
    rows
}
