// SPDX-License-Identifier: MIT OR Apache-2.0

//! Counters under the kernel's own limit on the time of their interrupts. That needs a PMU and a clock that
//! counts instructions, which only this guest has.

mod arch;

use oxprof_e2e::{Scratch, percent};

#[test]
fn deep_stacks_and_their_copies_leave_the_kernels_limit_alone() {
    arch::limit_samples(100_000, 25);
    let scratch = Scratch::new();
    for route in ["auto", "copy"] {
        scratch.record(&format!(
            "--unwind-route {route} -F 999 -- sh -c '$W/shapes 300 deep; $W/waits pipe 20000'"
        ));
        let samples = arch::dump(&scratch);
        let whole = samples
            .iter()
            .filter(|it| it["stack_end"] == "whole")
            .count() as u64;
        println!("{route}: {whole} of {} are whole", samples.len());
        assert!(samples.len() > 100 && samples[0]["event"] == "cycles");
        assert!(route == "copy" || percent(whole, samples.len() as u64) > 90.0);
        assert_eq!(arch::sample_limit(), 100_000);
    }
    arch::limit_samples(100_000, 0);
}
