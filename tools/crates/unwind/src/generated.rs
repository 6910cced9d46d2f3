// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tells whether an interrupted function in generated code has set up its frame pointer.
//!
//! Even in a JIT that keeps frame pointers, the frame pointer is the caller's during a prologue, at
//! the end of an epilogue, and in a stub. All of those are short, so the instructions that follow the
//! PC show them. Generated code is in no file, so the driver sends those instructions with the sample.

use crate::instructions::{self, Effect, Flow, LINK_REGISTER};
use crate::rule::Machine;

/// The state of an interrupted function's frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaf {
    /// It is in its body, so it has a frame if its JIT keeps frame pointers at all.
    InBody,
    /// The frame pointer is the caller's. The return address is this many words above the stack
    /// pointer, or on arm64 in the link register.
    Frameless(usize),
    /// The instructions do not show which it is.
    Unknown,
    /// No end of a prologue is in sight, but what may be a return address is on top of the stack. This
    /// is `InBody` in a JIT whose prologues are short and call nothing, and otherwise `Unknown`.
    InBodyOrLongPrologue,
}

/// Finds the state of the function that is about to run `text`. `is_code` says whether the word at
/// a place, as in [`Leaf::Frameless`], points into code.
pub fn leaf(machine: Machine, text: &[u8], is_code: impl Fn(usize) -> bool) -> Leaf {
    let (sp, pointer) = (machine.sp(), machine.followed()[0]);
    let word = i64::from(machine.word_size());
    // The place of a return address that lies `bytes` above the interrupted stack pointer.
    let place = |bytes: i64| match machine {
        Machine::Arm64 => Some(0).filter(|&place| is_code(place)),
        _ => usize::try_from(bytes / word)
            .ok()
            .filter(|&place| is_code(place)),
    };
    let frameless = |bytes| place(bytes).map_or(Leaf::Unknown, Leaf::Frameless);
    if text.iter().take(4).all(|&byte| byte == 0) {
        return Leaf::Unknown;
    }
    let code = instructions::decode(machine, text, &[]);
    // By how much the stack pointer has risen.
    let (mut risen, mut index) = (0, 0);
    for _ in 0..code.len() {
        let Some(instruction) = code.get(index) else {
            break;
        };
        if instruction.uses_pointer {
            return Leaf::InBody;
        }
        index += 1;
        for effect in instruction.effects {
            match effect {
                Effect::Set(to, from, add) if [to, from] == [sp; 2] => risen += i64::from(add),
                Effect::Set(to, from, add) if [to, from] == [pointer, sp] => {
                    // HotSpot may point the frame pointer at its record in two steps.
                    let more = match code.get(index).map(|next| next.effects[0]) {
                        Some(Effect::Set(to, from, more)) if [to, from] == [pointer; 2] => more,
                        _ => 0,
                    };
                    return frameless(risen + i64::from(add) + i64::from(more) + word);
                }
                Effect::Load(to, ..) if [pointer, LINK_REGISTER].contains(&to) => {
                    return Leaf::InBody;
                }
                Effect::Set(to, from, _) if [to, from] == [sp, pointer] => return Leaf::InBody,
                _ if [Some(sp), Some(pointer)].contains(&effect.written()) => return Leaf::Unknown,
                _ => {}
            }
        }
        match instruction.flow {
            Flow::Next | Flow::Padding | Flow::Branch(_) => {}
            Flow::Jump(target) => {
                let found = code.iter().position(|it| i64::from(it.start) == target);
                index = found.unwrap_or(code.len());
            }
            Flow::Return => return frameless(risen),
            // With a return address on top of the stack, this is a stub's jump to a function.
            Flow::FieldJump => return place(risen).map_or(Leaf::InBody, Leaf::Frameless),
            // This may also be the jump of a `switch`, and the address left over from an older call.
            Flow::IndirectJump => return place(risen).map_or(Leaf::InBody, |_| Leaf::Unknown),
            Flow::Call(_) | Flow::Stop | Flow::Invalid => break,
        }
    }
    match place(risen) {
        Some(_) if machine != Machine::Arm64 => Leaf::InBodyOrLongPrologue,
        _ => Leaf::InBody,
    }
}

