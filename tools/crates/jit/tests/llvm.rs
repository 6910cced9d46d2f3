// SPDX-License-Identifier: MIT OR Apache-2.0

//! The source lines of LLVM's JIT, which Julia and PostgreSQL use.

use oxprof_abi::{RuntimeAddress, Task};
use oxprof_host::process::ProcDir;
use oxprof_jit::JitNames;
use oxprof_profile::Profile;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

/// Prints the address and the line of four calls, and waits for the end of its input.
const PROGRAM: &str = r#"#include <stdio.h>
void mark(int line) { printf("%lu %d\n", (unsigned long)__builtin_return_address(0) - 1, line); }
int main(void) {
    volatile int x = 1; mark(__LINE__);
    x *= x + 3; x ^= x << 2; mark(__LINE__);
    x *= x + 5; x ^= x << 3; mark(__LINE__);
    x *= x + 7; x ^= x << 4; mark(__LINE__);
    fflush(stdout); return getchar() != EOF;
}"#;

#[test]
fn each_call_has_the_line_that_the_program_prints() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.c"), PROGRAM).unwrap();
    let script = "clang-19 -g -c -emit-llvm a.c; JITDUMPDIR=$PWD exec lli-19 --jit-kind=mcjit a.bc";
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(folder.path());
    let shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut lli = shell.spawn().unwrap();
    let calls = BufReader::new(lli.stdout.take().unwrap()).lines().take(4);
    let calls: Vec<_> = calls.map(Result::unwrap).collect();
    assert_eq!(calls.len(), 4);

    let (pid, now) = (lli.id(), oxprof_host::clock::now());
    let task = Task {
        pid,
        inner_pid: pid,
        start_time: ProcDir::open(pid).unwrap().stat().unwrap().start,
        ..Task::default()
    };
    let (mut jit, mut profile) = (JitNames::default(), Profile::default());
    jit.resolver.want(&task, now);
    jit.resolver.poll_to_end();
    for call in calls {
        let (address, line) = call.split_once(' ').unwrap();
        let address = RuntimeAddress(address.parse().unwrap());
        let location = jit.namer(&task, now).locate(&mut profile, address);
        let source = &profile.locations[location].source;
        assert_eq!(source[0].line.to_string(), line);
        assert_eq!(source[0].function, "main");
    }
    assert!(lli.wait().unwrap().success());
}
