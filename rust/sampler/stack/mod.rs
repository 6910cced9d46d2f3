// SPDX-License-Identifier: GPL-2.0

//! The stack of the sample that is being taken, as an architecture sees it.
//!
//! An architecture knows how to find return addresses, and implements [`Interrupted`] to do so. It
//! hands each address to a [`Stack`], which does everything that is the same on all architectures:
//! it enforces the depth limit, turns user addresses into frames, and writes them into the ring.

mod callers;
pub(super) mod copy;
mod leaf;
mod pointers;
mod tables;
mod user_stack;

use super::config::{Config, Shared};
use super::frames::Frames;
use crate::abi::{self, attachment, Frame, RuntimeAddress, StackEnd};
use crate::channel::{record::Writer, Notes};
use crate::sys::interrupt::Interrupt;
use crate::sys::kallsyms::Lookup;
use crate::sys::mapping_cache::{MappingCache, Mappings, Span};
use crate::sys::mm::LookupError;
use crate::sys::task::{CurrentIdentity, Process};
use crate::sys::walks::Walk;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use tables::Unwinder;

/// Whether `word` could be a user address. No architecture maps anything lower or higher.
#[inline(always)]
const fn may_be_address(word: u64) -> bool {
    word >= PAGE_SIZE as u64 && word < 1 << 56
}

/// The address of an instruction, and the mode in which it runs.
#[derive(Clone, Copy)]
pub(crate) enum Pc {
    Kernel(RuntimeAddress),
    User(RuntimeAddress),
}

impl Pc {
    #[inline(always)]
    pub(crate) fn new(address: RuntimeAddress, in_user: bool) -> Self {
        if in_user {
            Self::User(address)
        } else {
            Self::Kernel(address)
        }
    }
}

/// The registers that a sample interrupted. Each architecture implements it.
///
/// The sampler is generic over this trait, so that its functions are inlined into each sample.
pub(crate) trait Interrupted {
    /// The instruction that the sample is charged to.
    fn pc(&self) -> Pc;

    /// Adds the callers of that instruction to `stack`, innermost first.
    ///
    /// An error says why the walk stopped before the outermost frame. The sample keeps the frames
    /// that were added until then.
    fn backtrace(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd>;

    /// The words of an attachment that ends the sample. They may be as many as an
    /// [`ArchRecord`](crate::channel::ArchRecord) takes. An architecture has none.
    #[inline(always)]
    fn attachment(&self) -> &[u64] {
        &[]
    }

    /// The task record that the sample gets, if it must not say which task was running.
    #[inline(always)]
    fn stand_in(&self) -> Option<&abi::Task> {
        None
    }

    /// The most words of its stack that the sample has time to copy.
    #[inline(always)]
    fn copy_words(&self) -> usize {
        usize::MAX
    }
}

/// Stands in for the registers of a virtual machine's guest, whose code has no names here.
pub(crate) struct Guest;

impl Interrupted for Guest {
    fn pc(&self) -> Pc {
        Pc::Kernel(RuntimeAddress::GUEST)
    }

    fn backtrace(&self, _: &mut Stack<'_>) -> Result<(), StackEnd> {
        Ok(())
    }
}

/// The caches and buffers with which one context turns addresses into frames.
pub(super) struct Resolver {
    pub(super) mappings: MappingCache,
    pub(super) notes: Notes,
    lookup: Lookup,
    unwinder: Option<KBox<Unwinder>>,
    walk: Walk,
    /// The latest call at which a walk has had to stop for its span.
    outer_call: u64,
}

impl Resolver {
    pub(super) fn new(config: &Config) -> Result<Self> {
        let unwinder = config.tables.as_ref().map(|tables| -> Result<_> {
            let unwinder = Unwinder::new(tables, config.copy_all_stacks)?;
            Ok(KBox::new(unwinder, GFP_KERNEL)?)
        });
        Ok(Self {
            mappings: MappingCache::new()?,
            notes: Notes::new()?,
            lookup: Lookup::new()?,
            unwinder: unwinder.transpose()?,
            walk: Walk::default(),
            outer_call: 0,
        })
    }
}

/// The frames of one sample, while they are being written into the ring.
///
/// Frames are added from the innermost outwards, those of the kernel first. A function that adds
/// one returns an error if the walk has to end, and the architecture passes that error on.
pub(crate) struct Stack<'a> {
    out: Writer<'a>,
    /// The index in `out` of the first frame.
    start: usize,
    /// The index in `out` at which the depth limit is reached.
    limit: usize,
    kernel_frames: usize,
    /// The words of attachments, which follow the last frame.
    attached: usize,
    /// The most words of the user's stack that may be copied.
    copy_words: usize,
    process: &'a Process,
    /// The frame that the link register points at, on architectures that have one.
    link: Option<u64>,
    /// The span of the latest user frame.
    span: Span,
    /// `None` if the task has no user addresses that mean anything.
    mappings: Option<Mappings<'a>>,
    lookup: &'a mut Lookup,
    notes: &'a mut Notes,
    unwinder: Option<&'a mut Unwinder>,
    walk: &'a mut Walk,
    outer_call: &'a mut u64,
    shared: &'a Shared,
    irq: &'a Interrupt,
}

