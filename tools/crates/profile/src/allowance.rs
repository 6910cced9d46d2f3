// SPDX-License-Identifier: MIT OR Apache-2.0

//! Bounds what a small input can make its reader do.

/// What any input may expand to, in bytes.
const BASE: u64 = 256 << 20;
/// How many further bytes each byte of the input may expand to.
const PER_BYTE: u64 = 1 << 10;

/// How much a reader may still unpack and build, given how much input it has read.
///
/// Compression, and records that refer to each other, let a few kilobytes describe gigabytes. A
/// reader therefore *earns* bytes by reading its input, and *spends* them on what it makes of it.
///
/// # Examples
///
/// ```
/// let mut allowance = oxprof_profile::Allowance::default();
/// assert!(allowance.check(1 << 30).is_err());
/// allowance.earn(1 << 20);
/// assert!(allowance.spend(1 << 30).is_ok());
/// assert!(allowance.spend(1 << 30).is_err());
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance {
    earned: u64,
    spent: u64,
}

impl Allowance {
    /// Notes that `bytes` more of the input have been read.
    pub fn earn(&mut self, bytes: u64) {
        self.earned = self.earned.saturating_add(bytes.saturating_mul(PER_BYTE));
    }

    /// Notes that `bytes` have been used, and leaves it to a later check to fail.
    #[inline]
    pub fn owe(&mut self, bytes: usize) {
        self.spent = self.spent.saturating_add(bytes as u64);
    }

    /// Notes that `bytes` are about to be used. Fails if that is more than is left.
    #[inline]
    pub fn spend(&mut self, bytes: usize) -> Result<(), TooLarge> {
        self.owe(bytes);
        self.check(0)
    }

    /// Fails unless `bytes` are left.
    #[inline]
    pub fn check(&self, bytes: usize) -> Result<(), TooLarge> {
        if self.spent.saturating_add(bytes as u64) > self.earned.saturating_add(BASE) {
            return Err(TooLarge);
        }
        Ok(())
    }
}

/// The error for an input that has used up its [`Allowance`].
#[derive(Clone, Copy, Debug)]
pub struct TooLarge;

impl std::fmt::Display for TooLarge {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            out,
            "the input expands to more than {} MiB plus {PER_BYTE} times its size, so it is \
             probably damaged or forged; record again",
            BASE >> 20
        )
    }
}

impl std::error::Error for TooLarge {}
