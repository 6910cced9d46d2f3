// SPDX-License-Identifier: GPL-2.0

//! Names the code that the kernel generates, such as BPF programs, during the interrupt.
//!
//! The worker names all other kernel code later, which is safe because a module's unloading waits
//! for the worker. Generated code is freed without any notification and its address is soon
//! reused, so a later look-up could give a wrong name.
//!
//! Looking up an address in a module visits each of that module's symbols, of which there can be 50,000.
//! An interrupt must not do that, so [`OrdinaryCode`] knows in advance where the modules are.

use crate::channel::Notes;
use crate::sys::kallsyms::{self, Lookup, Symbol};
use crate::sys::modules::{Module, ModuleStep};
use crate::sys::shared::{words, Words};
use core::ops::Range;
use kernel::page::{PAGE_SHIFT, PAGE_SIZE};
use kernel::prelude::*;
use kernel::sync::{new_mutex, Mutex};

/// How many pages a module can lie from the kernel's image. Its calls into that must reach.
const REACH: u64 = (2 << 30) >> PAGE_SHIFT;

fn is_generated(symbol: &Symbol<'_>) -> bool {
    // Programs, their CFI preambles, and the trampolines of tracing, XDP and `struct_ops`.
    let prefixes: [&[u8]; 5] = [
        b"bpf_prog_",
        b"__cfi_bpf_",
        b"bpf_trampoline_",
        b"bpf_dispatcher_",
        b"bpf__",
    ];
    symbol.name.is_empty()
        || symbol.module.starts_with(b"__builtin__")
        || prefixes
            .iter()
            .any(|prefix| symbol.name.starts_with(prefix))
}

/// The pages that hold the code of modules or of the kernel's image.
///
/// A page that is missing here costs only time. One that has been freed must not stay.
pub(crate) struct OrdinaryCode {
    /// A bit for each page, from `first` on.
    bits: Words,
    first: u64,
    /// Keeps a module that is being unloaded from being added afterwards.
    changing: Pin<KBox<Mutex<()>>>,
}

impl OrdinaryCode {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            bits: words(2 * REACH as usize / 64)?,
            first: (kallsyms::in_image() >> PAGE_SHIFT).saturating_sub(REACH),
            changing: KBox::pin_init(new_mutex!(()), GFP_KERNEL)?,
        })
    }

    /// Adds the code that exists now. [`Self::module`] must be told of each step from before this call on.
    pub(crate) fn add_existing(&self) -> Result {
        let _changing = self.changing.lock();
        Module::for_each(|module| self.set(module.code(), true));
        // On arm64 the image lies among the modules. Its bounds are not exported, but all that lies between
        // two of its symbols belongs to it.
        let inside = kallsyms::in_image();
        if kallsyms::is_module_or_generated(inside) {
            let mut lookup = Lookup::new()?;
            let mut is_inside = |address| {
                let symbol = (!self.has(address)).then(|| lookup.symbol(address));
                symbol.is_some_and(|it| it.module.is_empty() && !is_generated(&it))
            };
            let [start, last] = [-1i64, 1].map(|direction| {
                let steps = (PAGE_SHIFT..28).rev().map(|bits| direction << bits);
                steps.fold(inside, |known, step| {
                    let next = known.wrapping_add_signed(step);
                    if is_inside(next) {
                        next
                    } else {
                        known
                    }
                })
            });
            self.set(start..last + 1, true);
        }
        Ok(())
    }

    pub(crate) fn module(&self, step: ModuleStep, module: &Module) {
        let _changing = self.changing.lock();
        self.set(module.code(), step != ModuleStep::Unloading);
        self.set(module.initialisation_code(), step == ModuleStep::Loaded);
    }

    fn set(&self, addresses: Range<u64>, is_ordinary: bool) {
        for page in addresses.start >> PAGE_SHIFT..addresses.end.div_ceil(PAGE_SIZE as u64) {
            let index = page.wrapping_sub(self.first) as usize;
            if let Some(word) = self.bits.get(index / 64) {
                word.store(
                    (word.load() & !(1 << (index % 64))) | (u64::from(is_ordinary) << (index % 64)),
                );
            }
        }
    }

    #[inline(always)]
    fn has(&self, address: u64) -> bool {
        let index = (address >> PAGE_SHIFT).wrapping_sub(self.first) as usize;
        (self.bits.get(index / 64)).is_some_and(|word| (word.load() >> (index % 64)) & 1 != 0)
    }

    /// Adds the symbol at `address` to `notes` if it is generated code. Returns false if the notes had no
    /// room.
    #[inline]
    pub(super) fn note(&self, address: u64, lookup: &mut Lookup, notes: &mut Notes) -> bool {
        !kallsyms::is_module_or_generated(address)
            || self.has(address)
            || look_up(address, lookup, notes)
    }
}

#[inline(never)]
fn look_up(address: u64, lookup: &mut Lookup, notes: &mut Notes) -> bool {
    let symbol = lookup.symbol(address);
    !is_generated(&symbol) || notes.symbol(&symbol)
}
