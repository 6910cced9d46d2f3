// SPDX-License-Identifier: GPL-2.0

//! The names of kernel code.

use crate::ffi;
use core::ops::Range;
use kernel::prelude::*;

/// The longest that a symbol's name and its module's can be together, in bytes.
pub(crate) const MAX_TEXT: usize = ffi::OPROFILE_KSYM_SYMBOL_LEN as usize;

/// A function in the kernel.
pub(crate) struct Symbol<'a> {
    pub(crate) range: Range<u64>,
    /// Empty if the kernel knows no function there.
    pub(crate) name: &'a [u8],
    /// Empty unless it is in a module.
    pub(crate) module: &'a [u8],
}

impl<'a> Symbol<'a> {
    /// Parses `name+0xOFFSET/0xSIZE`, which ` [module]` may follow.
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

/// Room for the name of one symbol.
pub(crate) struct Lookup(KBox<[u8; MAX_TEXT]>);

impl Lookup {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(KBox::zeroed(GFP_KERNEL)?))
    }

    /// The function at `address` now. Any context; it takes thousands of instructions.
    pub(crate) fn symbol(&mut self, address: u64) -> Symbol<'_> {
        // SAFETY: The buffer has `KSYM_SYMBOL_LEN` bytes. The look-up relies on RCU alone, as
        // backtraces from NMIs need it to.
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

/// Whether `address` lies where modules and generated code are put.
#[inline]
pub(crate) fn may_be_loaded(address: u64) -> bool {
    // SAFETY: It only compares the address.
    unsafe { ffi::is_vmalloc_or_module_addr(address as usize as *const c_void) != 0 }
}
