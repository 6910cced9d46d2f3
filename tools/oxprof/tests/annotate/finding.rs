// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests how binaries, debug files and sources are found after they were rebuilt, moved or removed.

use crate::support::{PROGRAM, Work, rows};
use oxprof_profile::{File, FileKind, Function, Location, Profile};
use oxprof_symbols::{Cache, Image, Original};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

fn rebuild(work: &Work, flags: &str) {
    work.write(
        "program.c",
        &format!("\n{}", PROGRAM.replace("0x111", "0x333")),
    );
    work.sh(&format!(
        "touch -d '+1 sec' program.c; gcc -O1 -g program.c -o new {flags}; cp new program"
    ));
}

#[test]
fn after_a_rebuild_the_old_code_is_shown_or_none() {
    for flags in ["", "-Wl,--build-id=none"] {
        let work = Work::with_program(flags);
        let path = work.path("program");
        let file = std::fs::File::open(&path).unwrap();
        let (path, image) = (
            path.as_os_str().as_encoded_bytes(),
            Image::read(&file).unwrap(),
        );
        let original = Original::of(path, &image).unwrap();
        let kept = Cache::at(&work.path(".cache/oxprof/binaries")).keep(&original, &file);
        kept.unwrap();
        rebuild(&work, flags);

        let (text, errors) = work.run("oxprof annotate", true);
        assert!(rows(&text, "$0x111")[0].starts_with("75.0% 30 ") && !text.contains("0x333"));
        assert!(errors.contains("program.c has changed"), "{errors}");
        work.sh("rm -r .cache");
        assert!(work.refusal("oxprof annotate").contains("--symbol-dir"));
    }
}

#[test]
fn a_copy_in_the_first_layout_of_the_cache_serves_only_its_original() {
    let work = Work::with_program("");
    let (here, build_id) = (work.sh("oxprof annotate"), work.json("")["build_id"].take());
    let (first, rest) = build_id.as_str().unwrap().split_at(2);
    let folder = format!(".cache/oxprof/binaries/.build-id/{first}");
    work.sh(&format!("mkdir -p {folder}; mv program {folder}/{rest}"));
    assert_eq!(work.sh("oxprof annotate"), here);
    work.sh(&format!("touch -d @1 {folder}/{rest}"));
    assert!(work.refusal("oxprof annotate").contains("--symbol-dir"));
}

#[test]
fn a_bundle_is_all_that_a_colleague_needs() {
    for flags in ["", "-Wl,--build-id=none"] {
        let work = Work::with_program(flags);
        work.sh(
            "objcopy --only-keep-debug program debug; objcopy -g --add-gnu-debuglink=debug program",
        );
        work.record_program(Default::default());
        let here = work.sh("oxprof annotate");
        assert!(here.contains("state = 0x111"));
        work.sh("oxprof bundle --sources");
        assert!(work.refusal("oxprof bundle").contains("exists already"));
        assert!(
            work.refusal("oxprof bundle -o no/such")
                .contains("cannot write no/such")
        );
        work.sh("cp -r oxprof.data.bundle sent; rm -r program* debug oxprof.data*");
        let there = work.run(
            "oxprof annotate -i sent/oxprof.data --symbol-dir sent",
            true,
        );
        assert_eq!(there, (here, String::new()));
    }
}

#[test]
fn a_bundle_takes_a_folder_and_several_recordings_with_one_name() {
    let work = Work::with_program("");
    work.sh(
        "mkdir a b; cp oxprof.data a; cp oxprof.data a/second; mv oxprof.data b
        : >a/oxprof-20260301T140500.000Z.data",
    );
    let here = work.sh("oxprof annotate -i a -i b/oxprof.data");
    let (_, said) = work.run("oxprof bundle --sources -i a/ -i b/oxprof.data", true);
    work.sh("rm -r a b program*");
    assert!(
        here.contains("state = 0x111") && said.contains("-i a.bundle/recordings"),
        "{said}"
    );
    assert_eq!(work.sh(said.rsplit('`').nth(1).unwrap()), here);
}

