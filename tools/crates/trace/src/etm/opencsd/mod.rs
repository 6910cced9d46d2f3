// SPDX-License-Identifier: MIT OR Apache-2.0

//! A safe wrapper of OpenCSD's C interface. All of this crate's `unsafe` is in this module.
//!
//! The library calls a set of decoders for one stream of bytes a tree. A [`Tree`] is fed bytes, and
//! calls back a [`Receiver`] with the packets that it has parsed. If it is asked to follow the code
//! too, it calls back with elements instead, and asks the receiver for the code.

#![allow(unsafe_code, non_upper_case_globals)]

mod output;

pub use output::{Context, Element, Packet};

use crate::units::Unit;
use anyhow::{Result, ensure};
use opencsd_sys::*;
use output::{element, packet};
use oxprof_abi::RuntimeAddress;
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard};

/// The size of a frame, in which the bytes of several trace units are mixed.
pub const FRAME: usize = 16;

/// Must be held during every call of the library, which keeps its list of trees and its error log
/// in globals without a lock.
static LIBRARY: Mutex<()> = Mutex::new(());

fn library() -> MutexGuard<'static, ()> {
    LIBRARY.lock().unwrap_or_else(|poison| poison.into_inner())
}

/// Takes the output of a [`Tree`]: packets or elements, depending on how each lane was added.
///
/// The methods are called from C++, so a panic in one aborts the process.
pub trait Receiver {
    fn packet(&mut self, lane: usize, packet: Packet);

    /// The lane's decoder was reset, so what follows does not continue what came before.
    fn reset(&mut self, _lane: usize) {}

    fn element(&mut self, _lane: usize, _element: Element) {}

    /// The code from `address` on; empty if there is none.
    fn code(&mut self, _lane: usize, _address: RuntimeAddress) -> &[u8] {
        &[]
    }
}

/// The state that the callbacks reach through their context pointer.
struct Hook<R> {
    /// The receiver of the current [`Tree::call`]. The library calls back only during such a call,
    /// which holds the only reference to the receiver. At other times the pointer dangles.
    receiver: Cell<*mut R>,
    /// The lane of each trace ID.
    lanes: [Cell<usize>; 256],
}

/// The decoders for one stream of bytes.
///
/// # Invariants
///
/// `handle` is a live tree. The contexts of its callbacks point to `hook` and `ports`. These are in
/// `Rc`s, so they stay in place when the `Tree` moves, and they are freed only after `drop` has
/// destroyed the tree.
pub struct Tree<R> {
    handle: NonNull<c_void>,
    hook: Rc<Hook<R>>,
    /// The context of each packet callback.
    ports: Vec<Rc<Port<R>>>,
    framed: bool,
    /// Whether the callback that reads code has been registered.
    follows: bool,
    /// The position of the next byte in the stream. The library insists on consecutive positions,
    /// and counts them in 32 bits.
    position: u32,
}

/// The context of a packet callback. The library does not tell that callback the trace ID, so the
/// context has the lane.
type Port<R> = (*const Hook<R>, usize);

impl<R: Receiver> Tree<R> {
    /// Makes a tree without decoders. `framed` says whether the stream consists of frames.
    pub fn new(framed: bool) -> Result<Self> {
        let (source, flags) = if framed {
            let flags = OCSD_DFRMTR_FRAME_MEM_ALIGN | OCSD_DFRMTR_RESET_ON_4X_FSYNC;
            (_ocsd_dcd_tree_src_t_OCSD_TRC_SRC_FRAME_FORMATTED, flags)
        } else {
            (_ocsd_dcd_tree_src_t_OCSD_TRC_SRC_SINGLE, 0)
        };
        let _library = library();
        // SAFETY: The function takes no pointers, and `_library` guards the globals that it
        // changes.
        let handle = NonNull::new(unsafe { ocsd_create_dcd_tree(source, flags) });
        // INVARIANT: The tree is new, and has no callbacks.
        Ok(Self {
            handle: handle.ok_or_else(|| anyhow::anyhow!("OpenCSD is out of memory"))?,
            hook: Rc::new(Hook {
                receiver: Cell::new(ptr::null_mut()),
                lanes: [const { Cell::new(0) }; 256],
            }),
            ports: Vec::new(),
            framed,
            follows: false,
            position: 0,
        })
    }

