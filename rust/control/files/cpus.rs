// SPDX-License-Identifier: GPL-2.0

//! The file `cpus`, which holds the list of the CPUs that may be sampled.

use super::number::check_open;
use crate::control::driver::Driver;
use crate::sys::cpus::CpuSet;
use crate::sys::node::Node;
use kernel::fs::file::{LocalFile, Offset};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::uaccess::{UserSliceReader, UserSliceWriter};

/// The longest write that is accepted, in bytes. A list that names 8,192 CPUs one by one is shorter.
const MAX_WRITE: usize = 1 << 16;

pub(super) struct ChosenCpus(pub(super) Arc<Driver>);

#[vtable]
impl Node for ChosenCpus {
    type Open = ();

    fn open(&self, writing: bool) -> Result {
        check_open(writing)
    }

    fn read(
        &self,
        (): (),
        _: &LocalFile,
        to: &mut UserSliceWriter,
        offset: &mut Offset,
    ) -> Result<usize> {
        to.write_slice_file(&self.0.cpus()?, offset)
    }

    fn write(&self, from: &mut UserSliceReader, offset: Offset) -> Result {
        let len = from.len();
        if len > MAX_WRITE || offset != 0 {
            return Err(EINVAL);
        }
        let mut text = KVVec::from_elem(0, len + 1, GFP_KERNEL)?;
        from.read_slice(&mut text[..len])?;
        let cpus = CpuSet::parse(CStr::from_bytes_with_nul(&text).map_err(|_| EINVAL)?)?;
        cpus.iter().next().ok_or(EINVAL)?;
        self.0.choose_cpus(cpus)
    }
}
