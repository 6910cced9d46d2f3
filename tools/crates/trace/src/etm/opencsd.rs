// SPDX-License-Identifier: MIT OR Apache-2.0

//! A safe face on OpenCSD's C interface. All of this crate's `unsafe` is here.

#![allow(unsafe_code, non_upper_case_globals)]

use crate::flow::Exit;
use crate::units::Unit;
use anyhow::{Result, ensure};
use opencsd_sys::*;
use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard};

/// The size of a frame, in which the bytes of several trace units are mixed.
pub const FRAME: usize = 16;

/// The library keeps its trees and its error log in globals without a lock.
static LIBRARY: Mutex<()> = Mutex::new(());

fn library() -> MutexGuard<'static, ()> {
    LIBRARY.lock().unwrap_or_else(|poison| poison.into_inner())
}

/// The IDs that a context packet has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context {
    pub context_id: Option<u32>,
    pub vmid: Option<u32>,
}

/// One packet, with compressed values made whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    /// The outcomes of branches, oldest in bit 0, with 1 for taken.
    Atoms {
        bits: u32,
        count: u8,
    },
    Alignment,
    Info,
    On,
    Address(u64, Option<Context>),
    Source(u64),
    Context(Context),
    Exception {
        at_target: bool,
    },
    ExceptionReturn,
    Timestamp(u64),
    Overflow,
    Discard,
    /// Says nothing about the path.
    Other,
    Bad,
}

/// What OpenCSD's own follower has worked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Range {
        start: u64,
        instructions: u32,
        thumb: bool,
        exit: Exit,
    },
    Context(Context),
    /// With the address to resume at, or the return from one.
    Exception(Option<u64>),
    Timestamp(u64),
    Gap,
    Overflow,
    Contradiction,
    Damage,
}

/// Takes a [`Tree`]'s output: packets or elements, as each lane was added. Must not panic.
pub trait Receiver {
    fn packet(&mut self, lane: usize, packet: Packet);

    /// The frames say that what follows does not continue what came before.
    fn reset(&mut self, _lane: usize) {}

    fn element(&mut self, _lane: usize, _element: Element) {}

    /// The code from `address` on; empty if there is none.
    fn code(&mut self, _lane: usize, _address: u64) -> &[u8] {
        &[]
    }
}

/// What the callbacks are given.
struct Hook<R> {
    /// Points to a live receiver that nobody else uses, whenever the library is calling back.
    receiver: Cell<*mut R>,
    /// The lane of each trace ID.
    lanes: [Cell<usize>; 256],
}

/// The decoders for one stream of bytes.
///
/// # Invariants
///
/// `handle` is a live tree. Its callbacks point into `hook` and `ports`, which outlive it.
pub struct Tree<R> {
    handle: NonNull<c_void>,
    hook: Box<Hook<R>>,
    /// What each packet callback is given: a pointer to `hook`, and the lane.
    ports: Vec<*mut Port<R>>,
    framed: bool,
    follows: bool,
    /// The library insists on consecutive positions, which it counts in 32 bits.
    position: u32,
    receiver: PhantomData<fn(&mut R)>,
}

type Port<R> = (*const Hook<R>, usize);

impl<R: Receiver> Tree<R> {
    pub fn new(framed: bool) -> Result<Self> {
        let (source, flags) = if framed {
            let flags = OCSD_DFRMTR_FRAME_MEM_ALIGN | OCSD_DFRMTR_RESET_ON_4X_FSYNC;
            (_ocsd_dcd_tree_src_t_OCSD_TRC_SRC_FRAME_FORMATTED, flags)
        } else {
            (_ocsd_dcd_tree_src_t_OCSD_TRC_SRC_SINGLE, 0)
        };
        let _library = library();
        // SAFETY: It takes no pointers, and the lock is held.
        let handle = NonNull::new(unsafe { ocsd_create_dcd_tree(source, flags) });
        // INVARIANT: The tree is new, and has no callbacks.
        Ok(Self {
            handle: handle.ok_or_else(|| anyhow::anyhow!("OpenCSD is out of memory"))?,
            hook: Box::new(Hook {
                receiver: Cell::new(ptr::null_mut()),
                lanes: [const { Cell::new(0) }; 256],
            }),
            ports: Vec::new(),
            framed,
            follows: false,
            position: 0,
            receiver: PhantomData,
        })
    }