    /// Adds a decoder for the bytes of `unit`, which have the trace ID `id`. Its output is for
    /// `lane`, and consists of elements if `follow` is set and of packets otherwise.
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
        let (tree, hook) = (self.handle.as_ptr(), Rc::as_ptr(&self.hook));
        let (name, mut id) = (name.as_ptr().cast(), id);
        let _library = library();
        // SAFETY: `tree` is live by the type's invariant, and the lock is held. `name` ends in a
        // NUL. `config` points to the structure that goes with that name, and the library copies
        // it.
        check(unsafe { ocsd_dt_create_decoder(tree, name, flags as i32, config, &raw mut id) })?;
        self.hook.lanes[usize::from(id)].set(lane);
        if !follow {
            // INVARIANT: `self.ports` keeps the callback's context alive.
            let port = Rc::new((hook, lane));
            self.ports.push(Rc::clone(&port));
            let (kind, callback) = (_ocsd_c_api_cb_types_OCSD_C_API_CB_PKT_SINK, on_packet::<R>);
            let (callback, port) = (callback as *mut c_void, Rc::as_ptr(&port).cast());
            // SAFETY: `tree` is live and the lock is held. `on_packet` has the signature of a
            // packet sink, and its context is a `Port<R>` that outlives the tree.
            return check(unsafe {
                ocsd_dt_attach_packet_callback(tree, id, kind, callback, port)
            });
        }
        // SAFETY: `tree` is live and the lock is held. `on_element` expects a `Hook<R>` as its
        // context, and `self.hook` stays in place until the tree is destroyed.
        check(unsafe { ocsd_dt_set_gen_elem_outfn(tree, Some(on_element::<R>), hook.cast()) })?;
        if !std::mem::replace(&mut self.follows, true) {
            let (anywhere, read) = (_ocsd_mem_space_acc_t_OCSD_MEM_SPACE_ANY, on_read::<R>);
            // SAFETY: `tree` is live and the lock is held. `on_read` expects a `Hook<R>` as its
            // context, and `self.hook` outlives the tree.
            check(unsafe {
                ocsd_dt_add_callback_trcid_mem_acc(tree, 0, !0, anywhere, Some(read), hook.cast())
            })?;
            // The library's cache of code is turned off, because it would outlast a change of
            // mappings.
            //
            // SAFETY: `tree` is live, the lock is held, and the other arguments are plain numbers.
            check(unsafe { ocsd_dt_set_mem_acc_cacheing(tree, 0, 0, 0) })?;
        }
        Ok(())
    }

    /// Decodes the next bytes of the stream, which must be whole frames if the stream is framed.
    /// Returns how often the library failed on them and had to be reset.
    pub fn feed(&mut self, receiver: &mut R, bytes: &[u8]) -> u64 {
        // The library reads frames as words, so the bytes are copied to an aligned buffer.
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

    /// Tells the decoders that the stream has ended, so that they deliver what they still hold.
    pub fn finish(&mut self, receiver: &mut R) {
        self.call(receiver, _ocsd_datapath_op_t_OCSD_OP_EOT, &[]);
    }

    /// Makes the decoders wait for the next alignment packet.
    pub fn reset(&mut self, receiver: &mut R) {
        self.position = 0;
        self.call(receiver, _ocsd_datapath_op_t_OCSD_OP_RESET, &[]);
    }

    /// Runs one operation of the library, which calls `receiver` back. Returns the library's
    /// response, and how many of `bytes` it has consumed.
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
        // SAFETY: `tree` is live and the lock is held. The library reads at most `size` bytes at
        // `data`, and writes only to `used`. It calls back only during this call, for which the
        // hook points to the exclusively borrowed `receiver`.
        let response = unsafe {
            ocsd_dt_process_data(tree, operation, self.position, size, data, &raw mut used)
        };
        (response, used as usize)
    }
}

