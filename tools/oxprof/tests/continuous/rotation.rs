// SPDX-License-Identifier: MIT OR Apache-2.0

//! Where the samples of a rotating recorder go.

use crate::Folder;

#[test]
fn each_piece_reports_alone_and_each_sample_is_in_one() {
    for bound in ["100ms", "4K"] {
        let folder = Folder::new();
        folder.sh(&format!("record --rotate {bound} -- ./hits 1500 500 300"));
        let pieces = folder.pieces();
        let alone = pieces.iter().map(|it| folder.faults(it));
        let sum = alone.fold([0, 0], |sum, it| [sum[0] + it[0], sum[1] + it[1]]);
        assert!(pieces.len() > 1, "{bound}: {pieces:?}");
        assert_eq!([sum, folder.faults("pieces")], [[1500, 500]; 2], "{bound}");
        let info = folder.info("pieces");
        assert!(
            info["lost"] == 0 && info["taken"] == info["recorded"],
            "{info}"
        );
    }
}

#[test]
fn a_signal_begins_a_new_piece() {
    let folder = Folder::new();
    folder.sh(r#"record --rotate 1h -- sh -c './hits 9 0; until [ -s pieces/* ]; do sleep 0.05; done; sleep 1
        kill -USR2 $PPID; until [ $(ls pieces | wc -l) = 2 ]; do sleep 0.05; done; ./hits 0 4'"#);
    assert_eq!(
        Vec::from_iter(folder.pieces().iter().map(|it| folder.faults(it))),
        [[9, 0], [0, 4]]
    );
}

#[test]
fn only_the_oldest_pieces_are_deleted_and_no_other_file() {
    let folder = Folder::new();
    let size = folder.sh("mkdir pieces; echo mine >pieces/oxprof-notes.data
        record -q --rotate 100ms --keep 16K -- ./hits 3000 10 700; rm pieces/oxprof-notes.data; cat pieces/* | wc -c");
    assert!(
        size.lines().last().unwrap().parse::<u64>().unwrap() <= 16 << 10,
        "{size}"
    );
    let [first, second] = folder.faults("pieces");
    assert!(first < 3000 && second == 10, "{first} {second}");
}

#[test]
fn a_second_recorder_is_refused_the_folder() {
    let said = Folder::new()
        .sh("record --rotate 1h -- sh -c '! oxprof record --rotate 1h -o pieces -- true'");
    assert!(
        said.contains("another recorder is writing to pieces"),
        "{said}"
    );
}

/// Large new programs make the recorder free its idle files, which takes five seconds and a later sample.
#[test]
fn a_file_that_the_recorder_has_forgotten_gets_its_names_again() {
    let folder = Folder::new();
    folder.sh(
        r#"record --rotate 100ms -- sh -c './hits 9 0; for copy in 1 2 3 4 5 6 7 8 9 10 11 12; do
            cp "$OXPROF" big$copy; sleep 0.1; ./big$copy -V >/dev/null; sleep 0.2; rm big$copy
        done; sleep 6; sleep 1; ./hits 0 4'"#,
    );
    assert_eq!(folder.faults("pieces"), [9, 4]);
}

/// The recorder remembers a process for ten seconds after its exit.
#[test]
fn a_jvm_that_has_exited_leaves_no_agent_files_while_the_run_goes_on() {
    let folder = Folder::new();
    folder.sh(r#"javac -d . "$TESTING"/workloads/java/work/*.java
        oxprof record -F 100 --no-cache --rotate 1s -o pieces -- sh -ec '
            java work.Hot 99000 & until grep -o "/.*jit-.*dump" /proc/$!/maps >dump; do sleep 0.1; done
            test -e $(cat dump); sleep 1; kill $!
            while [ -e $(cat dump) ]; do sleep 0.01; done'"#);
    assert!(folder.sh("oxprof report -i pieces").contains("work.Hot"));
}
