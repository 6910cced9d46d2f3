// SPDX-License-Identifier: MIT OR Apache-2.0

//! Rotation and pushing, with this machine's perf events.
//!
//! The event is `page-faults`, of which the workload `hits` has a known number under each of two callers.

mod push;
mod rotation;

use serde_json::Value;
use std::process::Command;
use tempfile::TempDir;

const TESTING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../testing");

/// The shell functions of each script. `serve OPTION...` starts the stand-in for Pyroscope, and sets `$url`.
const FUNCTIONS: &str = r#"
    record() { oxprof record -e page-faults --no-cache -o pieces "$@"; }
    await() { until eval "$1" >/dev/null 2>&1; do sleep 0.05; done; }
    serve() {
        "$TESTING/pyroscope-stand-in" server "$@" >>server.log 2>&1 & server=$!
        await '[ -s server/port ]'; url=http://127.0.0.1:$(cat server/port)
    }
"#;

/// A folder that has the workload.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let this = Self(TempDir::new().unwrap());
        this.sh("cc -O1 -fno-optimize-sibling-calls -pthread -o hits \"$TESTING/workloads/hits.c\"; ln -s \"$OXPROF\" .");
        this
    }

    /// Runs `script`, kills what it leaves behind, and returns what it has written to either output.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let wrapper = r#"rm -f passed; PATH=$PWD:$PATH
            timeout -s KILL 200 sh -c 'sh -ec "$0" >said 2>&1 && : >passed; kill -9 0' "$0"; cat said; test -e passed"#;
        let mut shell = Command::new("sh");
        shell
            .args(["-c", wrapper, &format!("{FUNCTIONS}{script}")])
            .current_dir(&self.0);
        shell
            .env("TESTING", TESTING)
            .env("OXPROF", env!("CARGO_BIN_EXE_oxprof"));
        let output = shell
            .env("DEBUGINFOD_URLS", "")
            .env("no_proxy", "127.0.0.1")
            .output()
            .unwrap();
        let said = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{script}\n{said}");
        said
    }

    fn info(&self, input: &str) -> Value {
        serde_json::from_str(&self.sh(&format!("oxprof info --json -i {input} 2>/dev/null")))
            .unwrap()
    }

    /// The faults that `input` has from each of the workload's two callers.
    fn faults(&self, input: &str) -> [u64; 2] {
        let folded = self.sh(&format!(
            "oxprof export --format folded -i {input} 2>/dev/null || :"
        ));
        ["first", "second"].map(|caller| {
            let counts = folded
                .lines()
                .filter_map(|it| it.split_once(&format!(";main;{caller};probed ")));
            counts.map(|it| it.1.parse::<u64>().unwrap()).sum()
        })
    }

    fn pieces(&self) -> Vec<String> {
        self.sh("ls pieces/*").lines().map(String::from).collect()
    }
}
