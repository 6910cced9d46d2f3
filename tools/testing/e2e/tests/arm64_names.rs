// SPDX-License-Identifier: MIT OR Apache-2.0

//! Those cases of `stock_names.rs` that depend on the architecture: on its pages, on the order of its memory
//! accesses, or on where the kernel's code lies.

mod names;

use names::{cases, in_turn};

cases! {
    exec_at_the_same_addresses: User, "static/alpha 3 60 static/omega";
    fixed_mapping_beside_mmap: User, "./turns fixed 200 2 library/alpha library/omega mmap";
    fixed_mapping_beside_fork: User, "./turns fixed 200 2 library/alpha library/omega fork";
    renamed_over: User, in_turn!("cp pie/$v new; mv new x; ./x 50");
    kernel_modules: Kernel, "./turns module 10 40 alpha.ko omega.ko";
    bpf_programs: Kernel, "./turns bpf 10 60 - -";
}
