// SPDX-License-Identifier: GPL-2.0

//! KUnit suites. They run when the module is loaded into a kernel that has KUnit.

mod cookies;
mod event_buffer;
mod frame_pointers;
mod ring;
mod worker;

use crate::worker::event_buffer::EventBuffer;
use kernel::prelude::*;

/// Empties `buffer`.
fn contents(buffer: &mut EventBuffer) -> Result<KVec<u64>> {
    let mut bytes = KVec::new();
    buffer.read(usize::MAX, |more| {
        Ok(bytes.extend_from_slice(more, GFP_KERNEL)?)
    })?;
    let mut words = KVec::from_elem(0, bytes.len() / size_of::<u64>(), GFP_KERNEL)?;
    words.as_mut_slice().as_mut_bytes().copy_from_slice(&bytes);
    Ok(words)
}