#[test]
fn a_bundle_takes_the_folder_of_perf_record_threads() {
    let work = Work::new();
    work.write(
        "spin.c",
        "int main(void) { for (volatile int i = 0; i < 1 << 26; i++); }",
    );
    work.sh("gcc -g spin.c -o spin; perf record -q -N --threads -e cpu-clock:u -o data ./spin");
    let here = work.sh("oxprof annotate main -i data");
    work.sh("oxprof bundle --sources data; rm -r data spin*");
    assert_eq!(
        work.sh("oxprof annotate main -i data.bundle/data --symbol-dir data.bundle"),
        here
    );
}

#[test]
fn the_command_that_a_bundle_suggests_can_be_pasted() {
    let work = Work::with_program("");
    work.record_program(Default::default());
    let (_, said) = work.run(r#"oxprof bundle -o "Bob's \$HOME; touch ran""#, true);
    let suggested = said.split('`').nth(1).expect(&said);
    assert!(work.sh(suggested).contains("state = 0x111"), "{suggested}");
    assert!(!work.path("ran").exists());
}

/// Starts a debuginfod server on the loopback interface. It answers a request with the file in
/// `served/` that is named like the last part of the URL. Returns the environment setting that
/// points to the server, and the URLs that it is asked for.
///
/// More files in `served/` change its ways: `busy` makes it fail once, `key` holds a header that it
/// insists on, and `slow` keeps it from finishing.
fn serve(work: &Work) -> (String, Receiver<String>) {
    let (listener, served) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        work.path("served"),
    );
    let setting = format!("DEBUGINFOD_URLS=http://{}/", listener.local_addr().unwrap());
    let (log, requests) = channel();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let url = head[0].split(' ').nth(1).unwrap();
            let file = std::fs::read(served.join(url.rsplit('/').next().unwrap()));
            let key = std::fs::read_to_string(served.join("key")).ok();
            let status = match std::fs::remove_file(served.join("busy")) {
                Ok(()) => "503 Service Unavailable",
                _ if key.is_some_and(|key| !head.contains(&key)) => "401 Unauthorized",
                _ if file.is_ok() => "200 OK",
                _ => "404 Not Found",
            };
            let is_slow = served.join("slow").exists();
            let body = file.unwrap_or_default();
            log.send(url.to_owned()).unwrap();
            write!(
                stream,
                "HTTP/1.0 {status}\r\nContent-Length: {}\r\n\r\n",
                body.len()
            )
            .unwrap();
            // The client may hang up early. A slow server waits for that.
            let _ = stream.write_all(&body[..body.len() - usize::from(is_slow)]);
            if is_slow {
                let _ = stream.read(&mut [0]);
            }
        }
    });
    (setting, requests)
}

#[test]
fn debuginfod_gives_the_binary_its_debug_file_and_its_source_once() {
    let work = Work::with_program("");
    let (here, build_id) = (work.sh("oxprof annotate"), work.json("")["build_id"].take());
    work.sh(
        "mkdir served; objcopy --only-keep-debug program served/debuginfo
             strip program -o served/executable; mv program.c served; rm program",
    );
    let (setting, requests) = serve(&work);
    work.refusal(&format!("{setting} oxprof annotate --no-debuginfod"));
    assert!(requests.try_recv().is_err());
    for _ in 0..2 {
        let there = work.run(&format!("{setting} oxprof annotate"), true);
        assert_eq!(there, (here.clone(), String::new()));
    }
    let source = format!("source{}", work.path("program.c").display());
    let url = |tail| format!("/buildid/{}/{tail}", build_id.as_str().unwrap());
    let expected = ["executable", "debuginfo", &source].map(url);
    assert_eq!(requests.try_iter().collect::<Vec<_>>(), expected);
}

