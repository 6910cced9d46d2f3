// SPDX-License-Identifier: MIT OR Apache-2.0

//! Calls the demangler in GCC's C++ support library, which `c++filt`, gdb and perf also use.

use super::Bounded;
use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::Write;
use std::panic::{self, AssertUnwindSafe};

type Print = unsafe extern "C-unwind" fn(*const c_char, usize, *mut c_void);

#[link(name = "supc++", kind = "static", modifiers = "-bundle")]
unsafe extern "C-unwind" {
    /// The form of `__cxa_demangle` that allocates nothing, and hands over its result in pieces.
    fn __gcclibcxx_demangle_callback(name: *const c_char, print: Print, to: *mut c_void) -> c_int;
}

/// Appends a piece to `text`. Once that is full, this unwinds out of the demangler, which has no
/// other way to be stopped and holds no resources.
///
/// # Safety
///
/// `piece` must point at `length` bytes, and `text` at a [`Bounded`] that nothing else borrows.
unsafe extern "C-unwind" fn print(piece: *const c_char, length: usize, text: *mut c_void) {
    // SAFETY: The caller guarantees that the bytes are readable.
    let piece = unsafe { std::slice::from_raw_parts(piece.cast(), length) };
    // SAFETY: The caller guarantees that this is a `Bounded`, and lends it to us.
    let text = unsafe { &mut *text.cast::<Bounded>() };
    if text.write_str(&String::from_utf8_lossy(piece)).is_err() {
        panic::resume_unwind(Box::new(()));
    }
}

/// `name` demangled as C++. `None` if it is not understood, or if the result is too long.
pub fn demangle(name: &[u8]) -> Option<String> {
    let (name, mut text) = (CString::new(name).ok()?, Bounded::default());
    let to = (&raw mut text).cast();
    // SAFETY: The name ends in a NUL. The function calls `print` only before it returns, with its
    // own buffer and with `to`, which points at a `Bounded` that we do not use meanwhile.
    let call = || unsafe { __gcclibcxx_demangle_callback(name.as_ptr(), print, to) };
    let status = panic::catch_unwind(AssertUnwindSafe(call)).ok()?;
    (status == 0).then_some(text.0)
}