    /// Adds a decoder for the bytes marked `id`. With `follow` it gives elements, not packets.
    pub fn add(&mut self, lane: usize, unit: &Unit, id: u8, follow: bool) -> Result<()> {
        let etm4 = ocsd_etmv4_cfg {
            reg_idr0: unit.idr0,
            reg_idr1: unit.idr1,
            reg_idr2: unit.idr2,
            reg_idr8: unit.idr8,
            reg_idr9: 0,
            reg_idr10: 0,
            reg_idr11: 0,
            reg_idr12: 0,
            reg_idr13: 0,
            reg_configr: unit.configr,
            reg_traceidr: id.into(),
            arch_ver: _ocsd_arch_version_ARCH_AA64,
            core_prof: _ocsd_core_profile_profile_CortexA,
        };
        let ete = ocsd_ete_cfg {
            reg_idr0: unit.idr0,
            reg_idr1: unit.idr1,
            reg_idr2: unit.idr2,
            reg_idr8: unit.idr8,
            reg_devarch: unit.devarch.unwrap_or(0),
            reg_configr: unit.configr,
            reg_traceidr: id.into(),
            arch_ver: etm4.arch_ver,
            core_prof: etm4.core_prof,
        };
        let (name, config): (&[u8], *const c_void) = match unit.devarch {
            Some(_) => (OCSD_BUILTIN_DCD_ETE, (&raw const ete).cast()),
            None => (OCSD_BUILTIN_DCD_ETMV4I, (&raw const etm4).cast()),
        };
        let flags = if follow {
            OCSD_CREATE_FLG_FULL_DECODER
                | OCSD_OPFLG_N_UNCOND_DIR_BR_CHK
                | OCSD_OPFLG_N_UNCOND_CHK_NO_THUMB
                | ETM4_OPFLG_PKTDEC_AA64_OPCODE_CHK
        } else {
            OCSD_CREATE_FLG_PACKET_PROC
        };
        let check = |status: ocsd_err_t| {
            ensure!(
                status == 0,
                "OpenCSD refuses the trace unit of CPU {} (error {status}); the file is damaged",
                unit.cpu
            );
            Ok(())
        };
        let (tree, hook) = (self.handle.as_ptr(), &raw const *self.hook);
        let (name, mut id) = (name.as_ptr().cast(), id);
        let _library = library();
        // SAFETY: The tree is live. `name` ends in a NUL, and `config`, which is copied, is the
        // structure that goes with it.
        check(unsafe { ocsd_dt_create_decoder(tree, name, flags as i32, config, &raw mut id) })?;
        self.hook.lanes[usize::from(id)].set(lane);
        if !follow {
            // INVARIANT: The port is freed after the tree.
            let port = Box::into_raw(Box::new((hook, lane)));
            self.ports.push(port);
            let (kind, callback) = (_ocsd_c_api_cb_types_OCSD_C_API_CB_PKT_SINK, on_packet::<R>);
            let (callback, port) = (callback as *mut c_void, port.cast());
            // SAFETY: The tree is live, and `on_packet` has the signature of a packet sink.
            return check(unsafe {
                ocsd_dt_attach_packet_callback(tree, id, kind, callback, port)
            });
        }
        // SAFETY: The tree is live, and the hook outlives it.
        check(unsafe { ocsd_dt_set_gen_elem_outfn(tree, Some(on_element::<R>), hook.cast()) })?;
        if !std::mem::replace(&mut self.follows, true) {
            let (anywhere, read) = (_ocsd_mem_space_acc_t_OCSD_MEM_SPACE_ANY, on_read::<R>);
            // SAFETY: As above.
            check(unsafe {
                ocsd_dt_add_callback_trcid_mem_acc(tree, 0, !0, anywhere, Some(read), hook.cast())
            })?;
            // Its cache would outlast a change of mappings.
            // SAFETY: The tree is live.
            check(unsafe { ocsd_dt_set_mem_acc_cacheing(tree, 0, 0, 0) })?;
        }
        Ok(())
    }

    /// Decodes bytes that continue the last ones: whole frames, if the stream is framed.
    /// Returns how often the library gave up and had to be started afresh.
    pub fn feed(&mut self, receiver: &mut R, bytes: &[u8]) -> u64 {
        // The library reads frames as words.
        #[repr(align(16))]
        struct Aligned([u8; 4096]);
        let mut buffer = Aligned([0; 4096]);
        let step = if self.framed { FRAME } else { 1 };
        let (mut rest, mut failures) = (bytes, 0);
        while rest.len() >= step {
            let size = (rest.len() - rest.len() % step).min(buffer.0.len());
            buffer.0[..size].copy_from_slice(&rest[..size]);
            let operation = _ocsd_datapath_op_t_OCSD_OP_DATA;
            let (response, mut used) = self.call(receiver, operation, &buffer.0[..size]);
            self.position = self.position.wrapping_add(used as u32);
            if response >= _ocsd_datapath_resp_t_OCSD_RESP_WAIT || used == 0 || used % step != 0 {
                failures += 1;
                used = used.max(1).next_multiple_of(step);
                self.reset(receiver);
            }
            rest = &rest[used.min(size)..];
        }
        failures
    }

    /// Gives out what the decoders still hold.
    pub fn finish(&mut self, receiver: &mut R) {
        self.call(receiver, _ocsd_datapath_op_t_OCSD_OP_EOT, &[]);
    }

    /// Makes the decoders wait for the next alignment packet.
    pub fn reset(&mut self, receiver: &mut R) {
        self.position = 0;
        self.call(receiver, _ocsd_datapath_op_t_OCSD_OP_RESET, &[]);
    }

