// SPDX-License-Identifier: MIT OR Apache-2.0

//! The timed part of `tools/testing/bench/jit`: `resolve PID LOADS BEGIN END`.
//!
//! Reads `jit-PID.dump`, into which `toy-jit` wrote that many loads between two times, and names
//! one sample for each load, at times spread over that span. Prints how many got a name.

use anyhow::{Result, bail};
use oxprof_abi::Task;
use oxprof_jit::Jit;
use oxprof_profile::Profile;

fn main() -> Result<()> {
    let numbers = std::env::args().skip(1).map(|word| word.parse());
    let [pid, loads, begin, end] = numbers.collect::<Result<Vec<u64>, _>>()?[..] else {
        bail!("usage: resolve PID LOADS BEGIN END");
    };
    let task = Task {
        pid: pid.try_into()?,
        inner_pid: pid.try_into()?,
        ..Task::default()
    };
    let (mut jit, mut profile, mut named) = (Jit::default(), Profile::default(), 0);
    for load in 0..loads {
        let address = 0x2000_0000 + load / 2 * 7919 % 50021 * 48 + load % 16;
        jit.hold(&task, begin + (end - begin) * load / loads, 0, address);
    }
    jit.hurry();
    while let Some((address, mut namer)) = jit.take() {
        let location = namer.locate(&mut profile, address);
        named += u64::from(profile.locations[location].function.is_some());
    }
    jit.finish(&mut profile);
    println!("{named}");
    Ok(())
}
