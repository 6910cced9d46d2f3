// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests `top`, and the use of colours, in a real terminal. Each test starts its own tmux server.

use crate::support::*;
use std::time::{Duration, Instant};

struct Terminal(Recording);

impl Terminal {
    fn run(recording: Recording, script: &str) -> Self {
        let terminal = Self(recording);
        // `cat` keeps the window open until the server is stopped.
        let script = format!("oxprof={OXPROF:?}; {script}; cat");
        terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "sh",
            "-c",
            &script,
        ]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        self.0.tool(
            "tmux",
            &[&["-u", "-S", "socket", "-f", "/dev/null"], arguments].concat(),
        )
    }

    /// Presses `keys`, and returns the screen as soon as it shows `wanted`. The deadline only stops
    /// a test that has failed.
    #[track_caller]
    fn press(&self, keys: &[&str], wanted: &str) -> String {
        if !keys.is_empty() {
            self.tmux(&[&["send-keys"], keys].concat());
        }
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            let screen = squeezed(&self.tmux(&["capture-pane", "-p"])).join("\n");
            if screen.contains(wanted) {
                return screen;
            }
            assert!(Instant::now() < deadline, "no `{wanted}` on:\n{screen}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self
            .0
            .command("tmux", &["-S", "socket", "kill-server"])
            .output();
    }
}

#[test]
fn it_sorts_searches_and_follows_calls() {
    let script = "before=$(stty -g); \"$oxprof\" top -i oxprof.data; status=$?
        [ \"$(stty -g)\" = \"$before\" ] && echo restored $status";
    let terminal = Terminal::run(typical().save(), script);
    terminal.press(&[], "Function\n75.0% 75.0 ms 75 75.0% app hash");
    terminal.press(&["s"], "Function\n0.0% 0 0 95.0% app main");
    terminal.press(
        &["/", "WAL", "Enter"],
        "Function\n15.0% 15.0 ms 15 35.0% app walk\n\n",
    );
    terminal.press(&["Enter"], "35 100.0% app caller main");
    terminal.press(&["Down", "Enter"], "50 52.6% app callee parse");
    terminal.press(&["Left", "Left"], "with \"WAL\"");
    terminal.press(&["Tab"], "100 100 app");
    terminal.press(&["Tab", "Tab", "End", "Enter"], "Functions in [kernel]");
    for (columns, lines) in [("5", "2"), ("1", "1"), ("50", "12")] {
        terminal.tmux(&["resize-window", "-x", columns, "-y", lines]);
    }
    terminal.press(&[], "10.0% 10.0 ms 10 10.0% [kernel] sys_");
    terminal.press(&["q"], "restored 0");
}

#[test]
fn colours_are_for_terminals_that_want_them() {
    for (setting, coloured) in [
        ("NO_COLOR=", true),
        ("NO_COLOR=1", false),
        ("TERM=dumb", false),
    ] {
        let terminal = Terminal::run(typical().save(), &format!("{setting} \"$oxprof\" report"));
        terminal.press(&[], "More:");
        let screen = terminal.tmux(&["capture-pane", "-p", "-e"]);
        assert_eq!(screen.contains('\x1b'), coloured, "{setting}");
    }
}

#[test]
fn without_a_terminal_it_prints_one_page() {
    let page = typical().save().run(&["top", "-i", "oxprof.data"]);
    assert_has(&page, &["75.0% app hash"]);
    assert!(!page.contains('\x1b'));
}

#[test]
fn a_report_is_browsed_as_a_tree_and_annotated() {
    let script = format!(
        "cc -g -O1 -fno-optimize-sibling-calls -pthread -o hits '{}/../testing/workloads/hits.c'
        \"$oxprof\" record -N -e page-faults ./hits 3000 700; \"$oxprof\" report --tui",
        env!("CARGO_MANIFEST_DIR")
    );
    let terminal = Terminal::run(Maker::new().save(), &script);
    terminal.press(&[], "hits probed");
    terminal.press(&["a"], "*page = 1;");
    terminal.press(&["Escape"], "hits probed");
    let tree = terminal.press(&["t"], "second");
    let line_of = |name| tree.lines().position(|it| it.ends_with(name)).unwrap();
    assert!(
        line_of(" main") + 1 == line_of("first") && line_of("first") < line_of("second"),
        "{tree}"
    );
}
