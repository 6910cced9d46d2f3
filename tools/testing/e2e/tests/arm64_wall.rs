// SPDX-License-Identifier: MIT OR Apache-2.0

//! The wall clock on arm64.

mod waiting;

#[test]
fn threads_that_never_wake_have_whole_stacks() {
    waiting::check_sleepers(4, "");
}

#[test]
fn short_waits_add_up_to_a_life() {
    waiting::check_short_waits("move", 2000);
}
