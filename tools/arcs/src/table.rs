// SPDX-License-Identifier: MIT OR Apache-2.0

//! The arc table: the file that holds a process's counts, in the format of [`layout`].
//!
//! The file is mapped in pieces that are never unmapped, so references to its records are
//! `'static`. No descriptor stays open, because the program might close or reuse it. To grow, the
//! file is opened again by name.

use crate::layout::{self, CELL, HEADER_CELLS, Header, kind};
use crate::sys;
use bytemuck::Zeroable;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};

/// The size of a new table, which is a multiple of every page size.
const FIRST_PIECE: usize = 64 << 10;
/// The table doubles when it is full, but grows by no more than this unless one text needs more.
const LARGEST_PIECE: usize = 16 << 20;

/// A 64-bit field of a record, or of other state that a signal handler may look at.
///
/// A word has one writer at a time, so its updates need no locked instruction. The exception is
/// [`Self::add_shared`].
#[derive(Default)]
#[repr(transparent)]
pub struct Word(AtomicU64);

// SAFETY: A `Word` is an `AtomicU64`, for which zero is a valid value.
unsafe impl Zeroable for Word {}

impl Word {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: impl Into<u64>) {
        self.0.store(value.into(), Ordering::Relaxed);
    }

    /// Sets the word so that a reader who sees the new value also sees everything written before.
    pub fn publish(&self, value: u64) {
        self.0.store(value, Ordering::Release);
    }

    #[inline(always)]
    pub fn add(&self, value: u64) {
        self.set(self.get().wrapping_add(value));
    }

    /// Returns the value, and sets the word to zero.
    pub fn take(&self) -> u64 {
        let value = self.get();
        self.set(0u64);
        value
    }

    /// Adds to a word that other threads may be adding to.
    pub fn add_shared(&self, value: u64) {
        self.0.fetch_add(value, Ordering::Relaxed);
    }
}

/// Stores a [`moment`](oxprof_counter::moment) in two words of the header.
pub fn stamp(words: &[Word; 2], (ticks, time): (u64, u64)) {
    words[0].set(ticks);
    words[1].set(time);
}

/// Packs two cell numbers into one word.
#[inline(always)]
pub fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | (u64::from(high) << 32)
}

/// A run of unused cells of the table, from which records are cut.
///
/// # Invariants
///
/// `count` cells of zeros begin at `address`, and the first of them has the cell number `number`.
/// The cells stay mapped, and nothing else refers to them.
#[derive(Default)]
pub struct Cells {
    address: usize,
    number: u32,
    count: usize,
}

impl Cells {
    /// Takes the first `count` cells, if there are so many.
    fn split(&mut self, count: usize) -> Option<Self> {
        let part = Self { count, ..*self };
        // INVARIANT: The two parts do not overlap.
        self.count = self.count.checked_sub(count)?;
        self.address += count * CELL;
        self.number += count as u32;
        Some(part)
    }

    /// Takes cells for a record of zeros, and returns the record with its cell number.
    pub fn record<T: Zeroable + Sync>(&mut self) -> Option<(&'static T, u32)> {
        let cells = self.split(size_of::<T>().div_ceil(CELL))?;
        // SAFETY: By the invariant the cells stay mapped and belong to nothing else. They are
        // aligned to 64 bytes, and zeros are a valid `T`.
        Some((unsafe { &*(cells.address as *const T) }, cells.number))
    }
}

/// The writer's side of a table. It hands out cells, and grows the file when they run out.
pub struct TableFile {
    pub header: &'static Header<Word>,
    path: Vec<u8>,
    /// Shows whether `path` still leads to this file.
    inode: u64,
    unused: Cells,
}

