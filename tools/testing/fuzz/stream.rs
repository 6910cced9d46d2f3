// SPDX-License-Identifier: MIT OR Apache-2.0

//! Any bytes after a stream's magic. A raw capture without its first eight bytes is a good seed.

#![no_main]

mod check;

use oxprof_profile::{Profile, Sample};
use std::io::Read;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut samples = 0;
    let mut sink = |profile: &Profile, sample: &Sample<'_>| {
        check::sample(profile, sample);
        samples += 1;
        Ok(())
    };
    let profile = oxprof_stream::read_from(b"OXSTRM\0\x02".chain(bytes), None, &mut sink);
    check::profile(&profile.expect("damage is a warning"), samples);
});
