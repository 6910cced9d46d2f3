// SPDX-License-Identifier: MIT OR Apache-2.0

//! Samples get the right names, however code comes and goes. `names/mod.rs` explains the cases.

mod names;

use names::{cases, in_turn};

cases! {
    processes_that_live_3_ms: User, "./turns spawn $((FULL ? 2000 : 200)) 3 static/alpha static/omega";
    exec_at_the_same_addresses: User, "static/alpha 3 150 static/omega";
    exec_from_a_second_thread: User, "static/alpha 3 150 static/omega thread";

    dlclose: User, "./turns dlopen 400 2 library/alpha library/omega";
    dlclose_beside_mmap: User, "./turns dlopen $((FULL ? 400 : 100)) 2 library/alpha library/omega mmap";
    dlclose_beside_fork: User, "./turns dlopen $((FULL ? 400 : 100)) 2 library/alpha library/omega fork";
    fixed_mapping: User, "./turns fixed 400 2 library/alpha library/omega";
    fixed_mapping_beside_mmap: User, "./turns fixed 400 2 library/alpha library/omega mmap";
    fixed_mapping_beside_mprotect: User, "./turns fixed 400 2 library/alpha library/omega mprotect";
    fixed_mapping_beside_fork: User, "./turns fixed 400 2 library/alpha library/omega fork";

    deleted: User, in_turn!("cp pie/$v x; ./x 50; rm x");
    run_from_a_memfd: User, "./turns memfd 10 50 pie/alpha pie/omega";
    renamed_over: User, in_turn!("cp pie/$v new; mv new x; ./x 50");
    rebuilt_before_the_report: User, "no-id/alpha 400", "cp no-id/omega no-id/alpha";
    really_called_deleted: User, "cp pie/omega x; cp pie/alpha 'x (deleted)'; './x (deleted)' 400";

    other_file_in_a_mount_namespace: User, "mkdir m; cp no-id/omega m/x
        unshare -m sh -ec 'mount -t tmpfs none m; cp no-id/alpha m/x; m/x 300'; m/x 300";
    overlayfs_with_a_copy_up: User, "mkdir low up work m; cp no-id/alpha low/x
        unshare -m sh -ec 'mount -t overlay -o lowerdir=low,upperdir=up,workdir=work none m
        m/x 300; cp no-id/omega m/x; m/x 300'";
    pid_namespaces: Namespace, in_turn!("unshare -pfm --mount-proc pie/$v 50");

    linked_by_lld: User, "lld/alpha 200; lld/omega 200";
    linked_by_mold: User, "mold/alpha 200; mold/omega 200";
    two_executable_segments: User, "far/alpha 200; far/omega 200";
    split_debug_file: User, "objcopy --only-keep-debug pie/alpha x.debug
        objcopy --strip-all --add-gnu-debuglink=x.debug pie/alpha x; ./x 400";

    kernel_modules: Kernel, "./turns module 20 40 alpha.ko omega.ko";
    bpf_programs: Kernel, "./turns bpf 20 60 - -";
}
