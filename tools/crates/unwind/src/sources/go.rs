// SPDX-License-Identifier: MIT OR Apache-2.0

//! The rules of Go code, from the frame sizes in Go's own table.
//!
//! Each thread of a Go program has a *system stack* besides the stacks of the goroutines that it
//! runs. A few assembly functions of the runtime move between the two, which the table does not
//! describe. Their frames are worked out from their instructions.

use super::known::leaf_rule;
use super::{File, Source};
use crate::analysis::analyse;
use crate::instructions::{Effect, Flow, Instruction};
use crate::rows::Rows;
use crate::rule::{Machine, Rule, form};
use oxprof_symbols::{ElfAddress, GoFunction};
use std::ops::Range;

/// The rules of a file's Go functions.
#[derive(Debug)]
pub struct Go;

impl Source for Go {
    fn at(&self, file: File<'_>, offset: u64) -> Option<Rule> {
        let table = file.image.go_table()?;
        let address = file
            .image
            .segments()
            .address(oxprof_abi::FileOffset(offset))?;
        let next = table.find(ElfAddress(address.0.saturating_add(1)));
        let mut rows = Rows::default();
        for function in [table.find(address), next].into_iter().flatten() {
            add_function(file, &function, &mut rows);
        }
        rows.at(offset)
    }

    fn rows(&self, file: File<'_>) -> Rows {
        let mut rows = Rows::default();
        for function in file.image.go_table().iter().flat_map(|it| it.functions()) {
            add_function(file, &function, &mut rows);
        }
        rows
    }
}

fn add_function(file: File<'_>, function: &GoFunction<'_>, rows: &mut Rows) {
    let machine = file.machine;
    let mut push = |addresses: Range<u64>, rule| rows.push(file.offsets(addresses), rule);
    let (start, end) = (function.start.0, || function.range().end.0);
    match function
        .name()
        .strip_prefix(b"runtime.")
        .unwrap_or_default()
    {
        b"goexit" | b"mstart" | b"rt0_go" => push(start..end(), Rule::bare(form::OUTERMOST)),
        // A handler returns to the first byte, so its rule is looked up at the byte before.
        b"sigreturn" | b"sigreturn__sigaction" if machine == Machine::X86_64 => {
            push(start.saturating_sub(1)..end(), Rule::bare(form::SIGNAL));
        }
        // A signal handler fakes the calls of these, so their callers are not at a call.
        b"asyncPreempt" | b"debugCallV2" => {}
        b"sigpanic" if machine == Machine::Arm64 => {}
        name if function.moves_stack() => add_switching(file, function, name, push),
        _ => {
            let mut has_frame = false;
            for (range, size) in function.frame_sizes() {
                let (from, rule) = (range.start.0, frame_rule(machine, size));
                // The instruction after the one that makes the frame saves the frame pointer. A
                // call there would be looked up at its last byte, so only the first is special.
                if size > 0 && !std::mem::replace(&mut has_frame, true) {
                    let slots = [0; 2];
                    push(from..from + 1, Rule { slots, ..rule });
                }
                push(from..range.end.0, rule);
            }
        }
    }
}

/// The rule of a Go function that has lowered the stack pointer by `size` bytes.
///
/// On x86-64 the caller's frame pointer is saved at the top of the frame. On arm64 the return address
/// is saved at the bottom, and the frame pointer below that. Go preserves no other register.
fn frame_rule(machine: Machine, size: i32) -> Rule {
    let leaf = leaf_rule(machine, size);
    let slots = [-1, 0];
    match machine {
        _ if size < 0 || size % 4 != 0 => Rule::default(),
        _ if size == 0 => leaf,
        Machine::X86 => leaf,
        Machine::X86_64 => Rule { slots, ..leaf },
        Machine::Arm64 => Rule {
            link: -size,
            slots,
            form: form::PLAIN,
            ..leaf
        },
    }
}

/// Where `asmcgocall` or `systemstack` is on its way to the system stack and back.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Leaving,
    /// It has made its call there, and this rule holds until it sets the stack pointer again.
    Away(Rule),
    Back,
}

