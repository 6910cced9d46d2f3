// SPDX-License-Identifier: MIT OR Apache-2.0

//! Files that have the right build ID, and are still not the ones that were profiled.

use crate::support::{Work, labels, named};
use oxprof_profile::FileId;
use oxprof_symbols::{Bundle, Search, by_build_id};

const GCC: &str = "gcc -O1 -Wl,--build-id=0x0123456789abcdef";
const BY_ID: &str = "symbols/.build-id/01/23456789abcdef";

#[test]
fn a_binary_with_other_code_is_neither_named_from_nor_bundled() {
    let work = Work::new();
    work.run(&format!(
        "{GCC} -DSEED=1 program.c -o whole; strip whole -o program
         {GCC} -DSEED=2 -Down_static=forged program.c -o forged; mkdir -p $(dirname {BY_ID})"
    ));
    let code = work.own_instructions("whole");
    let (profile, search) = (work.profile("program", &code), work.search("symbols"));
    for place in ["symbols/program", BY_ID, "program"] {
        work.run(&format!("cp forged {place}"));
        assert!(named(&profile, &search).0.iter().all(String::is_empty));
    }
    assert!(named(&profile, &search).1.contains("has other code"));
    let root = work.path("bundle");
    let mut bundle = Bundle::new(&root, &search);
    bundle.add_binary(&profile.files[FileId(0)], "").unwrap();
    assert_eq!(bundle.files, 0);

    for place in ["symbols/program", BY_ID, "program"] {
        work.run(&format!("cp whole {place}"));
        assert_eq!(named(&profile, &search).0, labels(&code), "{place}");
        work.run(&format!("cp forged {place}"));
    }
}

#[test]
fn a_debug_file_of_other_code_or_other_symbols_is_refused() {
    // The first has another layout, and the second differs only in a name.
    for (flags, link, reason) in [
        ("-O0 -g", "", "other code"),
        ("", "--add-gnu-debuglink=right", "checksum"),
    ] {
        let work = Work::new();
        work.run(&format!(
            "{GCC} -DSEED=1 program.c -o whole; objcopy --only-keep-debug whole right
             {GCC} -DSEED=1 -Down_static=forged {flags} program.c -o other
             objcopy --only-keep-debug other wrong; objcopy -S {link} whole program
             mv right stash; mkdir -p $(dirname {BY_ID})"
        ));
        let code = work.own_instructions("whole");
        let (profile, search) = (work.profile("program", &code), work.search("symbols"));
        let filed = by_build_id(
            &work.path("symbols"),
            &profile.files[FileId(0)].build_id,
            &[".debug"],
        );
        for place in [&work.path("program.debug"), &filed[0]] {
            std::fs::copy(work.path("wrong"), place).unwrap();
            let (names, warnings) = named(&profile, &search);
            assert!(names.iter().all(String::is_empty), "{names:?}");
            assert!(warnings.contains(reason), "{warnings}");
            std::fs::copy(work.path("stash"), place).unwrap();
            assert_eq!(named(&profile, &search).0, labels(&code));
            std::fs::remove_file(place).unwrap();
        }
    }
}

#[test]
fn another_users_debug_file_is_believed_only_in_a_symbol_directory() {
    let work = Work::new();
    work.run("gcc -O1 -DSEED=1 program.c -o program.debug; strip program.debug -o program");
    let code = work.own_instructions("program.debug");
    let profile = work.profile("program", &code);
    assert_eq!(named(&profile, &Search::default()).0, labels(&code));
    // Anyone but root gives the file away through a subordinate ID.
    work.run("chown 4001 program.debug || unshare -r --map-auto chown 7 program.debug");
    let (names, warnings) = named(&profile, &Search::default());
    assert!(names.iter().all(String::is_empty) && warnings.contains("another user"));
    assert_eq!(named(&profile, &work.search("")).0, labels(&code));
}
