// SPDX-License-Identifier: MIT OR Apache-2.0

//! Libraries that are stored inside other files.

use crate::support::{Work, labels, named};
use oxprof_profile::{File, FileKind, Location, Profile};
use oxprof_symbols::{Bundle, Image, Namer, Search, Sources, name_profile, stamp};

#[test]
fn a_member_has_its_own_names_and_lines_whatever_its_container_is() {
    for head in ["program.c", "host"] {
        let work = Work::new();
        work.run(&format!(
            "gcc -O1 -g -DSEED=1 -shared -fpic program.c -o library
             gcc -O0 -DSEED=2 -shared -fpic -Down_static=other program.c -o first
             gcc -DSEED=3 program.c -o host
             for part in {head} first; do cat $part >>container; truncate -s %4096 container; done"
        ));
        let start = work.path("container").metadata().unwrap().len();
        work.run("cat library program.c >>container");
        let container = std::fs::File::open(work.path("container")).unwrap();
        let (code, mut profile) = (work.own_instructions("library"), Profile::default());
        let file = profile.files.push(File {
            stamp: Some(stamp(&container.metadata().unwrap())),
            ..File::new(FileKind::Elf, work.path("container").to_str().unwrap())
        });
        let add = |offset| profile.locations.push(Location::new(file, start + offset));
        let locations: Vec<_> = code.iter().map(|it| it.offset).map(add).collect();

        // The recorder and a report come to the same result.
        let (mut recorded, mut reported) = (profile.clone(), profile.clone());
        let image = Image::read_any(&container).unwrap().unwrap();
        Namer::default().name(&mut recorded, &image, &locations);
        name_profile(&mut reported, &Search::default());
        assert_eq!(recorded, reported);
        assert_eq!(named(&profile, &Search::default()).0, labels(&code));

        let member = &recorded.files[recorded.locations[locations[0]].file];
        assert!(
            member
                .path
                .ends_with(format!("/container@{start:#x}").as_bytes())
        );
        let lines = |profile: &Profile, search: &Search| {
            let mut sources = Sources::new(search);
            Vec::from_iter(locations.iter().map(|&id| sources.frames(profile, id)))
        };
        let (root, search) = (work.path("bundle"), Search::default());
        let truth = lines(&work.profile("library", &code), &search);
        assert!(!truth[0].is_empty() && lines(&recorded, &search) == truth);
        work.run("mkdir bundle");
        Bundle::new(&root, &search).add_binary(member, "").unwrap();

        work.run("cp first container");
        assert!(named(&profile, &search).0.iter().all(String::is_empty));
        assert_eq!(lines(&recorded, &work.search("bundle")), truth);
    }
}
