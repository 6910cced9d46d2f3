// SPDX-License-Identifier: MIT OR Apache-2.0

//! Says why samples were lost, and what helps.

use oxprof_profile::{Counts, Loss};

/// One line for each cause of loss in `counts`, with the option that helps.
pub fn losses(counts: &Counts) -> Vec<String> {
    let lost = counts
        .lost
        .iter()
        .map(|(&cause, &count)| (count, why(cause)));
    let elsewhere = (counts.lost_elsewhere, "they are missing from the input");
    let causes = lost.chain([elsewhere]).filter(|&(count, _)| count > 0);
    causes
        .map(|(count, why)| {
            let share = 100.0 * count as f64 / counts.taken() as f64;
            format!("{count} samples ({share:.1}%) were lost: {why}")
        })
        .collect()
}

fn why(cause: Loss) -> &'static str {
    match cause {
        Loss::RingFull => "a CPU's buffer was full; raise --buffer-size or lower -F",
        Loss::BufferFull => "the recorder fell behind; raise --buffer-size or lower -F",
        Loss::Budget => "sampling used up its share of a CPU's time; lower -F or --depth",
        Loss::CookiesFull => "too many new files ran at once; profile less, with -p or a command",
        Loss::NoMemory => "the kernel was out of memory; free some, or lower --buffer-size",
        Loss::Invalid => "the interrupt had no usable registers; sample fewer events at once",
    }
}