#[cfg(test)]
mod tests {
    use super::Leaf::{Frameless, InBody, InBodyOrLongPrologue, Unknown};
    use super::*;

    /// Asserts the states at the given offsets of `code`, with a return address in every place.
    fn assert_states(machine: Machine, code: &[u8], states: &[(usize, Leaf)]) {
        for &(offset, state) in states {
            assert_eq!(leaf(machine, &code[offset..], |_| true), state, "{offset}");
        }
    }

    #[test]
    fn a_hotspot_method_is_frameless_at_both_ends() {
        let code = [
            &b"\x89\x84\x24\x00\xc0\xfe\xff"[..], //  0: mov %eax, -0x14000(%rsp)
            b"\x55",                              //  7: push %rbp
            b"\x48\x8b\xec",                      //  8: mov %rsp, %rbp
            b"\x48\x83\xec\x10",                  // 11: sub $16, %rsp
            b"\x48\x83\xc4\x10",                  // 15: add $16, %rsp
            b"\x5d",                              // 19: pop %rbp
            b"\x49\x3b\xa7\x40\x03\x00\x00",      // 20: cmp 0x340(%r15), %rsp
            b"\x77\x01\xc3",                      // 27: ja; ret
        ];
        let states = [
            (0, Frameless(0)),
            (7, Frameless(0)),
            (8, Frameless(1)),
            (11, InBody),
        ];
        assert_states(Machine::X86_64, &code.concat(), &states);
        let states = [(19, InBody), (20, Frameless(0)), (29, Frameless(0))];
        assert_states(Machine::X86_64, &code.concat(), &states);
    }

    #[test]
    fn a_small_frame_is_set_up_in_four_steps() {
        // sub $24, %rsp; mov %rbp, 16(%rsp); mov %rsp, %rbp; add $16, %rbp
        let code = b"\x48\x83\xec\x18\x48\x89\x6c\x24\x10\x48\x8b\xec\x48\x83\xc5\x10";
        let states = [
            (0, Frameless(0)),
            (4, Frameless(3)),
            (9, Frameless(3)),
            (12, Unknown),
        ];
        assert_states(Machine::X86_64, code, &states);
    }

    #[test]
    fn a_prologue_may_be_a_call() {
        // mov $8, %ebx; call; mov -8(%rbp), %rax; call
        let code = b"\xbb\x08\0\0\0\xe8\0\x01\0\0\x48\x8b\x45\xf8\xe8\0\x01\0\0";
        let states = [(0, InBodyOrLongPrologue), (10, InBody)];
        assert_states(Machine::X86_64, code, &states);
        assert_eq!(leaf(Machine::X86_64, code, |_| false), InBody);
    }

    #[test]
    fn only_a_jump_through_a_field_is_taken_for_a_stub() {
        // jmp *0x40(%rbx); jmp *(%r10,%rbx,8)
        let code = b"\xff\x63\x40\x41\xff\x24\xda";
        assert_states(Machine::X86_64, code, &[(0, Frameless(0)), (3, Unknown)]);
        assert_eq!(leaf(Machine::X86_64, &code[3..], |_| false), InBody);
    }

    #[test]
    fn an_arm64_function_is_frameless_at_both_ends() {
        // stp x29, x30, [sp, #-64]!; mov x29, sp; blr x0; ldp x29, x30, [sp], #64; ret
        let code = [
            0xa9bc_7bfd,
            0x9100_03fd,
            0xd63f_0000,
            0xa8c4_7bfd,
            0xd65f_03c0,
        ];
        let states = [
            (0, Frameless(0)),
            (4, Frameless(0)),
            (8, InBody),
            (12, InBody),
            (16, Frameless(0)),
        ];
        assert_states(
            Machine::Arm64,
            code.map(u32::to_le_bytes).as_flattened(),
            &states,
        );
    }
}
