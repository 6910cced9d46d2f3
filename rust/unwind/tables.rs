// SPDX-License-Identifier: GPL-2.0

//! The unwind tables that the reader has loaded, by cookie.
//!
//! A table is checked once when it is loaded. It is neither changed nor freed before the stream is
//! closed, so an interrupt can use it without a lock.

use super::rule::{self, Row, MAX_ROWS};
use super::MACHINE;
use crate::abi::{limit, Cookie};
use crate::ffi;
use crate::sys::machine;
use crate::sys::shared::{large, Word};
use crate::sys::task::Process;
use core::mem::offset_of;
use core::slice::from_raw_parts_mut;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex, SetOnce};
use kernel::uaccess::{UserSlice, UserSliceReader};

/// The slots of the hash table. At least half of them stay empty, so a search soon ends.
const SLOTS: usize = 2 * limit::MAX_TABLES;

/// The tables together may take one part in this many of the machine's memory.
const MEMORY_SHARE: u64 = 16;

/// How many programs can be trusted at once. One that is displaced has its stacks copied again,
/// until the reader repeats its request.
const TRUSTED_BITS: u32 = 12;

struct LoadedTable {
    cookie: Cookie,
    rows: KVVec<Row>,
}

/// How many more tables and rows may be added.
struct Room {
    tables: usize,
    rows: usize,
}

/// The tables of one open stream, in a hash table with linear probing.
#[pin_data]
pub(crate) struct Tables {
    /// A table goes into the first empty slot at or after the hash of its cookie.
    slots: KVVec<SetOnce<LoadedTable>>,
    /// A direct-mapped set of the programs whose generated code keeps frame pointers.
    trusted: KVVec<Word>,
    /// This lock is held while a table is copied in, so it nests outside the caller's `mmap_lock`.
    #[pin]
    room: Mutex<Room>,
}

impl Tables {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let mut slots = KVVec::with_capacity(SLOTS, large())?;
        for _ in 0..SLOTS {
            slots.push(SetOnce::new(), large())?;
        }
        let mut trusted = KVVec::with_capacity(1 << TRUSTED_BITS, large())?;
        for _ in 0..1 << TRUSTED_BITS {
            trusted.push(Word::new(0), large())?;
        }
        let bytes = limit::MAX_TABLE_BYTES.min(machine::memory() / MEMORY_SHARE);
        let room = Room {
            tables: limit::MAX_TABLES,
            rows: bytes as usize / size_of::<Row>(),
        };
        Arc::pin_init(
            pin_init!(Self { slots, trusted, room <- new_mutex!(room) }),
            GFP_KERNEL,
        )
    }

    /// The slot that has the table of `cookie`, or would get it.
    fn slot(&self, cookie: Cookie) -> Option<&SetOnce<LoadedTable>> {
        let first = cookie.0.wrapping_mul(0x9e37_79b9) as usize >> 16;
        (first..first + SLOTS)
            .filter_map(|index| self.slots.get(index % SLOTS))
            .find(|slot| slot.as_ref().is_none_or(|table| table.cookie == cookie))
    }

    /// The table of `cookie`. It may be called in any context.
    pub(crate) fn get(&self, cookie: Cookie) -> Option<&[Row]> {
        let table = self.slot(cookie)?.as_ref()?;
        // The search may have ended at an empty slot, which another cookie's table has just filled.
        (table.cookie == cookie).then_some(&table.rows)
    }

    /// The place in `trusted` of the program with this pid, start time and exec count, and the hash
    /// that stands for it there.
    #[inline]
    fn trust_slot(&self, program: [u64; 3]) -> Option<(&Word, u64)> {
        let mix = |hash: u64, word: u64| {
            (hash.rotate_left(32) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let hash = program.into_iter().fold(0, mix);
        let slot = self
            .trusted
            .get((hash >> (u64::BITS - TRUSTED_BITS)) as usize)?;
        Some((slot, hash | 1))
    }

    /// Whether the generated code of `process` keeps frame pointers. It may be called in any context.
    pub(crate) fn trusts(&self, process: &Process) -> bool {
        let slot = self.trust_slot([process.pid.into(), process.start_time, process.exec_count]);
        slot.is_some_and(|(slot, hash)| slot.load() == hash)
    }

    /// Serves the [`TRUST_FRAMES`](crate::abi::ioctl::TRUST_FRAMES) at `request`.
    pub(crate) fn trust(&self, request: UserPtr) -> Result {
        let mut program = [0u64; 3];
        let mut reader = UserSlice::new(request, size_of_val(&program)).reader();
        reader.read_slice(program.as_mut_bytes())?;
        let (slot, hash) = self.trust_slot(program).ok_or(EINVAL)?;
        slot.store(hash);
        Ok(())
    }

    /// Adds the table at `request`, which is laid out as [`LOAD_TABLE`] says.
    ///
    /// [`LOAD_TABLE`]: crate::abi::ioctl::LOAD_TABLE
    pub(crate) fn load(&self, request: UserPtr) -> Result {
        let mut head = [0u64; 2];
        let reader = |at, bytes| UserSlice::new(request.wrapping_byte_add(at), bytes).reader();
        reader(0, size_of_val(&head)).read_slice(head.as_mut_bytes())?;
        let (cookie, len) = (Cookie(head[0].try_into()?), usize::try_from(head[1])?);
        let is_file = (Cookie::FIRST..=Cookie::LAST).contains(&cookie);
        if !(is_file || matches!(cookie, Cookie::VDSO | Cookie::VDSO32)) || len > MAX_ROWS {
            return Err(EINVAL);
        }

        let mut room = self.room.lock();
        if self.get(cookie).is_some() {
            return Err(EEXIST);
        }
        if room.tables == 0 || room.rows < len {
            return Err(ENOSPC);
        }
        let rows = read_rows(reader(size_of_val(&head), len * size_of::<Row>()), len)?;
        if !rule::is_table(MACHINE, &rows) {
            return Err(EINVAL);
        }
        let slot = self.slot(cookie).ok_or(ENOSPC)?;
        slot.populate(LoadedTable { cookie, rows });
        room.tables -= 1;
        room.rows -= len;
        Ok(())
    }
}

static_assert!(size_of::<Row>() == size_of::<[u64; 2]>());
static_assert!(size_of::<Row>() == size_of::<ffi::oprofile_unwind_row>());

// The two words of a row, which `Row::of` decodes, have the layout of the type itself.
static_assert!(cfg!(target_endian = "little"));
static_assert!(offset_of!(Row, rule.offset) == 4 && offset_of!(Row, rule.link) == 8);
static_assert!(offset_of!(Row, rule.slots) == 12 && offset_of!(Row, rule.form) == 15);

/// Copies `len` rows from user space.
fn read_rows(mut from: UserSliceReader, len: usize) -> Result<KVVec<Row>> {
    let mut rows = KVVec::<Row>::with_capacity(len, large())?;
    let room = &mut rows.spare_capacity_mut()[..len];
    // SAFETY: The bytes are those of `room`, and like it they may be uninitialised.
    let bytes = unsafe { from_raw_parts_mut(room.as_mut_ptr().cast(), size_of_val(room)) };
    from.read_raw(bytes)?;
    // SAFETY: `read_raw` has initialised that many rows. A row holds only integers, so any bytes are
    // valid for it.
    unsafe { rows.inc_len(len) };
    Ok(rows)
}