    fn call(
        &mut self,
        receiver: &mut R,
        operation: ocsd_datapath_op_t,
        bytes: &[u8],
    ) -> (ocsd_datapath_resp_t, usize) {
        let (tree, mut used) = (self.handle.as_ptr(), 0);
        let (size, data) = (bytes.len() as u32, bytes.as_ptr());
        let _library = library();
        self.hook.receiver.set(receiver);
        // SAFETY: The tree is live and reads only `size` bytes. It calls back only from here,
        // while `receiver` is borrowed.
        let response = unsafe {
            ocsd_dt_process_data(tree, operation, self.position, size, data, &raw mut used)
        };
        (response, used as usize)
    }
}

impl<R> Drop for Tree<R> {
    fn drop(&mut self) {
        let _library = library();
        // SAFETY: The tree is live, and is not used again.
        unsafe { ocsd_destroy_dcd_tree(self.handle.as_ptr()) };
        for &port in &self.ports {
            // SAFETY: It came from `Box::into_raw`, and its only other user was the tree.
            drop(unsafe { Box::from_raw(port) });
        }
    }
}

unsafe extern "C" fn on_packet<R: Receiver>(
    port: *const c_void,
    operation: ocsd_datapath_op_t,
    _position: ocsd_trc_index_t,
    raw: *const c_void,
) -> ocsd_datapath_resp_t {
    // SAFETY: `port` is what `add` registered, and the hook's receiver is ours during a callback.
    let (receiver, lane) = unsafe {
        let (hook, lane) = *port.cast::<Port<R>>();
        (&mut *(*hook).receiver.get(), lane)
    };
    if operation == _ocsd_datapath_op_t_OCSD_OP_DATA {
        // SAFETY: With this operation, an ETMv4 or ETE decoder passes a packet of this type.
        receiver.packet(lane, packet(unsafe { &*raw.cast() }));
    } else if operation == _ocsd_datapath_op_t_OCSD_OP_RESET {
        receiver.reset(lane);
    }
    _ocsd_datapath_resp_t_OCSD_RESP_CONT
}

/// # Safety
///
/// `hook` must be what `add` registered, and the result must not outlive the callback.
unsafe fn receiver_of<'a, R>(hook: *const c_void, id: u8) -> (&'a mut R, usize) {
    // SAFETY: The hook outlives the tree, and its receiver is ours during a callback.
    unsafe {
        let hook = &*hook.cast::<Hook<R>>();
        (&mut *hook.receiver.get(), hook.lanes[usize::from(id)].get())
    }
}

unsafe extern "C" fn on_element<R: Receiver>(
    hook: *const c_void,
    _position: ocsd_trc_index_t,
    id: u8,
    raw: *const ocsd_generic_trace_elem,
) -> ocsd_datapath_resp_t {
    // SAFETY: The library passes the registered hook and a valid element.
    let ((receiver, lane), raw) = unsafe { (receiver_of::<R>(hook, id), &*raw) };
    if let Some(element) = element(raw) {
        receiver.element(lane, element);
    }
    _ocsd_datapath_resp_t_OCSD_RESP_CONT
}

unsafe extern "C" fn on_read<R: Receiver>(
    hook: *const c_void,
    address: ocsd_vaddr_t,
    _space: ocsd_mem_space_acc_t,
    id: u8,
    wanted: u32,
    buffer: *mut u8,
) -> u32 {
    // SAFETY: The library passes the registered hook.
    let (receiver, lane) = unsafe { receiver_of::<R>(hook, id) };
    let code = receiver.code(lane, address);
    let size = code.len().min(wanted as usize);
    // SAFETY: The library's own buffer has room for `wanted` bytes.
    unsafe { ptr::copy_nonoverlapping(code.as_ptr(), buffer, size) };
    size as u32
}

#[inline]
fn packet(raw: &ocsd_etmv4_i_pkt) -> Packet {
    let context = || {
        let flags = &raw.context.__bindgen_anon_1;
        let given = |flag: u32| flags.updated() != 0 && flag != 0;
        Context {
            context_id: given(flags.updated_c()).then_some(raw.context.ctxtID),
            vmid: given(flags.updated_v()).then_some(raw.context.VMID),
        }
    };
    // The library's packet types are the first header byte of each format, as in Arm's manual,
    // with 0x100 for the extension header and higher bits for errors.
    match raw.type_ {
        0xc0..=0xff => Packet::Atoms {
            bits: raw.atom.En_bits,
            count: raw.atom.num,
        },
        0x90..=0x9e => Packet::Address(raw.v_addr.val, None),
        0x82..=0x86 => Packet::Address(raw.v_addr.val, Some(context())),
        0xb0..=0xb9 => Packet::Source(raw.v_addr.val),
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

fn element(raw: &ocsd_generic_trace_elem) -> Option<Element> {
    // SAFETY: These members are plain integers, and the library clears a new element whole.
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
                start: raw.st_addr,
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
        _ocsd_gen_trc_elem_t_OCSD_GEN_TRC_ELEM_EXCEPTION => Element::Exception(Some(raw.en_addr)),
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
