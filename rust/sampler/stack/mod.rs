// SPDX-License-Identifier: GPL-2.0

//! The stack of the sample that is being taken, as a back end sees it.

mod callers;
pub(super) mod copy;
mod tables;

pub(super) use tables::Unwinder;

use super::generated::Generated;
use super::mappings::{Current, Span};
use super::notes::Notes;
use super::producer::Resolver;
use super::Sampler;
use crate::abi::{self, attachment, Frame, StackEnd};
use crate::ops::Place;
use crate::record::Writer;
use crate::sync::Format;
use crate::sys::interrupt::Interrupt;
use crate::sys::mm::Miss;
use crate::sys::task::Process;

/// Takes frames from the innermost outwards, those of the kernel first. An error ends the walk.
pub(crate) struct Stack<'a> {
    out: Writer<'a>,
    /// Where in `out` the frames start.
    start: usize,
    /// Where they must end.
    limit: usize,
    kernel_frames: usize,
    /// The words of attachments, which follow the last frame.
    attached: usize,
    link: Option<u64>,
    /// The span of the latest user frame.
    span: Span,
    /// `None` if the task has no user addresses that mean anything.
    mappings: Option<Current<'a>>,
    generated: &'a mut Generated,
    notes: &'a mut Notes,
    unwinder: Option<&'a mut Unwinder>,
    sampler: &'a Sampler,
    irq: &'a Interrupt,
}

impl<'a> Stack<'a> {
    #[inline(always)]
    pub(super) fn new(
        sampler: &'a Sampler,
        irq: &'a Interrupt,
        process: &Process,
        resolver: &'a mut Resolver,
        out: Writer<'a>,
    ) -> Self {
        let space = irq.task().address_space().filter(|_| !irq.task().in_exec());
        Self {
            start: out.len(),
            limit: out.len().wrapping_add(1).wrapping_add(sampler.depth),
            out,
            kernel_frames: 0,
            attached: 0,
            link: None,
            span: Span::default(),
            mappings: space.map(|space| resolver.mappings.enter(process, space)),
            generated: &mut resolver.generated,
            notes: &mut resolver.notes,
            unwinder: resolver.unwinder.as_deref_mut(),
            sampler,
            irq,
        }
    }

    /// Adds the sampled instruction itself, which always fits.
    #[inline(always)]
    pub(super) fn begin(&mut self, place: Place) -> Result<(), StackEnd> {
        match place {
            Place::Kernel(address) => self.kernel(address),
            Place::User(address) => self.user(address),
        }
    }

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

    #[inline(always)]
    fn need_room(&self) -> Result<(), StackEnd> {
        match self.out.len() < self.limit {
            true => Ok(()),
            false => Err(StackEnd::DepthLimit),
        }
    }

    /// Adds a kernel instruction that was interrupted.
    pub(crate) fn kernel(&mut self, address: u64) -> Result<(), StackEnd> {
        self.need_room()?;
        let epoch = self.sampler.module_epoch.load();
        if self.sampler.format != Format::Classic
            && !self.generated.note(address, epoch, self.notes)
        {
            return Err(StackEnd::DepthLimit);
        }
        self.out.word(address);
        self.kernel_frames += 1;
        Ok(())
    }

    /// Adds the kernel call that returns to `address`.
    #[inline(always)]
    pub(crate) fn kernel_caller(&mut self, address: u64) -> Result<(), StackEnd> {
        self.kernel(address.wrapping_sub(1))
    }

    /// Whether the kernel frames so far are to be followed by user frames.
    #[inline(always)]
    pub(crate) fn goes_on_in_user(&self) -> Result<bool, StackEnd> {
        match self.mappings {
            // A classic trace stays in the mode of its sample.
            _ if self.sampler.format == Format::Classic => Ok(false),
            None if self.irq.task().in_exec() => Err(StackEnd::NoUserState),
            ref mappings => Ok(mappings.is_some()),
        }
    }

    #[inline(always)]
    fn find(&mut self, address: u64) -> Result<u64, Miss> {
        let mappings = self.mappings.as_mut().ok_or(Miss::Unknown)?;
        self.span = mappings.find(
            address,
            self.sampler.format,
            &self.sampler.known,
            self.notes,
        )?;
        self.span.frame(address).ok_or(Miss::Unknown)
    }

    /// Adds a user instruction that was interrupted.
    #[inline(always)]
    pub(crate) fn user(&mut self, address: u64) -> Result<(), StackEnd> {
        self.need_room()?;
        let frame = self.find(address).unwrap_or(Frame::Unknown(address).word());
        self.out.word(frame);
        Ok(())
    }

    /// Notes the link register, which the reader may find to hold the innermost user frame's caller.
    #[allow(dead_code)] // Not every architecture has one.
    pub(crate) fn link(&mut self, address: u64) {
        self.link = self.find(address.wrapping_sub(1)).ok();
    }
}