impl<'a> Stack<'a> {
    #[inline(always)]
    pub(super) fn new(
        shared: &'a Shared,
        irq: &'a Interrupt,
        task: &'a CurrentIdentity<'_>,
        resolver: &'a mut Resolver,
        copy_words: usize,
        out: Writer<'a>,
    ) -> Self {
        Self {
            start: out.len(),
            limit: out.len().wrapping_add(1).wrapping_add(shared.config.depth),
            out,
            kernel_frames: 0,
            attached: 0,
            copy_words,
            process: &task.process,
            link: None,
            span: Span::default(),
            mappings: resolver.mappings.enter(irq, task),
            lookup: &mut resolver.lookup,
            notes: &mut resolver.notes,
            unwinder: resolver.unwinder.as_deref_mut(),
            walk: &mut resolver.walk,
            outer_call: &mut resolver.outer_call,
            shared,
            irq,
        }
    }

    /// Adds the sampled instruction itself, which the depth limit always allows.
    #[inline(always)]
    pub(super) fn begin(&mut self, pc: Pc) -> Result<(), StackEnd> {
        match pc {
            Pc::Kernel(address) => self.kernel(address),
            Pc::User(address) => self.user(address),
        }
    }

    /// Ends the stack. Returns the writer, and what the sample's head has to say.
    #[inline(always)]
    pub(super) fn finish(mut self, event: u8, end: StackEnd) -> (Writer<'a>, abi::Sample) {
        let frames = self.out.len().wrapping_sub(self.start);
        let frames = frames.wrapping_sub(self.attached);
        let sample = abi::Sample {
            event,
            end: end as u8,
            kernel_frames: self.kernel_frames,
            user_frames: frames.wrapping_sub(self.kernel_frames),
        };
        if let Some(link) = self.link {
            self.out.record(attachment::LINK, 0, |out| out.word(link));
        }
        (self.out, sample)
    }

    /// The interrupt that is taking the sample.
    #[inline(always)]
    pub(crate) fn interrupt(&self) -> &'a Interrupt {
        self.irq
    }

    /// How many more frames the depth limit allows.
    #[inline(always)]
    fn room(&self) -> usize {
        self.limit.saturating_sub(self.out.len())
    }

    /// Adds a kernel instruction that was interrupted.
    pub(crate) fn kernel(&mut self, RuntimeAddress(pc): RuntimeAddress) -> Result<(), StackEnd> {
        let needs_name = self.shared.config.content.generated_symbols;
        let code = &self.shared.code;
        if self.room() == 0 || (needs_name && !code.note(pc, self.lookup, self.notes)) {
            return Err(StackEnd::DepthLimit);
        }
        self.out.word(pc);
        self.kernel_frames += 1;
        Ok(())
    }

    /// Adds the kernel call that returns to `address`.
    ///
    /// The frame is the byte before that address. A call can be the last instruction of its
    /// function, and the return address itself would then name the next function.
    #[inline(always)]
    pub(crate) fn kernel_caller(&mut self, address: RuntimeAddress) -> Result<(), StackEnd> {
        self.kernel(RuntimeAddress(address.0.wrapping_sub(1)))
    }

    /// Whether the kernel frames are to be followed by the frames of the task's user code.
    #[inline(always)]
    pub(crate) fn goes_on_in_user(&self) -> Result<bool, StackEnd> {
        match self.mappings {
            _ if !self.shared.config.content.user_frames_under_kernel => Ok(false),
            None if self.irq.task().in_exec() => Err(StackEnd::NoUserState),
            ref mappings => Ok(mappings.is_some()),
        }
    }

    /// The frame of the user code at `address`. Its span is kept for the next frame.
    #[inline(always)]
    fn find(&mut self, address: u64) -> Result<u64, LookupError> {
        let mappings = self.mappings.as_mut().ok_or(LookupError::Unknown)?;
        match mappings.cached(address) {
            Some(span) => self.span = span,
            None => self.fetch_span(address)?,
        }
        self.span.translate(address).ok_or(LookupError::Unknown)
    }

    /// The rare part of [`Self::find`], for a mapping that is not cached.
    #[cold]
    #[inline(never)]
    fn fetch_span(&mut self, address: u64) -> Result<(), LookupError> {
        let mappings = self.mappings.as_mut().ok_or(LookupError::Unknown)?;
        let frames = Frames::new(&self.shared.config, self.notes, mappings.space());
        self.span = mappings.find(address, frames)?;
        Ok(())
    }

    /// Adds a user instruction that was interrupted.
    #[inline(always)]
    pub(crate) fn user(&mut self, pc: RuntimeAddress) -> Result<(), StackEnd> {
        if self.room() == 0 {
            return Err(StackEnd::DepthLimit);
        }
        let frame = self.find(pc.0).unwrap_or(Frame::Unknown(pc).word());
        self.out.word(frame);
        Ok(())
    }

    /// Takes back the user frames and their attachments, which have turned out not to be trustworthy.
    pub(crate) fn forget_user_frames(&mut self) {
        self.out.truncate(self.start + self.kernel_frames);
        (self.attached, self.link) = (0, None);
    }

    /// Attaches the link register to the sample.
    ///
    /// A function that has not saved its return address yet is missing from the chain of frame
    /// pointers. The reader can tell that from the function's unwind rules, and then takes its
    /// caller from the link register.
    #[allow(dead_code)] // Not every architecture has a link register.
    pub(crate) fn link(&mut self, address: RuntimeAddress) {
        self.link = self.find(address.0.wrapping_sub(1)).ok();
    }
}
