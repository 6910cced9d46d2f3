// SPDX-License-Identifier: MIT OR Apache-2.0

//! Any bytes as a list of CPUs, and as the driver's list of cookies.

#![no_main]

use oxprof_host::cpus::CpuList;
use oxprof_live::driver::dcookies::find_path;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(find_path(bytes, 1).is_none_or(|path| path.len() < bytes.len()));
    if let Ok(cpus) = String::from_utf8_lossy(bytes).parse::<CpuList>() {
        assert_eq!(cpus.to_string().parse(), Ok(cpus));
    }
});
