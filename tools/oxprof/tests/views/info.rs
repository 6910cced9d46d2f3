// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests the text that `info` prints.

use crate::support::*;
use oxprof_profile::{Event, EventId, Loss};

#[test]
fn each_fact_is_said_once_and_what_is_not_known_is_left_out() {
    let mut maker = typical();
    maker.profile.counts.lost.insert(Loss::RingFull, 25);
    maker.profile.counts.idle = 7;
    let event: &mut Event = &mut maker.profile.events[EventId(0)];
    (event.enabled, event.running) = (1000, 400);
    let info = maker.save().run(&["info"]);
    assert_has(
        &info,
        &[
            "event timer: 100 samples, one every 1000000 ns\n",
            "samples 125 taken = 100 recorded + 25 lost",
            "note 25 samples (20.0%) lost to a full CPU ring",
            "note timer had a counter for only 40.0% of the time",
            "not taken idle 7\n",
            "holds processes 1, threads 1, files 2, functions 7",
        ],
    );
    assert_eq!(info.matches("40.0%").count(), 1, "{info}");
    assert!(!info.contains("cpus"), "{info}");
}
