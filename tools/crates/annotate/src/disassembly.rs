// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns bytes into instructions, for x86 and arm64.

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter, IntelFormatter};
use object::elf;
use oxprof_symbols::Blob;
use yaxpeax_arch::{Decoder as _, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand};

/// One instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Decoded {
    pub address: u64,
    pub size: u64,
    pub text: String,
    /// Where it jumps or calls, if it says so itself.
    pub target: Option<u64>,
}

/// The instructions in `code`. `None` for an architecture that is not known.
pub(crate) fn disassemble(machine: u16, code: &Blob, intel: bool) -> Option<Vec<Decoded>> {
    match machine {
        elf::EM_X86_64 => Some(x86(64, code, intel)),
        elf::EM_386 => Some(x86(32, code, intel)),
        elf::EM_AARCH64 => Some(arm64(code)),
        _ => None,
    }
}

fn x86(bits: u32, code: &Blob, intel: bool) -> Vec<Decoded> {
    let formatter: &mut dyn Formatter = match intel {
        true => &mut IntelFormatter::new(),
        false => &mut GasFormatter::new(),
    };
    let options = formatter.options_mut();
    options.set_first_operand_char_index(7);
    options.set_uppercase_hex(false);
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_rip_relative_addresses(true);
    let decoder = Decoder::with_ip(bits, &code.bytes, code.address.0, DecoderOptions::NONE);
    let decoded = decoder.into_iter().map(|instruction| {
        let mut text = String::new();
        formatter.format(&instruction, &mut text);
        if instruction.is_ip_rel_memory_operand() {
            text += &format!("  # {:#x}", instruction.ip_rel_memory_address());
        }
        Decoded {
            address: instruction.ip(),
            size: instruction.len() as u64,
            text,
            target: Some(instruction.near_branch_target()).filter(|&target| target != 0),
        }
    });
    decoded.collect()
}

fn arm64(code: &Blob) -> Vec<Decoded> {
    let decoder = InstDecoder::default();
    let words = code.bytes.chunks_exact(4).zip(0u64..);
    let decoded = words.map(|(word, index)| {
        let address = code.address.0.wrapping_add(4 * index);
        let (text, target) = match decoder.decode(&mut U8Reader::new(word)) {
            Ok(instruction) => arm64_text(&instruction, address),
            Err(_) => {
                let word = u32::from_le_bytes([word[0], word[1], word[2], word[3]]);
                (format!(".inst {word:#010x}"), None)
            }
        };
        let (mnemonic, operands) = text.split_once(' ').unwrap_or((&text, ""));
        Decoded {
            address,
            size: 4,
            text: format!("{mnemonic:6} {operands}").trim_end().to_owned(),
            target,
        }
    });
    decoded.collect()
}

/// The library writes a last operand `$+0x10`, where a listing wants the address.
fn arm64_text(
    instruction: &yaxpeax_arm::armv8::a64::Instruction,
    address: u64,
) -> (String, Option<u64>) {
    let text = instruction.to_string();
    let distance = instruction
        .operands
        .iter()
        .find_map(|operand| match operand {
            Operand::PCOffset(distance) => Some(*distance),
            _ => None,
        });
    let Some((distance, (before, _))) = distance.zip(text.split_once('$')) else {
        return (text, None);
    };
    let paged = instruction.opcode == Opcode::ADRP;
    let base = if paged { address & !0xfff } else { address };
    let target = base.wrapping_add_signed(distance);
    (format!("{before}{target:#x}"), (!paged).then_some(target))
}