impl TableFile {
    /// Makes a table in `directory`, under a name that no file has.
    pub fn create(directory: &[u8]) -> Result<Self, Errno> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::CREATE | OFlags::EXCL;
        let mut name = format!("/{}{}", layout::NAME_PREFIX, sys::pid());
        let stem = name.len();
        let mut tries = 0;
        let (file, path) = loop {
            let path = [directory, name.as_bytes()].concat();
            match fs::openat(fs::CWD, &path[..], flags, Mode::RUSR | Mode::WUSR) {
                Err(Errno::EXIST) => tries += 1,
                file => break (file?, path),
            }
            name = format!("{}.{tries}", &name[..stem]);
        };
        let inode = fs::fstat(&file)?.st_ino;
        let mut unused = map_piece(&file, 0, FIRST_PIECE).inspect_err(|_| {
            let _ = fs::unlinkat(fs::CWD, &path[..], fs::AtFlags::empty());
        })?;
        let cells = unused.split(HEADER_CELLS);
        let header = cells.and_then(|mut cells| cells.record::<Header<Word>>());
        let (header, _) = header.ok_or(Errno::NOMEM)?;
        header.bytes.set(FIRST_PIECE as u64);
        Ok(Self {
            header,
            path,
            inode,
            unused,
        })
    }

    /// Takes `count` unused cells, after growing the file if need be.
    pub fn cells(&mut self, count: usize) -> Option<Cells> {
        if self.unused.count < count {
            let size = self.header.bytes.get() as usize;
            let more = size
                .min(LARGEST_PIECE)
                .max((count * CELL).next_multiple_of(FIRST_PIECE));
            let flags = OFlags::RDWR | OFlags::CLOEXEC;
            let file = fs::openat(fs::CWD, &self.path[..], flags, Mode::empty()).ok()?;
            if fs::fstat(&file).ok()?.st_ino != self.inode {
                return None;
            }
            self.unused = map_piece(&file, size, more).ok()?;
            self.header.bytes.set((size + more) as u64);
        }
        self.unused.split(count)
    }

    /// Adds a record of zeros, and returns the record with its cell number.
    pub fn record<T: Zeroable + Sync>(&mut self) -> Option<(&'static T, u32)> {
        self.cells(size_of::<T>().div_ceil(CELL))?.record()
    }

    /// Stores a text and returns its cell number, which is 0 for an empty text.
    pub fn text(&mut self, text: &[u8]) -> Option<u32> {
        if text.is_empty() {
            return Some(0);
        }
        let mut cells = self.cells((size_of::<[Word; 2]>() + text.len()).div_ceil(CELL))?;
        let bytes = (cells.address + size_of::<[Word; 2]>()) as *mut u8;
        let ([kind, length], number) = cells.record::<[Word; 2]>()?;
        length.set(text.len() as u64);
        // Other records get their kind last. A text gets its kind first, so that a reader never
        // takes its bytes for records.
        kind.publish(kind::TEXT);
        std::sync::atomic::fence(Ordering::Release);
        // SAFETY: The cells were sized for the two words and the text, and nothing else refers to
        // them.
        unsafe { bytes.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Some(number)
    }
}

/// Appends `bytes` of zeros at `offset` and maps them.
fn map_piece(file: &OwnedFd, offset: usize, bytes: usize) -> Result<Cells, Errno> {
    static ZEROS: [u8; 16 << 10] = [0; 16 << 10];
    let end = offset + bytes;
    // Passing the limit would send the program SIGXFSZ.
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    if end > layout::MAX_BYTES || end as u64 > limit {
        return Err(Errno::FBIG);
    }
    // The zeros are written out, so that a full disk gives an error here and not a SIGBUS later.
    let mut written = offset;
    while written < end {
        let zeros = &ZEROS[..ZEROS.len().min(end - written)];
        written += rustix::io::pwrite(file, zeros, written as u64)?;
    }
    let start = sys::map_file(file, offset..end, true)?;
    // INVARIANT: Written and mapped just above.
    Ok(Cells {
        address: start as usize,
        number: (offset / CELL) as u32,
        count: bytes / CELL,
    })
}
