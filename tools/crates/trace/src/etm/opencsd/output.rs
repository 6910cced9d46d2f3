// SPDX-License-Identifier: MIT OR Apache-2.0

//! OpenCSD's packets and elements as Rust enums, with only what the followers need of them.

use crate::flow::Exit;
use opencsd_sys::*;
use oxprof_abi::RuntimeAddress;

/// The IDs that a context packet has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context {
    pub context_id: Option<u32>,
    pub vmid: Option<u32>,
}

impl Context {
    /// The new thread ID, if the packet has one. The kernel puts it into one of the two fields.
    pub fn thread_id(self, in_vmid: bool) -> Option<u32> {
        if in_vmid { self.vmid } else { self.context_id }
    }
}

/// One packet. The library has filled in the bits of addresses and timestamps that the packet left
/// out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    /// The outcomes of branches, oldest in bit 0, with 1 for taken.
    Atoms {
        bits: u32,
        count: u8,
    },
    /// A pattern that marks a boundary between packets. It begins a sync point.
    Alignment,
    /// Trace info, which resets the state of decoding. It completes a sync point.
    Info,
    /// Tracing resumes after a gap.
    On,
    /// Where execution goes on, and the new context if the packet has one.
    Address(RuntimeAddress, Option<Context>),
    /// The address of the next taken branch. Only an ETE emits this.
    Source(RuntimeAddress),
    Context(Context),
    /// An exception was taken, and its address follows. `at_target` says that no instruction ran
    /// between the last branch and the exception.
    Exception {
        at_target: bool,
    },
    ExceptionReturn,
    Timestamp(u64),
    /// The trace unit has lost trace.
    Overflow,
    /// The trace unit has dropped what it had not yet committed.
    Discard,
    /// A valid packet that says nothing about the path of execution.
    Other,
    /// Bytes that are not a valid packet.
    Bad,
}

/// One result of OpenCSD's own follower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// Instructions that ran one after another.
    Range {
        start: RuntimeAddress,
        instructions: u32,
        thumb: bool,
        exit: Exit,
    },
    Context(Context),
    /// An exception, with the address that it returns to, or with `None` the return from an
    /// exception.
    Exception(Option<RuntimeAddress>),
    Timestamp(u64),
    Gap,
    Overflow,
    Contradiction,
    Damage,
}

/// Converts a packet of the library.
#[inline]
pub fn packet(raw: &ocsd_etmv4_i_pkt) -> Packet {
    let context = || {
        let flags = &raw.context.__bindgen_anon_1;
        let given = |flag: u32| flags.updated() != 0 && flag != 0;
        Context {
            context_id: given(flags.updated_c()).then_some(raw.context.ctxtID),
            vmid: given(flags.updated_v()).then_some(raw.context.VMID),
        }
    };
    let address = RuntimeAddress(raw.v_addr.val);
    // The library's packet types are the first header byte of each format, as in Arm's manual,
    // with 0x100 for the extension header and higher bits for errors.
    match raw.type_ {
        0xc0..=0xff => Packet::Atoms {
            bits: raw.atom.En_bits,
            count: raw.atom.num,
        },
        0x90..=0x9e => Packet::Address(address, None),
        0x82..=0x86 => Packet::Address(address, Some(context())),
        0xb0..=0xb9 => Packet::Source(address),
        0x80 => Packet::Context(context()),
        0x01 => Packet::Info,
        0x02 => Packet::Timestamp(raw.ts.timestamp),
        // Trace on; ETE's reset and failed transaction.
        0x04 | 0x400 | 0x401 => Packet::On,
        0x06 => Packet::Exception {
            at_target: raw.exception_info.addr_interp() == 2,
        },
        0x07 => Packet::ExceptionReturn,
        0x100 => Packet::Alignment,
        0x103 => Packet::Discard,
        0x105 => Packet::Overflow,
        // Instrumentation, transactions, cycle counts, events, markers, bytes out of sync.
        0x09..=0x10 | 0x70 | 0x71 | 0x88 | 0x200 | 0x201 => Packet::Other,
        _ => Packet::Bad,
    }
}

/// Converts an element of the library. Returns `None` if it says nothing about the path of
/// execution.
pub fn element(raw: &ocsd_generic_trace_elem) -> Option<Element> {
    // SAFETY: The union members that are read are plain integers, for which any bits are valid.
    // They are initialised, because the library clears the whole of a new element.
    let (flags, detail, context_flags) = unsafe {
        let flags = &raw.__bindgen_anon_1.__bindgen_anon_1;
        let detail = raw.__bindgen_anon_2.num_instr_range;
        (flags, detail, &raw.context.__bindgen_anon_1)
    };
    Some(match raw.elem_type {
        _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_INSTR_RANGE => {
            let branches = [
                _ocsd_instr_type_OCSD_INSTR_BR,
                _ocsd_instr_type_OCSD_INSTR_BR_INDIRECT,
            ];
            let taken = flags.last_instr_exec() != 0 && branches.contains(&raw.last_i_type);
            Element::Range {
                start: RuntimeAddress(raw.st_addr),
                instructions: detail,
                thumb: raw.isa == _ocsd_isa_ocsd_isa_thumb2,
                exit: match raw.last_i_subtype {
                    _ if !taken => Exit::Next,
                    _ocsd_instr_subtype_OCSD_S_INSTR_NONE => Exit::Jump,
                    _ocsd_instr_subtype_OCSD_S_INSTR_BR_LINK => Exit::Call,
                    _ => Exit::Return,
                },
            }
        }
        _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_PE_CONTEXT => Element::Context(Context {
            context_id: (context_flags.ctxt_id_valid() != 0).then_some(raw.context.context_id),
            vmid: (context_flags.vmid_valid() != 0).then_some(raw.context.vmid),
        }),
        _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_EXCEPTION => {
            Element::Exception(Some(RuntimeAddress(raw.en_addr)))
        }
        _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_EXCEPTION_RET => Element::Exception(None),
        _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_TIMESTAMP => Element::Timestamp(raw.timestamp),
        _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_NO_SYNC => match detail {
            _unsync_info_t_UNSYNC_OVERFLOW => Element::Overflow,
            _unsync_info_t_UNSYNC_BAD_IMAGE => Element::Contradiction,
            _unsync_info_t_UNSYNC_BAD_PACKET => Element::Damage,
            _ => Element::Gap,
        },
        _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_TRACE_ON
        | _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_I_RANGE_NOPATH
        | _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_ADDR_NACC
        | _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_ADDR_UNKNOWN => Element::Gap,
        _ => return None,
    })
}
