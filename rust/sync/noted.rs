// SPDX-License-Identifier: GPL-2.0

//! The worker's side of a sample's notes: what its stand-ins turned out to be, and which of its
//! kernel frames have been named already.

use crate::abi::{self, attachment, Frame, Head, Loss};
use crate::record;
use crate::sampler::notes::{FIRST_STAND_IN, MAX_FILES, MAX_SYMBOLS};
use core::ops::Range;
use kernel::prelude::*;

pub(super) struct Noted {
    /// By stand-in, which a sample hands out in order.
    cookies: KVec<Result<u32, Loss>>,
    named: KVec<Range<u64>>,
    /// Why the sample cannot be delivered, whatever its frames are.
    failure: Option<Loss>,
}

impl Noted {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            cookies: KVec::with_capacity(MAX_FILES, GFP_KERNEL)?,
            named: KVec::with_capacity(MAX_SYMBOLS, GFP_KERNEL)?,
            failure: None,
        })
    }

    pub(super) fn clear(&mut self) {
        self.cookies.clear();
        self.named.clear();
        self.failure = None;
    }

    pub(super) fn file(&mut self, stand_in: u32, cookie: Result<u32, Loss>) {
        let in_order = stand_in.wrapping_sub(FIRST_STAND_IN) as usize == self.cookies.len();
        if !in_order || self.cookies.push_within_capacity(cookie).is_err() {
            self.failure = Some(Loss::Invalid);
        }
    }

    /// Takes a symbol record, and whether it was `sent` to the reader.
    pub(super) fn symbol(&mut self, record: &[u64], sent: Result<(), Loss>) {
        let noted = sent.and_then(|()| {
            let [_, start, size] = *record.first_chunk().ok_or(Loss::Invalid)?;
            let range = start..start.saturating_add(size);
            self.named
                .push_within_capacity(range)
                .map_err(|_| Loss::Invalid)
        });
        self.failure = self.failure.or(noted.err());
    }

    #[inline]
    pub(super) fn names(&self, address: u64) -> bool {
        self.named.iter().any(|range| range.contains(&address))
    }

    /// `cookie`, or what it stands in for.
    pub(super) fn cookie(&self, cookie: u32) -> Result<u32, Loss> {
        match cookie.checked_sub(FIRST_STAND_IN) {
            None => Ok(cookie),
            Some(index) => *self
                .cookies
                .get(index as usize)
                .unwrap_or(&Err(Loss::Invalid)),
        }
    }

    fn replace(&self, word: &mut u64) -> Result<(), Loss> {
        if let Frame::File { cookie, offset } = Frame::of(*word) {
            let cookie = self.cookie(cookie)?;
            *word = Frame::File { cookie, offset }.word();
        }
        Ok(())
    }

    /// Replaces the stand-ins in a sample record.
    pub(super) fn apply(&self, sample: &mut [u64]) -> Result<(), Loss> {
        if self.cookies.is_empty() || self.failure.is_some() {
            return self.failure.map_or(Ok(()), Err);
        }
        let head = abi::Sample::of(Head(*sample.first().ok_or(Loss::Invalid)?));
        let rest = sample
            .get_mut(2 + head.kernel_frames..)
            .ok_or(Loss::Invalid)?;
        let (user, mut rest) = rest
            .split_at_mut_checked(head.user_frames)
            .ok_or(Loss::Invalid)?;
        user.iter_mut().try_for_each(|word| self.replace(word))?;
        while let Some((head, record)) = record::next(&mut rest) {
            match (head.kind(), record) {
                (attachment::LINK, [_, link]) => self.replace(link)?,
                (attachment::CODE, [_, ranges @ ..]) => {
                    let mut frames = ranges.iter_mut().skip(2).step_by(3);
                    frames.try_for_each(|word| self.replace(word))?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
