// SPDX-License-Identifier: MIT OR Apache-2.0

//! Files that perf records on this machine, compared with what perf itself reports for them.

use crate::support::{Seen, read, read_with, run};
use oxprof_symbols::Search;
use std::collections::BTreeMap;
use std::path::Path;

/// Real programs that fork, exec, load libraries and call the kernel. libc has its symbols or not.
const WORK: &str = "sh -c 'ls -lR /usr/include | sort -R | gzip >/dev/null; \
                    echo \"#include <stdio.h>\" | gcc -O2 -xc -c - -o /dev/null'";

/// Samples and their cost, by event, thread, file and function.
type Table = BTreeMap<[String; 4], (u64, u64)>;

fn add(table: &mut Table, [event, thread, file, function]: [&str; 4], count: u64, cost: u64) {
    let file = file.rsplit('/').next().unwrap().replace(".kallsyms", "");
    // perf differs on purpose in how it shows stubs, symbol versions and unnamed code, so
    // these are left out of the comparison.
    let unnamed = function.starts_with("0x") || function.contains("@plt") || file == "[vdso]";
    let function = function.split('@').next().filter(|_| !unnamed);
    let key = [event, thread, &file, function.unwrap_or_default()];
    let sums = table.entry(key.map(String::from)).or_default();
    *sums = (sums.0 + count, sums.1 + cost);
}

fn perf_report(directory: &Path) -> Table {
    let report = run(
        directory,
        "perf report --stdio --no-children --no-demangle -g none -t '|' -w 20,20,50,200,9000 \
         -F sample,period,comm,dso,sym -i perf.data",
    );
    let (mut table, mut event) = (Table::new(), "");
    for line in report.lines() {
        if let Some((_, name)) = line.split_once(" of event '") {
            event = name.trim_end_matches('\'');
        }
        let fields: Vec<_> = line.split('|').map(str::trim).collect();
        if let (&[count, cost, thread, file, symbol], false) = (&fields[..], line.starts_with('#'))
        {
            let function = oxprof_symbols::demangle(&symbol.as_bytes()[4..]);
            // perf has no file for a kernel address that is in no mapping.
            let is_unmapped = file == "[unknown]" && symbol.starts_with("[k]");
            let file = if is_unmapped { "[kernel]" } else { file };
            let key = [event, thread, file, std::str::from_utf8(&function).unwrap()];
            add(
                &mut table,
                key,
                count.parse().unwrap(),
                cost.parse().unwrap(),
            );
        }
    }
    table
}

fn ours(samples: &[Seen]) -> Table {
    let mut table = Table::new();
    for Seen {
        event,
        thread,
        frames,
        cost,
        ..
    } in samples
    {
        add(
            &mut table,
            [event, thread, &frames[0].0, &frames[0].1],
            1,
            *cost,
        );
    }
    table
}

#[test]
fn functions_counts_and_costs_equal_those_of_perf_report() {
    let directory = tempfile::tempdir().unwrap();
    let ways = [
        // Only root may see the kernel's part of a call chain.
        "-e cpu-clock -g $([ $(id -u) = 0 ] || echo --user-callchains) -o perf.data",
        "-e cpu-clock -e page-faults -z --buildid-mmap -o perf.data",
    ];
    for way in ways {
        run(directory.path(), &format!("perf record -q {way} -- {WORK}"));
        let (profile, samples) = read(&directory.path().join("perf.data"));
        let (ours, theirs) = (ours(&samples), perf_report(directory.path()));
        assert!(ours.keys().filter(|key| !key[3].is_empty()).count() > 20);
        let keys = ours.keys().chain(theirs.keys());
        let rows = keys.map(|key| (key, ours.get(key), theirs.get(key)));
        let different: Vec<_> = rows.filter(|row| row.1 != row.2).collect();
        // Where a function has several symbols, perf may show another. Its counts are the same.
        let nameless = |table: &Table| {
            let rows = different
                .iter()
                .filter_map(|row| Some((&row.0[..3], *table.get(row.0)?)));
            let mut rows: Vec<_> = rows.collect();
            rows.sort();
            rows
        };
        assert!(
            nameless(&ours) == nameless(&theirs) && different.len() < ours.len(),
            "{way}: {different:?} {:?}",
            profile.warnings
        );
    }
}

/// Builds `name`, in which `main` calls `outer`, which calls `function`, which spins.
fn spinner(directory: &Path, name: &str, function: &str) {
    let source = format!(
        "void {function}(void) {{ for (volatile int i = 0; i < 30000000; i++); }}
         void outer(void) {{ {function}(); }} int main(void) {{ outer(); }}"
    );
    run(directory, &format!("echo '{source}' | gcc -xc - -o {name}"));
}

fn count(samples: &[Seen], function: &str) -> usize {
    samples
        .iter()
        .filter(|it| it.frames[0].1 == function)
        .count()
}

#[test]
fn callers_come_through_a_pipe() {
    let directory = tempfile::tempdir().unwrap();
    spinner(directory.path(), "program", "spin");
    run(
        directory.path(),
        "perf record -q -e cpu-clock:u -g --user-callchains -o - ./program | cat >perf.data",
    );
    let (_, samples) = read(&directory.path().join("perf.data"));
    let chains = samples.iter().filter(|sample| {
        let names = sample.frames.iter().map(|frame| &*frame.1);
        names.take(3).eq(["spin", "outer", "main"])
    });
    let spinning = count(&samples, "spin");
    assert!(spinning > 10 && chains.count() + 1 >= spinning);
    assert_eq!(samples[0].event, "cpu-clock:u");
}

#[test]
fn a_rebuilt_program_is_named_from_perfs_cache_or_not_at_all() {
    let directory = tempfile::tempdir().unwrap();
    let (directory, path) = (directory.path(), directory.path().join("perf.data"));
    spinner(directory, "program", "before");
    run(
        directory,
        "perf record -q -e cpu-clock:u -o perf.data ./program",
    );
    spinner(directory, "program", "after");
    let (profile, samples) = read(&path);
    assert_eq!(count(&samples, "before") + count(&samples, "after"), 0);
    assert!(profile.warnings[0].contains("is not the build that was profiled"));

    let search = Search {
        symbol_dirs: vec![directory.join(".debug")],
        debuginfod: false,
    };
    assert!(count(&read_with(&path, &search).unwrap().1, "before") > 10);
}

/// perf reads the build ID when the recording ends, and itself reports `after` here.
#[test]
fn a_program_replaced_during_the_recording_does_not_take_the_new_names() {
    let directory = tempfile::tempdir().unwrap();
    spinner(directory.path(), "program", "before");
    spinner(directory.path(), "new", "after");
    let script = "perf record -q -e cpu-clock:u -o perf.data sh -c './program; mv new program'";
    run(directory.path(), script);
    let (profile, samples) = read(&directory.path().join("perf.data"));
    assert!(samples.len() > 10 && count(&samples, "after") == 0);
    assert!(profile.warnings[0].contains("has been replaced"));
}