/// Gives `push` the rules of `runtime.NAME`, which sets the stack pointer.
fn add_switching(
    file: File<'_>,
    function: &GoFunction<'_>,
    name: &[u8],
    mut push: impl FnMut(Range<u64>, Rule),
) {
    let (machine, range) = (file.machine, function.range());
    let code = &file.image.unwind_extras().code;
    let blob = code[..code.partition_point(|it| it.address <= range.start)].last();
    let code = blob.and_then(|blob| {
        let index = |address: ElfAddress| (address.0 - blob.address.0) as usize;
        blob.bytes.get(index(range.start)..index(range.end))
    });
    let found = analyse(machine, code.unwrap_or_default(), &[0], None);
    let (mut stage, mut sizes) = (Stage::Leaving, function.frame_sizes().peekable());
    for (index, (instruction, frame)) in found.iter().enumerate() {
        let [start, end] =
            [instruction.start, instruction.end].map(|it| range.start.0 + u64::from(it));
        while sizes.next_if(|it| it.0.end.0 <= start).is_some() {}
        let usual = sizes.peek().map(|it| frame_rule(machine, it.1));
        let own = frame.and_then(|frame| frame.rule(machine));
        let has_left = frame.is_some_and(|frame| frame.sp.is_none());
        if !has_left {
            stage = Stage::Leaving;
        } else if stage == Stage::Leaving && matches!(instruction.flow, Flow::Call(_)) {
            let rest = found[index..].iter().map(|it| &it.0);
            let away = usual.and_then(|usual| away_rule(machine, name, usual.offset, rest));
            stage = away.map_or(stage, Stage::Away);
        }
        let rule = match (name, stage) {
            // These two leave the goroutine for good, and begin the system stack anew. On arm64
            // they give up their return address first.
            (b"mcall" | b"morestack", _) if has_left || own.is_none() => {
                Some(Rule::bare(form::OUTERMOST))
            }
            (b"systemstack", Stage::Away(away)) => own.or(Some(away)),
            (_, Stage::Away(away)) => Some(away),
            (_, Stage::Back) => usual,
            (_, Stage::Leaving) => own,
        };
        push(start..end, rule.unwrap_or_default());
        let sets_sp = instruction
            .effects
            .iter()
            .any(|it| it.written() == Some(machine.sp()));
        if sets_sp && matches!(stage, Stage::Away(_)) {
            stage = Stage::Back;
        } else if instruction.flow == Flow::Return {
            stage = Stage::Leaving;
        }
    }
}

/// The rule for the call that `runtime.NAME` makes on the system stack. The places that the rule
/// needs differ between versions of Go, and are taken from the `rest` of the function, which uses
/// them to return. `offset` is the distance from the function's stack pointer to its CFA.
fn away_rule<'a>(
    machine: Machine,
    name: &[u8],
    offset: i32,
    rest: impl Iterator<Item = &'a Instruction>,
) -> Option<Rule> {
    let rest = rest.take_while(|it| it.flow != Flow::Return);
    let mut loads = rest
        .flat_map(|it| it.effects)
        .filter_map(|effect| match effect {
            Effect::Load(_, base, at) => Some((base == machine.sp(), at)),
            _ => None,
        });
    let (form, link) = match (name, machine) {
        (_, Machine::X86) => return None,
        (b"asmcgocall", Machine::Arm64) => (form::GO_CALL, 0),
        // It loads the goroutine. If it has saved none, it loads the depth, and makes that its stack
        // pointer at once.
        (b"asmcgocall", _) => match (loads.find(|it| it.0)?, loads.next()) {
            ((_, at), Some((false, _))) => (form::GO_CALL, at),
            ((_, at), _) => (form::GO_CALL, at.checked_add(8)?),
        },
        // It loads `g.m`, and then `m.curg`.
        (b"systemstack", _) => (form::GO_SYSTEM, loads.find(|it| !it.0 && it.1 > 64)?.1),
        _ => return None,
    };
    let rule = Rule {
        offset,
        link,
        ..Rule::bare(form)
    };
    rule.is_valid(machine).then_some(rule)
}
