// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a reader promises its views: every ID can be followed, and the counts are its samples'.

use oxprof_profile::{Id, LocationId, Profile, Sample, StackId};

pub fn sample(profile: &Profile, sample: &Sample<'_>) {
    assert!(profile.events.get(sample.event).is_some());
    let process = profile.threads[sample.thread].process;
    assert!(profile.processes.get(process).is_some());
    location(profile, profile.stacks.location(sample.stack));
}

fn location(profile: &Profile, id: LocationId) {
    let location = &profile.locations[id];
    let function = location.function.map(|id| &profile.functions[id]);
    assert!(profile.files.get(location.file).is_some());
    assert!(function.is_none_or(|function| profile.files.get(function.file).is_some()));
}

pub fn profile(profile: &Profile, samples: u64) {
    assert!(samples == 0 || profile.counts.recorded == samples);
    let counts = &profile.counts;
    let adds_up = counts.taken() == counts.recorded.saturating_add(counts.lost());
    assert!(adds_up || !profile.warnings.is_empty());
    for stack in (0..profile.stacks.len()).map(StackId::from_index) {
        assert!(profile.stacks.caller(stack) < Some(stack));
        location(profile, profile.stacks.location(stack));
    }
    for arc in &profile.arcs {
        assert!(
            profile.events.get(arc.event).is_some() && profile.threads.get(arc.thread).is_some()
        );
        for id in arc.caller.into_iter().chain([arc.callee]) {
            location(profile, id);
        }
    }
}
