// SPDX-License-Identifier: MIT OR Apache-2.0

//! Checks how the output file is created: a run that fails must never destroy an earlier file.

use oxprof_host::Output;
use oxprof_profile::Profile;
use oxprof_recording::{MAGIC, Writer};
use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};

#[test]
fn only_a_finished_recording_moves_the_earlier_one_aside() {
    let folder = tempfile::tempdir().unwrap();
    let (path, old) = (folder.path().join("data"), folder.path().join("data.old"));
    fs::write(&path, "second").unwrap();
    fs::write(&old, "first").unwrap();

    let mut failed = Writer::create(&path).unwrap();
    failed.flush(&Profile::default()).unwrap();
    drop(failed);
    assert_eq!(fs::read(&path).unwrap(), b"second");
    assert_eq!(fs::read(&old).unwrap(), b"first");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);

    let writer = Writer::create(&path).unwrap();
    writer.finish(&Profile::default()).unwrap();
    assert!(fs::read(&path).unwrap().starts_with(&MAGIC));
    assert_eq!(fs::read(&old).unwrap(), b"second");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_link_is_replaced_and_its_target_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (link, target) = (folder.path().join("link"), folder.path().join("target"));
    fs::write(&target, "precious").unwrap();
    symlink(&target, &link).unwrap();
    let mut output = Output::plain(&link).unwrap();
    output.write_all(b"new").unwrap();
    output.publish().unwrap();
    assert_eq!(fs::read(&target).unwrap(), b"precious");
    assert_eq!(fs::read(&link).unwrap(), b"new");
}

#[test]
fn what_cannot_be_written_is_named_with_its_remedy() {
    let folder = tempfile::tempdir().unwrap();
    let error = |path: &std::path::Path| Writer::create(path).err().unwrap().to_string();
    assert!(error("/dev/full".as_ref()).contains("the disk is full; free some space"));
    assert!(error(&folder.path().join("no/data")).contains("its folder does not exist"));
    assert!(error(folder.path()).contains("is not a file"));
}
