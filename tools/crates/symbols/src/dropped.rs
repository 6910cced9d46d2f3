// SPDX-License-Identifier: MIT OR Apache-2.0

//! Guards against the lines of functions that the linker dropped.
//!
//! `--gc-sections` removes an unused function but leaves its lines in the DWARF, at address 0. A
//! position-independent program has its headers at address 0 and its code soon after. So the lines
//! of a long dropped function overlap real code, and a look-up there could give a wrong line.

use crate::ElfAddress;
use crate::dwarf::Reader;
use anyhow::{Result, ensure};
use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

/// No dropped function is assumed to be longer than this. A large program's code starts beyond this
/// address, so its line tables need not all be read.
const MAX_FUNCTION: u64 = 256 << 10;

/// The addresses that the lines of dropped functions cover, which are found on first use.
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

    /// Finds the covered addresses. A damaged unit is skipped here, because a look-up in that unit
    /// reports the damage.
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
        let (_, sequences) = program.sequences()?;
        let dropped = sequences.iter().filter(|it| it.start == 0);
        let end = dropped.map(|sequence| sequence.end).max().unwrap_or(0);
        // A look-up consults a unit only for the addresses that the unit claims.
        let mut claimed = self.dwarf.unit_ranges(&unit)?;
        while let Some(range) = claimed.next()? {
            covered.extend((range.begin < end).then(|| range.begin..range.end.min(end)));
        }
        Ok(())
    }
}
