// SPDX-License-Identifier: MIT OR Apache-2.0

//! The timed part of `tools/testing/bench/jit`: `resolve PID LOADS BEGIN END`.
//!
//! Reads `jit-PID.dump`, into which `toy-jit` wrote that many loads between two times, and names
//! one sample for each load, at times spread over that span. Prints how many got a name.

use anyhow::{Result, bail};
use oxprof_abi::{RuntimeAddress, Task};
use oxprof_jit::JitNames;
use oxprof_profile::Profile;

fn main() -> Result<()> {
    let numbers = std::env::args().skip(1).map(|word| word.parse());
    let [pid, loads, begin, end] = numbers.collect::<Result<Vec<u64>, _>>()?[..] else {
        bail!("usage: resolve PID LOADS BEGIN END");
    };
    let task = Task {
        pid: pid.try_into()?,
        inner_pid: pid.try_into()?,
        user: oxprof_helper::own_user(),
        ..Task::default()
    };
    let (mut jit, mut profile, mut named) = (JitNames::default(), Profile::default(), 0);
    jit.resolver.want(&task, end);
    jit.resolver.poll_to_end();
    for load in 0..loads {
        let address = RuntimeAddress(0x2000_0000 + load / 2 * 7919 % 50021 * 48 + load % 16);
        let mut namer = jit.namer(&task, begin + (end - begin) * load / loads);
        let location = namer.locate(&mut profile, address);
        named += u64::from(profile.locations[location].function.is_some());
    }
    jit.finish(&mut profile);
    println!("{named}");
    Ok(())
}
