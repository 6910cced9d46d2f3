// SPDX-License-Identifier: MIT OR Apache-2.0

//! Knows where the lines of functions that the linker dropped lie on top of real code.
//!
//! The linker leaves such a function's lines in place, at address 0. If it was longer than the
//! headers of a position-independent program, they reach into the code.

use crate::ElfAddress;
use crate::dwarf::Reader;
use anyhow::{Result, ensure};
use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

/// The longest function that is reckoned with. A large program's code starts beyond it, which
/// spares reading all its lines.
const MAX_FUNCTION: u64 = 256 << 10;

pub(crate) struct Dropped<'a> {
    dwarf: Arc<gimli::Dwarf<Reader<'a>>>,
    covered: OnceCell<Vec<Range<u64>>>,
}

impl<'a> Dropped<'a> {
    pub fn new(dwarf: Arc<gimli::Dwarf<Reader<'a>>>) -> Self {
        let covered = OnceCell::new();
        Self { dwarf, covered }
    }

    /// Fails if a look-up of `address` could find a line of a dropped function.
    pub fn check(&self, ElfAddress(address): ElfAddress) -> Result<()> {
        let covered = || self.covered.get_or_init(|| self.scan()).iter();
        ensure!(
            address >= MAX_FUNCTION || !covered().any(|range| range.contains(&address)),
            "it describes a function that the linker dropped; link without --gc-sections"
        );
        Ok(())
    }

    /// Damage is passed over: a look-up that meets it says so.
    fn scan(&self) -> Vec<Range<u64>> {
        let (mut units, mut covered) = (self.dwarf.units(), Vec::new());
        while let Ok(Some(header)) = units.next() {
            let _ = self.scan_unit(header, &mut covered);
        }
        covered
    }

    fn scan_unit(
        &self,
        header: gimli::UnitHeader<Reader<'a>>,
        covered: &mut Vec<Range<u64>>,
    ) -> gimli::Result<()> {
        let mut unit = self.dwarf.unit(header)?;
        let Some(program) = unit.line_program.take() else {
            return Ok(());
        };
        let dropped = program
            .sequences()?
            .1
            .into_iter()
            .filter(|it| it.start == 0);
        let end = dropped.map(|sequence| sequence.end).max().unwrap_or(0);
        // A unit is asked only about the addresses that it claims.
        let mut claimed = self.dwarf.unit_ranges(&unit)?;
        while let Some(range) = claimed.next()? {
            covered.extend((range.begin < end).then(|| range.begin..range.end.min(end)));
        }
        Ok(())
    }
}
