// SPDX-License-Identifier: MIT OR Apache-2.0

//! The wall clock under lockdep and KASAN. It runs inside the scheduler and in borrowed address spaces.

mod waiting;

#[test]
fn the_whole_machine_is_accounted_for() {
    waiting::check_machine();
}
