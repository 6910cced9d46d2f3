// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unwinding, and the link register on arm64.

mod unwinding;

use oxprof_e2e::Scratch;
use unwinding::{assert_routes_agree, check_shapes};

#[test]
fn known_chains_are_exact_from_copies() {
    check_shapes("shapes", "copy");
}

#[test]
fn known_chains_are_exact_from_tables() {
    assert_routes_agree(&check_shapes("shapes", "both"), 100);
}

#[test]
fn paths_with_equal_frames_keep_their_own_callers() {
    assert_routes_agree(&unwinding::check_twins("twins", "--unwind-route both"), 100);
}

#[test]
fn go_has_its_names_and_its_callers() {
    unwinding::check_go();
}

#[test]
fn the_link_register_gives_a_frameless_leaf_its_caller() {
    let stacks = Scratch::new()
        .record("--call-graph fp -e timer -F 499 -- $W/run-until sample_received 150 $W/shapes 600000 variable");
    let spinning = stacks.through(&["spin"]);
    assert!(
        spinning > 30 && stacks.through(&["descend", "spin"]) == spinning,
        "{stacks:?}"
    );
}
