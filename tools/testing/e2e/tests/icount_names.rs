// SPDX-License-Identifier: MIT OR Apache-2.0

//! The cases of names in which the recorder has to read a file before the file is rewritten or
//! unmounted. The guest's clock counts instructions, so the recorder always has the same time.
//!
//! The variants measure their turns with a TSC of 2.5 GHz in mind. This guest's runs at 1 GHz, so a
//! turn of 40 lasts 100 ms.

mod names;

use names::{cases, in_turn};

cases! {
    rewritten: User, in_turn!("cp pie/$v x; ./x 40");
    rewritten_without_build_id: User, in_turn!("cp no-id/$v x; ./x 40");
    rewritten_with_the_same_time: User, in_turn!("cp no-id/$v x; touch -d @1 x; ./x 40");
    rewritten_while_mapped: User, "./turns overwrite 10 40 library/alpha library/omega";
    mount_gone: User, "mkdir m; mount -t tmpfs none m; cp pie/alpha m/x; m/x 160; umount m";
}
