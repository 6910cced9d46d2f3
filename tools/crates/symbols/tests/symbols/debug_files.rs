// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finding binaries and debug files, and refusing the wrong ones.

use crate::support::{Work, labels, named};
use oxprof_profile::{FileId, Profile};
use oxprof_symbols::{Bundle, Cache, Original, Search, by_build_id, name_profile};
use std::fs;

/// Builds `program`, stripped, and `stash/program.debug`; and from other source, `stash/other.debug`.
fn split(work: &Work, flags: &str) -> (Profile, Vec<String>) {
    work.run(&format!(
        "mkdir stash symbols
         gcc -g -O1 -DSEED=1 {flags} program.c -o whole
         gcc -g -O1 -DSEED=2 {flags} program.c -o other
         objcopy --only-keep-debug whole stash/program.debug
         objcopy --only-keep-debug other stash/other.debug
         objcopy --strip-all --add-gnu-debuglink=stash/program.debug whole program"
    ));
    let code = work.own_instructions("whole");
    (work.profile("program", &code), labels(&code))
}

fn has_no_names(names: &[String]) -> bool {
    names.iter().all(String::is_empty)
}

#[test]
fn a_debug_link_is_followed_and_checked() {
    for (flags, reason) in [("", "build ID"), ("-Wl,--build-id=none", "checksum")] {
        let work = Work::new();
        let (profile, truth) = split(&work, flags);
        let search = work.search("symbols");
        let (names, warnings) = named(&profile, &search);
        assert!(has_no_names(&names) && warnings.is_empty(), "{warnings}");
        for place in [".", ".debug", "symbols"] {
            work.run(&format!(
                "mkdir -p {place}; cp stash/other.debug {place}/program.debug"
            ));
            let (names, warnings) = named(&profile, &search);
            assert!(has_no_names(&names));
            assert!(
                warnings.contains("refused") && warnings.contains(reason),
                "{warnings}"
            );
            work.run(&format!("cp stash/program.debug {place}"));
            assert_eq!(named(&profile, &search), (truth.clone(), String::new()));
            work.run(&format!("rm {place}/program.debug"));
        }
    }
}

#[test]
fn a_recording_gets_names_from_a_debug_file_that_turns_up_without_its_binary() {
    for flags in ["", "-no-pie", "-fuse-ld=lld", "-fuse-ld=mold"] {
        let work = Work::new();
        let (mut profile, truth) = split(&work, flags);
        name_profile(&mut profile, &Search::default());
        let build_id = &profile.files[FileId(0)].build_id;
        let place = by_build_id(&work.path("symbols"), build_id, &[".debug"]).remove(0);
        fs::create_dir_all(place.parent().unwrap()).unwrap();

        fs::copy(work.path("stash/other.debug"), &place).unwrap();
        let (names, warnings) = named(&profile, &work.search("symbols"));
        assert!(
            has_no_names(&names) && warnings.contains("refused"),
            "{warnings}"
        );

        fs::copy(work.path("stash/program.debug"), &place).unwrap();
        assert_eq!(named(&profile, &work.search("symbols")).0, truth, "{flags}");
        work.run("rm program");
        assert_eq!(named(&profile, &work.search("symbols")).0, truth, "{flags}");
    }
}

fn keep(work: &Work, path: &[u8], file: &fs::File, name: &str) {
    let original = Original::of(path, &work.image(name)).unwrap();
    let kept = Cache::at(&work.path("cache")).keep(&original, file);
    kept.unwrap();
}

#[test]
fn a_rebuilt_binary_gives_no_names_but_its_copies_do() {
    for flags in ["", "-Wl,--build-id=none"] {
        let work = Work::new();
        work.run(&format!("gcc -O1 -DSEED=1 {flags} program.c -o program"));
        let code = work.own_instructions("program");
        let profile = work.profile("program", &code);
        let file = fs::File::open(work.path("program")).unwrap();
        let path = &profile.files[FileId(0)].path;
        keep(&work, path, &file, "program");
        let (root, search) = (work.path("bundle"), Search::default());
        let mut bundle = Bundle::new(&root, &search);
        bundle.add_binary(&profile.files[FileId(0)], "").unwrap();
        work.run(&format!(
            "cp -r bundle sent; mkdir twin; cp -p program twin
             gcc -O1 -DSEED=2 {flags} program.c -o new; cp new program"
        ));

        let (names, warnings) = named(&profile, &search);
        assert!(
            has_no_names(&names) && warnings.contains("--symbol-dir"),
            "{warnings}"
        );
        for copy in ["cache", "sent", "twin"] {
            let found = named(&profile, &work.search(copy));
            assert_eq!(found, (labels(&code), String::new()), "{copy} {flags}");
        }
    }
}

