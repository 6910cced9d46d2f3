// SPDX-License-Identifier: MIT OR Apache-2.0

//! The library's own allocator. A hook cannot use `malloc`, because `malloc` may be what called it.
//!
//! Rust aborts when an ordinary allocation fails, and the library must never abort the program. So
//! whatever can be large uses `try_reserve`, and the slow path begins only if the heap [`has_room`]
//! for its small allocations.

use crate::sys::{self, ForkLock};
use std::alloc::{GlobalAlloc, Layout};
use std::ptr;

/// The smallest block is a cache line, so that no two threads share a line.
const SMALLEST: usize = 64;
/// The largest block that comes from the pool. Anything larger gets a mapping of its own.
const LARGEST: usize = SMALLEST << (CLASSES - 1);
/// How many block sizes there are. Each is twice the one before.
const CLASSES: usize = 8;
/// How much memory the pool maps at a time.
const CHUNK: usize = 1 << 20;
/// How much is enough for the small allocations of one slow path.
const SPARE: usize = CHUNK / 8;

/// The unused memory: the rest of the newest chunk, and a list of freed blocks for each size.
///
/// # Invariants
///
/// `next..end` is unused memory. `free[class]` is 0 or the address of an unused block of `SMALLEST
/// << class` bytes, whose first word continues the list in the same way.
struct Pool {
    next: usize,
    end: usize,
    free: [usize; CLASSES],
}

impl Pool {
    const EMPTY: Self = Self {
        next: 0,
        end: 0,
        free: [0; CLASSES],
    };

    /// Makes sure that `next..end` has `bytes` bytes, and returns whether that worked.
    fn reserve(&mut self, bytes: usize) -> bool {
        if self.end - self.next < bytes {
            let Some(chunk) = sys::map_memory(CHUNK) else {
                return false;
            };
            // INVARIANT: The chunk is new.
            self.next = chunk.as_ptr() as usize;
            self.end = self.next + CHUNK;
        }
        true
    }
}

struct Heap(ForkLock<Pool>);

#[global_allocator]
static HEAP: Heap = Heap(ForkLock::new(Pool::EMPTY));

/// Whether the small allocations of one slow path will succeed.
pub fn has_room() -> bool {
    HEAP.0.lock().reserve(SPARE)
}

/// Makes the heap usable in the child of a fork.
///
/// # Safety
///
/// No other thread allocates or frees meanwhile.
pub unsafe fn recover() {
    // SAFETY: The lock is taken only to allocate or free, which the caller rules out.
    unsafe { HEAP.0.recover(Pool::EMPTY) }
}

/// The index of the block size for `layout`, or `None` if `layout` needs a mapping of its own.
fn class(layout: Layout) -> Option<usize> {
    let size = layout.size().max(SMALLEST).next_power_of_two();
    (size <= LARGEST && layout.align() <= SMALLEST).then(|| (size / SMALLEST).ilog2() as usize)
}

// SAFETY: By the pool's invariants each block is unused, and `class` picks one that is large
// enough. Blocks are aligned to `SMALLEST` and mappings to a page, which no type in the library
// exceeds.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(class) = class(layout) else {
            return sys::map_memory(layout.size()).map_or(ptr::null_mut(), |start| start.as_ptr());
        };
        let mut pool = self.0.lock();
        let block = pool.free[class] as *mut usize;
        if !block.is_null() {
            // SAFETY: By the pool's invariant, this is a free block whose first word continues the
            // list.
            pool.free[class] = unsafe { block.read() };
            return block.cast();
        }
        if !pool.reserve(SMALLEST << class) {
            return ptr::null_mut();
        }
        let block = pool.next;
        pool.next += SMALLEST << class;
        block as *mut u8
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let Some(class) = class(layout) else {
            // SAFETY: For this layout `alloc` made a mapping of this size, and the caller is done
            // with it.
            let _ = unsafe { rustix::mm::munmap(block.cast(), layout.size()) };
            return;
        };
        let mut pool = self.0.lock();
        // SAFETY: The caller is done with the block, which is aligned and larger than a word.
        unsafe { block.cast::<usize>().write(pool.free[class]) };
        // INVARIANT: The block is of this class, and its first word continues the list.
        pool.free[class] = block as usize;
    }
}

/// `length` copies of `value`, or `None` if there is no memory.
///
/// Every page is written here, so that the fast path causes no page fault that would be charged to
/// the program.
pub fn filled<T: Clone>(value: T, length: usize) -> Option<Box<[T]>> {
    let mut items = Vec::new();
    items.try_reserve_exact(length).ok()?;
    items.resize(length, value);
    Some(items.into_boxed_slice())
}

/// A copy of `items`, or `None` if there is no memory.
pub fn copied<T: Copy>(items: &[T]) -> Option<Vec<T>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(items.len()).ok()?;
    copy.extend_from_slice(items);
    Some(copy)
}