impl<R> Drop for Tree<R> {
    fn drop(&mut self) {
        let _library = library();
        // SAFETY: The handle is live by the type's invariant, the lock is held, and nothing uses
        // the handle after `drop`.
        unsafe { ocsd_destroy_dcd_tree(self.handle.as_ptr()) };
    }
}

/// The library's callback for a packet, or for another operation on a packet decoder.
///
/// # Safety
///
/// Only the library may call this, during [`Tree::call`], with the `port` that `Tree::add`
/// registered.
unsafe extern "C" fn on_packet<R: Receiver>(
    port: *const c_void,
    operation: ocsd_datapath_op_t,
    _position: ocsd_trc_index_t,
    raw: *const c_void,
) -> ocsd_datapath_resp_t {
    // SAFETY: `port` is the `Port<R>` that `add` registered, and both it and its hook outlive the
    // tree. During `Tree::call`, the hook points to a receiver that nothing else uses.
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

/// The receiver behind a callback's context, and the lane of the trace ID `id`.
///
/// # Safety
///
/// `hook` must be the pointer that `Tree::add` registered. The caller must be a callback of the
/// library, and must not keep the result after it returns.
unsafe fn receiver_of<'a, R>(hook: *const c_void, id: u8) -> (&'a mut R, usize) {
    // SAFETY: The caller promises that `hook` is a live `Hook<R>` and that a `Tree::call` is in
    // progress. During that call, the hook points to a receiver that nothing else uses.
    unsafe {
        let hook = &*hook.cast::<Hook<R>>();
        (&mut *hook.receiver.get(), hook.lanes[usize::from(id)].get())
    }
}

/// The library's callback for an element.
///
/// # Safety
///
/// Only the library may call this, during [`Tree::call`], with the `hook` that `Tree::add`
/// registered.
unsafe extern "C" fn on_element<R: Receiver>(
    hook: *const c_void,
    _position: ocsd_trc_index_t,
    id: u8,
    raw: *const ocsd_generic_trace_elem,
) -> ocsd_datapath_resp_t {
    // SAFETY: This is a callback with the registered hook, and the receiver is not kept. The
    // library keeps the element at `raw` valid until the callback returns.
    let ((receiver, lane), raw) = unsafe { (receiver_of::<R>(hook, id), &*raw) };
    if let Some(element) = element(raw) {
        receiver.element(lane, element);
    }
    _ocsd_datapath_resp_t_OCSD_RESP_CONT
}

/// The library's callback for reading code. It copies up to `wanted` bytes from `address` to
/// `buffer`, and returns how many it has copied.
///
/// # Safety
///
/// Only the library may call this, during [`Tree::call`], with the `hook` that `Tree::add`
/// registered and a `buffer` that has room for `wanted` bytes.
unsafe extern "C" fn on_read<R: Receiver>(
    hook: *const c_void,
    address: ocsd_vaddr_t,
    _space: ocsd_mem_space_acc_t,
    id: u8,
    wanted: u32,
    buffer: *mut u8,
) -> u32 {
    // SAFETY: `hook` is the context that `add` registered for reading, and the receiver is used
    // only until this callback returns.
    let (receiver, lane) = unsafe { receiver_of::<R>(hook, id) };
    let code = receiver.code(lane, RuntimeAddress(address));
    let size = code.len().min(wanted as usize);
    // SAFETY: `size` is at most the length of `code`, and at most `wanted`, for which `buffer` has
    // room. The buffer is the library's own, so the two do not overlap.
    unsafe { ptr::copy_nonoverlapping(code.as_ptr(), buffer, size) };
    size as u32
}
