// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof top` on the live driver. Without a terminal, it prints one page after one interval.

use oxprof_e2e::Scratch;

#[test]
fn it_ranks_a_running_program_and_frees_the_driver() {
    let scratch = Scratch::new();
    let pages = scratch.sh("$W/split 60 >/dev/null & trap 'kill $!' EXIT
        oxprof top --interval 500ms -F 4000
        echo NEXT PAGE
        oxprof top --interval 500ms -F 4000 -p $!");
    for page in pages.split("NEXT PAGE\n") {
        let rows = page.lines().filter(|line| line.contains(" split "));
        let names = rows.filter_map(|row| row.rsplit(' ').next());
        assert_eq!(
            names.take(3).collect::<Vec<_>>(),
            ["heavy", "medium", "light"],
            "{page}"
        );
        assert!(page.contains(", 0 samples lost"), "{page}");
    }
}

#[test]
fn it_names_a_stripped_program_from_a_folder_of_debug_files() {
    let page = Scratch::new().sh("mkdir debug; cp $W/split debug; strip -o split $W/split
        sleep 0.1; ./split 60 >/dev/null & trap 'kill $!' EXIT
        oxprof top --interval 500ms -F 4000 -p $! --symbol-dir debug");
    assert!(page.lines().any(|line| line.ends_with(" heavy")), "{page}");
}
