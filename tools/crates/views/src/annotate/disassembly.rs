// SPDX-License-Identifier: MIT OR Apache-2.0

//! Disassembles x86 and arm64 code. To add an architecture, add a case to [`disassemble`].

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter, IntelFormatter};
use object::elf;
use oxprof_symbols::{Blob, ElfAddress};
use yaxpeax_arch::{Decoder as _, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Instruction, Opcode, Operand};

/// One disassembled instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Decoded {
    pub address: ElfAddress,
    pub size: u64,
    pub text: String,
    /// The destination of a direct jump or call.
    pub target: Option<ElfAddress>,
}

/// Disassembles `code` for the architecture whose ELF `e_machine` is `machine`. Returns `None` if
/// that architecture is not supported.
pub(crate) fn disassemble(machine: u16, code: &Blob, intel: bool) -> Option<Vec<Decoded>> {
    match machine {
        elf::EM_X86_64 => Some(x86(64, code, intel)),
        elf::EM_386 => Some(x86(32, code, intel)),
        elf::EM_AARCH64 => Some(arm64(code)),
        _ => None,
    }
}

fn x86(bits: u32, code: &Blob, intel: bool) -> Vec<Decoded> {
    let formatter: &mut dyn Formatter = if intel {
        &mut IntelFormatter::new()
    } else {
        &mut GasFormatter::new()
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
        let target = instruction.near_branch_target();
        Decoded {
            address: ElfAddress(instruction.ip()),
            size: instruction.len() as u64,
            text,
            target: (target != 0).then_some(ElfAddress(target)),
        }
    });
    decoded.collect()
}

fn arm64(code: &Blob) -> Vec<Decoded> {
    let decoder = InstDecoder::default();
    let words = code.bytes.chunks_exact(4).zip(0u64..);
    let decoded = words.map(|(word, index)| {
        let address = ElfAddress(code.address.0.wrapping_add(4 * index));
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

/// Returns the text of `instruction`, and its destination if it is a direct jump or call.
///
/// The library writes a PC-relative operand as a distance, such as `$+0x10`. That operand is always
/// the last, and is replaced here by the address that it refers to.
fn arm64_text(instruction: &Instruction, address: ElfAddress) -> (String, Option<ElfAddress>) {
    let text = instruction.to_string();
    let distance = instruction.operands.iter().find_map(|it| match it {
        Operand::PCOffset(distance) => Some(*distance),
        _ => None,
    });
    let Some((distance, (before, _))) = distance.zip(text.split_once('$')) else {
        return (text, None);
    };
    // ADRP counts from the start of the instruction's 4 KiB page, and yields a page, not code.
    let paged = instruction.opcode == Opcode::ADRP;
    let base = if paged { address.0 & !0xfff } else { address.0 };
    let target = base.wrapping_add_signed(distance);
    let text = format!("{before}{target:#x}");
    (text, (!paged).then_some(ElfAddress(target)))
}
