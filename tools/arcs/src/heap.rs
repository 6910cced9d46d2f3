// SPDX-License-Identifier: MIT OR Apache-2.0

//! Our own allocator, because a hook may be called from within the program's.
//!
//! Rust aborts when an ordinary allocation fails, and we must not abort the program. So whatever
//! can be large uses `try_reserve`, and a session begins only if [`has_room`] for the small things.

use crate::sys::{self, ForkLock};
use std::alloc::{GlobalAlloc, Layout};
use std::ptr;

/// Blocks are whole cache lines, so that threads share none.
const SMALLEST: usize = 64;
/// Larger blocks are mappings of their own.
const LARGEST: usize = SMALLEST << (CLASSES - 1);
const CLASSES: usize = 8;
const CHUNK: usize = 1 << 20;
const SPARE: usize = CHUNK / 8;

/// # Invariants
///
/// `next..end` is unused memory. `free[class]` is 0 or an unused block of `SMALLEST << class`
/// bytes, whose first word is the next such.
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

/// Whether a session's small allocations will succeed.
pub fn has_room() -> bool {
    HEAP.0.lock().reserve(SPARE)
}

/// Makes the heap usable after a fork.
///
/// # Safety
///
/// No other thread allocates meanwhile.
pub unsafe fn recover() {
    // SAFETY: As the caller promises.
    unsafe { HEAP.0.recover(Pool::EMPTY) }
}

fn class(layout: Layout) -> Option<usize> {
    let size = layout.size().max(SMALLEST).next_power_of_two();
    (size <= LARGEST && layout.align() <= SMALLEST).then(|| (size / SMALLEST).ilog2() as usize)
}

// SAFETY: By the pool's invariants, each block is unused, large enough and aligned.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(class) = class(layout) else {
            return sys::map_memory(layout.size()).map_or(ptr::null_mut(), |start| start.as_ptr());
        };
        let mut pool = self.0.lock();
        let block = pool.free[class] as *mut usize;
        if !block.is_null() {
            // SAFETY: A free block begins with the next.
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
            // SAFETY: `alloc` mapped it, and the caller is done with it.
            let _ = unsafe { rustix::mm::munmap(block.cast(), layout.size()) };
            return;
        };
        let mut pool = self.0.lock();
        // SAFETY: The caller is done with the block.
        unsafe { block.cast::<usize>().write(pool.free[class]) };
        // INVARIANT: It is of this class, and now begins with the next.
        pool.free[class] = block as usize;
    }
}

/// A collection of `length` copies of `value`, every page of which has been touched.
pub fn filled<T: Clone>(value: T, length: usize) -> Option<Box<[T]>> {
    let mut items = Vec::new();
    items.try_reserve_exact(length).ok()?;
    items.resize(length, value);
    Some(items.into_boxed_slice())
}

/// A copy of `items`.
pub fn copied<T: Copy>(items: &[T]) -> Option<Vec<T>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(items.len()).ok()?;
    copy.extend_from_slice(items);
    Some(copy)
}