#[test]
fn a_replaced_file_that_nothing_recognises_is_taken_from_nowhere() {
    let work = Work::new();
    work.run("gcc -O1 -DSEED=1 program.c -o program");
    let mut profile = work.profile("program", &work.own_instructions("program"));
    let file = &mut profile.files[FileId(0)];
    (file.build_id, file.stamp, file.deleted) = (Vec::new(), None, true);
    let (names, warnings) = named(&profile, &work.search("."));
    assert!(has_no_names(&names) && warnings.contains("record again"));
}

#[test]
fn files_of_one_size_and_time_are_cached_apart() {
    let work = Work::new();
    work.run(
        "gcc -O1 -DSEED=1 -Wl,--build-id=none program.c -o one
         sed s/own_/OWN_/g one >two; touch -d @1 one two",
    );
    let code = work.own_instructions("one");
    let profiles = ["one", "two"].map(|name| work.profile(name, &code));
    for name in ["one", "two"] {
        let path = work.path(name);
        let file = std::fs::File::open(&path).unwrap();
        keep(&work, path.as_os_str().as_encoded_bytes(), &file, name);
    }
    work.run("rm one two");
    for (profile, prefix) in profiles.iter().zip(["own_", "OWN_"]) {
        let (names, _) = named(profile, &work.search("cache"));
        assert!(names.iter().all(|it| it.starts_with(prefix)), "{names:?}");
    }
}

#[test]
fn files_of_one_build_id_are_cached_and_bundled_apart() {
    let work = Work::new();
    work.run("gcc -O1 -DSEED=1 program.c -o one; sed s/own_/OWN_/g one >two; touch -d @1 one two");
    let code = work.own_instructions("one");
    let profiles = ["one", "two"].map(|name| work.profile(name, &code));
    let (root, search) = (work.path("bundle"), Search::default());
    for (name, profile) in ["one", "two"].into_iter().zip(&profiles) {
        let (row, file) = (&profile.files[FileId(0)], fs::File::open(work.path(name)));
        keep(&work, &row.path, &file.unwrap(), name);
        Bundle::new(&root, &search).add_binary(row, "").unwrap();
    }
    work.run("rm one two");
    for (profile, prefix) in profiles.iter().zip(["own_", "OWN_"]) {
        for store in ["cache", "bundle"] {
            let (names, _) = named(profile, &work.search(store));
            assert!(names.iter().all(|it| it.starts_with(prefix)), "{names:?}");
        }
    }
}

#[test]
fn a_cached_copy_is_the_debug_file_only_of_its_original() {
    let work = Work::new();
    work.run("gcc -O1 -DSEED=1 program.c -o whole; strip whole -o other");
    let code = work.own_instructions("whole");
    let [whole, other] = ["whole", "other"].map(|name| work.profile(name, &code));
    let (path, file) = (
        &whole.files[FileId(0)].path,
        fs::File::open(work.path("whole")),
    );
    keep(&work, path, &file.unwrap(), "whole");
    work.run("strip whole");
    assert_eq!(named(&whole, &work.search("cache")).0, labels(&code));
    assert!(has_no_names(&named(&other, &work.search("cache")).0));
}

#[test]
fn packaged_files_are_not_cached() {
    let file = fs::File::open("/usr/bin/env").unwrap();
    let image = oxprof_symbols::Image::read(&file).unwrap();
    assert!(Original::of(b"/usr/bin/env", &image).is_none());
    assert!(Original::of(b"/usr/local/bin/env", &image).is_some());
}

#[test]
fn a_path_that_is_not_a_file_is_not_opened() {
    let work = Work::new();
    let (mut profile, _) = split(&work, "");
    work.run("mkfifo fifo program.debug");
    assert!(has_no_names(&named(&profile, &Search::default()).0));
    for path in [work.path("fifo"), "/dev/zero".into()] {
        profile.files[FileId(0)].path = path.to_str().unwrap().into();
        let (names, warnings) = named(&profile, &Search::default());
        assert!(
            has_no_names(&names) && warnings.contains("not a regular file"),
            "{warnings}"
        );
    }
}

#[test]
fn symbols_packed_into_the_binary_add_to_its_exports() {
    let work = Work::new();
    work.run(
        "gcc -O1 -DSEED=1 -shared -fpic program.c -o whole
         objcopy --only-keep-debug whole mini
         objcopy -S -K own_static -K own_second_static mini; xz --block-size=512 mini
         objcopy -S --add-section .gnu_debugdata=mini.xz whole program",
    );
    let code = work.own_instructions("whole");
    let found = named(&work.profile("program", &code), &Search::default());
    assert_eq!(found, (labels(&code), String::new()));
}
