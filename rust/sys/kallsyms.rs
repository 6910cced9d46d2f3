// SPDX-License-Identifier: GPL-2.0

//! Looks up the kernel function that contains an address.
//!
//! The kernel's symbol table covers the kernel image, modules, BPF programs and ftrace trampolines.
//! `kallsyms_lookup()` is not exported to modules, so [`Lookup`] has `sprint_symbol()` format the
//! answer as it would for a backtrace, and parses the text.

use crate::ffi;
use core::ops::Range;
use kernel::prelude::*;

/// The size of the buffer that `sprint_symbol()` needs, in bytes. The name of a symbol and that of
/// its module together are shorter.
pub(crate) const MAX_TEXT: usize = ffi::OPROFILE_KSYM_SYMBOL_LEN as usize;

/// A function in the kernel.
pub(crate) struct Symbol<'a> {
    /// The addresses that the function occupies.
    pub(crate) range: Range<u64>,
    /// The function's name, which is empty if the kernel knows no function at the address.
    pub(crate) name: &'a [u8],
    /// The name of the function's module, which is empty if the function is not in a module.
    pub(crate) module: &'a [u8],
}

impl<'a> Symbol<'a> {
    /// Parses what `sprint_symbol()` wrote for `address`: `name+0xOFFSET/0xSIZE`, and then
    /// ` [module]` if there is a module. Returns `None` for the bare number of an unknown address.
    fn parse(text: &'a str, address: u64) -> Option<Self> {
        let (function, module) = text.split_once(" [").unwrap_or((text, "]"));
        let (name, place) = function.rsplit_once("+0x")?;
        let (offset, size) = place.split_once("/0x")?;
        let start = address.checked_sub(u64::from_str_radix(offset, 16).ok()?)?;
        let range = start..start.checked_add(u64::from_str_radix(size, 16).ok()?)?;
        range.contains(&address).then_some(Self {
            range,
            name: name.as_bytes(),
            module: module.strip_suffix(']')?.as_bytes(),
        })
    }
}

/// A buffer for looking up one symbol at a time.
///
/// The buffer is allocated in advance, because it is large for the stack of an interrupt.
pub(crate) struct Lookup(KBox<[u8; MAX_TEXT]>);

impl Lookup {
    /// Allocates the buffer. Must be called in process context.
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(KBox::zeroed(GFP_KERNEL)?))
    }

    /// Returns the function that is at `address` now, or a nameless symbol of one byte if the
    /// kernel knows none.
    ///
    /// May be called in any context, including NMIs, but takes thousands of instructions.
    pub(crate) fn symbol(&mut self, address: u64) -> Symbol<'_> {
        // SAFETY: The function writes at most `KSYM_SYMBOL_LEN` bytes, which is the size of the
        // buffer, and does not dereference `address`. It takes no lock but the RCU read lock, so it
        // is safe in any context.
        let len = unsafe { ffi::sprint_symbol(self.0.as_mut_ptr(), address as usize) };
        let text = self.0.get(..len as usize).unwrap_or_default();
        let symbol = core::str::from_utf8(text).ok();
        symbol
            .and_then(|text| Symbol::parse(text, address))
            .unwrap_or(Symbol {
                range: address..address.saturating_add(1),
                name: &[],
                module: &[],
            })
    }
}

/// Returns whether `address` lies in the areas where the kernel puts modules and generated code,
/// such as BPF programs. May be called in any context, including NMIs.
#[inline]
pub(crate) fn is_module_or_generated(address: u64) -> bool {
    // SAFETY: The function compares the pointer with the bounds of those areas and never
    // dereferences it, so any value is allowed.
    unsafe { ffi::is_vmalloc_or_module_addr(address as usize as *const c_void) != 0 }
}

/// An address in the code of the kernel's image.
pub(crate) fn in_image() -> u64 {
    (ffi::sprint_symbol as *const ()).addr() as u64
}

/// The `N` bytes of the kernel's code that end at `address`. Those that cannot be read are 0.
pub(crate) fn code_before<const N: usize>(address: u64) -> [u8; N] {
    let (mut bytes, from) = ([0; N], (address as usize).wrapping_sub(N) as *const _);
    // SAFETY: `bytes` has room, and the function copes with any address in any context.
    unsafe { ffi::copy_from_kernel_nofault(bytes.as_mut_ptr().cast(), from, N) };
    bytes
}
