// SPDX-License-Identifier: GPL-2.0

//! Applies the [`Notes`] that precede a sample in its ring to that sample.

use crate::abi::{self, attachment, Cookie, Frame, Head, Loss, RuntimeAddress};
use crate::channel::{record, Notes};
use core::ops::Range;
use kernel::prelude::*;

/// What the notes of the next sample have come to: a real cookie for each provisional one, and the
/// ranges of kernel code that the interrupt has named already.
pub(super) struct SampleNotes {
    /// Indexed by provisional cookie. An error is the reason why the sample is lost, and
    /// [`Cookie::NONE`] stands for a file whose frames become unknown.
    cookies: KVec<Result<Cookie, Loss>>,
    named: KVec<Range<u64>>,
    /// Why the sample cannot be delivered, whatever its frames are.
    failure: Option<Loss>,
}

/// A sample record that is ready to be encoded, and its parts.
pub(crate) struct Sample<'a> {
    pub(super) record: &'a [u64],
    pub(super) head: abi::Sample,
    pub(super) kernel: &'a [u64],
    pub(super) user: &'a [u64],
    pub(super) attachments: &'a [u64],
    named: &'a [Range<u64>],
}

impl<'a> Sample<'a> {
    fn of(record: &'a [u64], named: &'a [Range<u64>]) -> Option<Self> {
        let ([head, _time], rest) = record.split_first_chunk()?;
        let head = abi::Sample::of(Head(*head));
        let (kernel, rest) = rest.split_at_checked(head.kernel_frames)?;
        let (user, attachments) = rest.split_at_checked(head.user_frames)?;
        Some(Self {
            record,
            head,
            kernel,
            user,
            attachments,
            named,
        })
    }

    /// Whether a symbol record for the kernel `address` has just been written from the notes.
    #[inline]
    pub(super) fn is_named(&self, address: u64) -> bool {
        self.named.iter().any(|range| range.contains(&address))
    }
}

impl SampleNotes {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            cookies: KVec::with_capacity(Notes::MAX_FILES, GFP_KERNEL)?,
            named: KVec::with_capacity(Notes::MAX_SYMBOLS, GFP_KERNEL)?,
            failure: None,
        })
    }

    /// Forgets the notes, which held for one sample.
    pub(super) fn clear(&mut self) {
        self.cookies.clear();
        self.named.clear();
        self.failure = None;
    }

    /// Remembers the `cookie` that a `provisional` one stands for.
    pub(super) fn file(&mut self, provisional: Cookie, cookie: Result<Cookie, Loss>) {
        let in_order = Notes::provisional_index(provisional) == Some(self.cookies.len());
        if !in_order || self.cookies.push_within_capacity(cookie).is_err() {
            self.failure = Some(Loss::Invalid);
        }
    }

    /// Remembers the range of a symbol `record`. If the record was not `written` to the stream, the
    /// sample is lost, because the reader would give its frame an older name.
    pub(super) fn symbol(&mut self, record: &[u64], written: Result<(), Loss>) {
        let remembered = written.and_then(|()| {
            let [_, start, size] = *record.first_chunk().ok_or(Loss::Invalid)?;
            let range = start..start.saturating_add(size);
            self.named
                .push_within_capacity(range)
                .map_err(|_| Loss::Invalid)
        });
        self.failure = self.failure.or(remembered.err());
    }

    /// The real cookie for `cookie`, which may be provisional.
    pub(super) fn cookie(&self, cookie: Cookie) -> Result<Cookie, Loss> {
        match Notes::provisional_index(cookie) {
            None => Ok(cookie),
            Some(index) => *self.cookies.get(index).ok_or(Loss::Invalid)?,
        }
    }

    /// Replaces the provisional cookies in a sample `record`, or says why the sample is lost.
    #[inline]
    pub(super) fn apply<'a>(&'a self, record: &'a mut [u64]) -> Result<Sample<'a>, Loss> {
        self.failure.map_or(Ok(()), Err)?;
        if !self.cookies.is_empty() {
            self.replace_all(record)?;
        }
        Sample::of(record, &self.named).ok_or(Loss::Invalid)
    }

    /// Replaces the cookies in the user frames, and in the attachments that hold frames.
    fn replace_all(&self, record: &mut [u64]) -> Result<(), Loss> {
        let head = Sample::of(record, &[]).ok_or(Loss::Invalid)?.head;
        let (user, mut rest) = record[2 + head.kernel_frames..].split_at_mut(head.user_frames);
        user.iter_mut().try_for_each(|word| self.replace(word))?;
        while let Some((head, record)) = record::next(&mut rest) {
            match (head.kind(), record) {
                (attachment::LINK, [_, link]) => self.replace(link)?,
                (attachment::LEAF, [_, words @ ..]) => {
                    let mut frames = words.iter_mut().skip(attachment::LEAF_TEXT_WORDS);
                    frames.try_for_each(|word| self.replace(word))?;
                }
                (attachment::CODE, [_, ranges @ ..]) => {
                    let mut frames = ranges.iter_mut().skip(2).step_by(3);
                    frames.try_for_each(|word| self.replace(word))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn replace(&self, word: &mut u64) -> Result<(), Loss> {
        if let Frame::File { cookie, offset } = Frame::of(*word) {
            *word = match self.cookie(cookie)? {
                Cookie::NONE => Frame::Unknown(RuntimeAddress(0)).word(),
                cookie => Frame::File { cookie, offset }.word(),
            };
        }
        Ok(())
    }
}
