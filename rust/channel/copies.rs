// SPDX-License-Identifier: GPL-2.0

//! Makes stack copies give way to samples in a buffer that is filling up.
//!
//! A copy can be a thousand times as large as the rest of its sample. Without a limit, a few dozen
//! would fill a ring or the event buffer, and the samples after them would be lost. So copies get
//! shorter as a buffer fills, and stop while a quarter of it is still free. A stack that reaches
//! beyond its copy is marked as cut.

use crate::abi::{self, attachment, kind, registers, Head, StackEnd};

/// A copy that may not have this many words is not worth its fixed parts.
pub(crate) const MIN_WORDS: usize = 64;

/// The words of a stack attachment that come before the copy.
const STACK_HEAD_WORDS: usize = 4;

/// The most words that a copy may take in a buffer of `size` words, of which `free` are free.
#[inline(always)]
pub(crate) fn allowance(free: usize, size: usize) -> usize {
    free.saturating_sub(size / 4) / 8
}

/// Shortens the stack copy in the sample `record` to `allowed` words, or removes it if those are too
/// few. Returns what is left of the record.
#[inline(never)]
pub(crate) fn trim(record: &mut [u64], allowed: usize) -> &mut [u64] {
    let mut sample = abi::Sample::of(Head(record[0]));
    let mut from = 2 + sample.kernel_frames + sample.user_frames;
    let mut len = from.min(record.len());
    while let Some(head) = record.get(from).map(|&word| Head(word)) {
        let words = head.words().clamp(1, record.len() - from);
        let kept = match head.kind() {
            attachment::REGISTERS if allowed < MIN_WORDS => {
                if head.detail() & registers::REPEAT == 0 {
                    sample.end = StackEnd::CopyExhausted as u8;
                }
                0
            }
            attachment::STACK..=attachment::TEXT | attachment::OTHER_STACK
                if allowed < MIN_WORDS =>
            {
                0
            }
            attachment::STACK | attachment::OTHER_STACK => words.min(STACK_HEAD_WORDS + allowed),
            _ => words,
        };
        record[from] = Head::new(head.kind(), kept, head.detail()).0;
        record.copy_within(from..from + kept, len);
        (from, len) = (from + words, len + kept);
    }
    record[0] = Head::new(kind::SAMPLE, len, sample.detail()).0;
    &mut record[..len]
}
