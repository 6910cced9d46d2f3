// SPDX-License-Identifier: MIT OR Apache-2.0

//! `diff --fail-above`, on runs whose costs are given.

use crate::support::*;

const NAME: &str = "a|b`c@team";

/// The exit status and the output of the gate, for runs in which one function has these numbers of samples.
fn gate(old: &[u64], new: &[u64], options: &[&str]) -> (i32, String) {
    let run = |&samples: &u64| {
        let mut maker = Maker::new();
        maker.add(samples, &format!("main {NAME}"));
        maker.add(9000, "main steady");
        maker.save()
    };
    let [old, new] = [old, new].map(|runs| Vec::from_iter(runs.iter().map(run)));
    let mut diff = old[0].command(OXPROF, &[&["diff"], options].concat());
    diff.arg("--old").args(old.iter().map(|it| &it.path));
    let output = diff
        .arg("--new")
        .args(new.iter().map(|it| &it.path))
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
    )
}

const CALM: [u64; 5] = [1000, 1010, 990, 1005, 995];
const SLOWER: [u64; 5] = [1100, 1110, 1090, 1105, 1095];

#[test]
fn a_regression_must_pass_both_the_bound_and_the_spread_of_the_runs() {
    let status = |old: &[u64], new: &[u64], bound| gate(old, new, &["--fail-above", bound]).0;
    assert_eq!(status(&CALM, &SLOWER, "5"), 3);
    assert_eq!(status(&CALM, &SLOWER, "15%"), 0);
    assert_eq!(status(&SLOWER, &CALM, "5"), 0);
    assert_eq!(status(&CALM, &[700, 1500, 900, 1300, 1100], "5"), 0);
    // One run on each side shows no spread, so the noise is that of sampling.
    assert_eq!(
        [status(&[100], &[110], "5"), status(&[1000], &[1500], "5")],
        [0, 3]
    );
    assert_eq!(gate(&CALM, &SLOWER, &[]).0, 0);
}

#[test]
fn markdown_keeps_a_name_in_its_cell() {
    let (status, text) = gate(&CALM, &SLOWER, &["--fail-above", "5", "--markdown"]);
    assert!(
        status == 3 && text.starts_with("### Regression above 5%"),
        "{text}"
    );
    let rows = Vec::from_iter(text.lines().filter(|it| it.starts_with('|')));
    let cells = |row: &str| row.replace("\\|", "").matches('|').count();
    assert!(rows.iter().all(|it| cells(it) == cells(rows[0])), "{text}");
    assert!(rows[2].contains(r"`` a\|b`c@team ``"), "{text}");
}