/// A module is a relocatable file with a build ID, which the linker can make of any object.
#[test]
fn debuginfod_gives_a_module_its_lines() {
    let work = Work::new();
    work.write("program.c", PROGRAM);
    work.sh("mkdir served; gcc -O1 -g -c program.c; ld -r --build-id=0x0102030405060708 program.o -o program
        objcopy --only-keep-debug program served/debuginfo; strip -g program -o toy.ko");
    let code = work.instructions("objdump", "work");
    let (start, hot) = (
        0xffff_ffff_c000_0000,
        code.iter().find(|it| it.text.contains("0x222")).unwrap(),
    );
    let mut profile = Profile::default();
    let file = profile.files.push(File {
        build_id: (1..=8).collect(),
        ..File::new(FileKind::Module, "[toy]")
    });
    let size = code.last().unwrap().address + 1 - code[0].address;
    let function = Some(profile.functions.push(Function {
        file,
        name: "work".into(),
        start,
        size,
    }));
    let location = profile.locations.push(Location {
        function,
        ..Location::new(file, start + hot.address - code[0].address)
    });
    let stack = profile.stacks.intern(None, location);
    work.save(profile, &[(stack, 10)]);
    let (setting, _requests) = serve(&work);
    assert!(!work.sh("oxprof report --by line").contains("program.c"));
    let lines = work.sh(&format!("{setting} oxprof report --by line"));
    assert!(lines.contains("program.c:9"), "{lines}");
}

#[test]
fn a_missing_file_is_asked_for_once_and_a_wrong_one_is_refused() {
    let work = Work::with_program("; strip -g program");
    let (setting, requests) = serve(&work);
    let annotate = format!("{setting} oxprof annotate");
    work.sh(&format!("{annotate}; {annotate}"));
    assert_eq!(requests.try_iter().count(), 1);

    work.sh("rm -r .cache; mkdir served; gcc -g program.c -o served/debuginfo");
    let (text, errors) = work.run(&annotate, true);
    assert!(
        errors.contains("does not have the build ID") && !text.contains("program.c"),
        "{errors}"
    );
    assert_eq!(work.sh("find .cache -type f"), "");
}

#[test]
fn a_server_that_does_not_answer_costs_one_time_out() {
    let work = Work::with_program("; strip -g program");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let setting = format!("DEBUGINFOD_URLS=http://{}", silent.local_addr().unwrap());
    let (text, errors) = work.run(
        &format!("DEBUGINFOD_TIMEOUT=1 {setting} oxprof annotate"),
        true,
    );
    assert!(
        text.contains("$0x111") && errors.contains("was given up"),
        "{errors}"
    );
    silent.set_nonblocking(true).unwrap();
    assert_eq!(silent.incoming().map_while(Result::ok).count(), 1);
}

#[test]
fn a_server_that_fails_for_one_file_is_asked_for_the_next() {
    let work = Work::with_program("");
    work.sh("mkdir served; cp program served/executable; cp program served/debuginfo; rm program");
    let (setting, requests) = serve(&work);
    let asked = |variables: &str| {
        let script =
            format!("rm -rf .cache; touch served/busy; {setting} {variables} oxprof annotate");
        work.sh(&script);
        let tails = requests
            .try_iter()
            .map(|url| url.rsplit('/').next().unwrap().to_owned());
        tails.collect::<Vec<_>>()
    };
    assert_eq!(asked(""), ["executable", "executable"]);
    assert_eq!(
        asked("DEBUGINFOD_RETRY_LIMIT=0")[..2],
        ["executable", "debuginfo"]
    );
}

#[test]
fn the_variables_of_elfutils_client_are_honoured() {
    let work = Work::with_program("; mkdir served; cp program served/debuginfo; strip -g program");
    let (setting, _requests) = serve(&work);
    for (preparation, variable, complaint) in [
        (":", "DEBUGINFOD_MAXSIZE=1000", "raise DEBUGINFOD_MAXSIZE"),
        (
            "touch served/slow",
            "DEBUGINFOD_MAXTIME=1",
            "raise DEBUGINFOD_MAXTIME",
        ),
        (
            "rm served/slow; printf 'Key: 7' >served/key",
            "",
            "status 401",
        ),
        (":", "DEBUGINFOD_HEADERS_FILE=served/key", ""),
    ] {
        let script = format!("{preparation}; {setting} {variable} oxprof annotate");
        let (text, errors) = work.run(&script, true);
        assert!(
            errors.contains(complaint) && !errors.contains("given up"),
            "{errors}"
        );
        assert_eq!(
            text.contains("state = 0x111"),
            complaint.is_empty(),
            "{variable}"
        );
    }
}
