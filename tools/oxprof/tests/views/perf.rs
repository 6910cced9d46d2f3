// SPDX-License-Identifier: MIT OR Apache-2.0

//! Records a real program with `perf record`, and compares our figures with those of `perf report`.

use crate::export::{callgrind_counts, pprof_counts};
use crate::support::*;

/// The program runs for a quarter of a second of CPU time, which is about 1,000 sampling periods
/// however fast or busy the machine is.
const SOURCE: &str = "\
volatile unsigned long sink;
static inline __attribute__((always_inline)) void mix(unsigned long i) { sink = sink * 31 + i; }
__attribute__((noinline)) void leaf(int n) { for (int i = 0; i < n; i++) mix(i); }
__attribute__((noinline)) void recurse(int depth) {
    for (int i = 0; i < 20000; i++) sink++;
    if (depth) recurse(depth - 1); else leaf(100000);
    sink++;
}
#include <sys/resource.h>
int main(void) { struct rusage used = {}; for (int i = 0; !used.ru_utime.tv_sec && used.ru_utime.tv_usec < 250000; i++) { getrusage(RUSAGE_SELF, &used); recurse(i % 8); leaf(50000); } }
";

#[test]
fn functions_totals_and_lines_equal_perfs() {
    let recording = Maker::new().save();
    std::fs::write(recording.beside("real.c"), SOURCE).unwrap();
    recording.tool(
        "cc",
        &[
            "-O0",
            "-g",
            "-fno-omit-frame-pointer",
            "-o",
            "real",
            "real.c",
        ],
    );
    let record = [
        "record",
        "-N",
        "--no-bpf-event",
        "-e",
        "cpu-clock:u",
        "-c",
        "250000",
        "-g",
        "--user-callchains",
        "-o",
        "oxprof.data",
        "./real",
    ];
    recording.tool("perf", &record);
    let perf = |options: &[&str]| -> Vec<Vec<String>> {
        let report = [
            "report",
            "-i",
            "oxprof.data",
            "--stdio",
            "-q",
            "-n",
            "-g",
            "none",
            "--no-inline",
            "--dsos",
            "real",
        ];
        let lines = squeezed(&recording.tool("perf", &[&report, options].concat()));
        let rows = lines.iter().filter(|line| !line.is_empty());
        rows.map(|line| line.split(' ').map(str::to_owned).collect())
            .collect()
    };

    let ours = recording.counts("function", &[]);
    let whole: u64 = ours.values().map(|[own, _]| own).sum();
    assert!(whole > 100, "{ours:?}");
    let rows = perf(&["--children", "--sort", "symbol"]);
    let exports = [callgrind_counts(&recording), pprof_counts(&recording, &[])];
    for name in ["main", "recurse", "leaf"] {
        let row = rows.iter().find(|row| row[4] == name).unwrap();
        let [own, total] = ours[name];
        assert_eq!(row[2], own.to_string(), "{name}");
        assert_eq!(
            row[0],
            format!("{:.2}%", 100.0 * total as f64 / whole as f64),
            "{name}"
        );
        assert_eq!(
            [exports[0][name], exports[1][name]],
            [ours[name]; 2],
            "{name}"
        );
    }

    let lines = recording.rows(&["report", "--by", "line", "--file", "real"]);
    let perf_lines = perf(&["--no-children", "--sort", "srcline"]);
    for line in [2, 3, 5] {
        let here = lines
            .iter()
            .filter(|row| row["line"] == line && text(&row["source"]).ends_with("real.c"));
        let theirs = perf_lines.iter();
        let theirs = theirs.filter(|row| row[2] == format!("real.c:{line}"));
        let ours: u64 = here.map(|row| count(row, "self")).sum();
        assert!(ours > 0);
        assert_eq!(
            ours,
            theirs
                .map(|row| row[1].parse::<u64>().unwrap())
                .sum::<u64>(),
            "line {line}"
        );
    }
    assert!(recording.counts("function", &["--inline"])["mix (inlined)"][0] > 0);
    let annotated = recording.tool("callgrind_annotate", &["callgrind.out"]);
    assert!(
        squeezed(&annotated)
            .iter()
            .any(|line| line.contains("%) for (int i = 0; i < 20000")),
        "{annotated}"
    );
    let by_line = pprof_counts(&recording, &["-lines"]);
    assert!(
        by_line
            .keys()
            .any(|name| name.starts_with("recurse ") && name.ends_with("real.c:5"))
    );
}
