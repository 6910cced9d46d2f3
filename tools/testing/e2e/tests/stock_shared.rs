// SPDX-License-Identifier: MIT OR Apache-2.0

//! What other users' programs and file systems can cost a recording: their own names, and no more.

use oxprof_e2e::{AWAIT, Scratch};

/// Makes the folder usable by the user 4001, and `$as_user` run a command as that user.
const SET_UP: &str = r#"chmod 777 .; cp $W/split $W/run-until $W/unruly $W/toy-jit .; mkdir m
    as_user="setpriv --reuid 4001 --regid 4001 --clear-groups"
    spin="./run-until sample_received 300"
    "#;

#[test]
fn a_users_own_fuse_mount_and_private_programs_get_names() {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "{SET_UP}{AWAIT} $W/fuse-one m split 4001
        install -o 4001 -m 700 split private; install -m 711 split closed
        oxprof record -e timer -a & await oxprof.data
        for program in m/fused ./private ./closed; do $as_user $program 1; done
        kill $!; wait $!; umount m"
    ));
    let stacks = scratch.folded("oxprof.data");
    for name in ["fused", "private", "closed"] {
        let is_named = |it: &[String]| it[0] == name && it.contains(&"heavy".into());
        assert!(stacks.count(is_named) > 0, "{name}: {stacks:?}");
    }
}

#[test]
fn a_file_system_that_never_answers_costs_only_its_own_names() {
    let scratch = Scratch::new();
    // The server is killed only after both recordings have ended, and their output has been closed.
    let said = scratch.sh(&format!(
        r#"{SET_UP}{AWAIT} server=$($W/fuse-one m split 4001 stall)
        sh -c 'echo $$ >pid; exec oxprof record -e timer -a' 2>&1 | cat & await oxprof.data
        $as_user m/stalled 1; $as_user ./split 1
        for helper in $(pgrep oxprof-files); do
            grep -hE '^(Uid|CapEff)|Max data' /proc/$helper/status /proc/$helper/limits | xargs
        done
        kill $(cat pid); wait $!
        oxprof record -e timer -o next.data -- true
        kill $server; umount -l m"#
    ));
    assert!(
        said.contains("m/stalled stays unnamed: it could not be read in time"),
        "{said}"
    );
    for user in ["4001", "65535"] {
        let rights = format!("Uid: {} CapEff: {:016}", [user; 4].join(" "), 0);
        let limit = format!("Max data size {}", 2u64 << 30);
        assert!(said.contains(&format!("{rights} {limit}")), "{said}");
    }
    let stacks = scratch.folded("oxprof.data");
    let named = |name| stacks.count(|it| it[0] == name && it.contains(&"heavy".into()));
    assert!(stacks.count(|it| it[0] == "stalled") > 0, "{stacks:?}");
    assert!(named("stalled") == 0 && named("split") > 0, "{stacks:?}");
}

#[test]
fn a_reader_that_has_stalled_does_not_keep_the_recorder() {
    // The command fills what room the pipe has left.
    let said = Scratch::new().sh(
        "mkfifo pipe; exec 3<>pipe; head -c 61440 /dev/zero >&3
        ! oxprof record -e timer -g -a --duration 1 -o pipe -- sh -c 'exec head -c 9999 /dev/zero >&3' 2>&1
        oxprof record -e timer -- true",
    );
    assert!(said.contains("has stopped taking data"), "{said}");
}

#[test]
fn a_symbol_table_in_a_hole_is_not_read() {
    let said = Scratch::new().sh(&format!(
        "{SET_UP} ./unruly inflate split; oxprof record -e timer -- $spin ./split 600 2>&1"
    ));
    assert!(said.contains("lies in a hole"), "{said}");
}

#[test]
fn a_process_that_keeps_changing_its_file_spoils_only_its_own_frames() {
    let scratch = Scratch::new();
    scratch.sh(SET_UP);
    // On a busy host, many samples come before the program has changed its file again.
    let mut amounts = [6000, 12_000, 24_000, 48_000].into_iter();
    assert!(amounts.any(|amount| {
        let said = scratch.sh(&format!(
            "oxprof record -e timer -g --no-cache -- sh -c '
                ./run-until sample_received {amount} ./unruly touch
                ./run-until sample_received 300 ./split 600' 2>&1"
        ));
        said.contains("some frames of unruly")
    }));
    let info = scratch.info("oxprof.data");
    assert!(oxprof_e2e::number(&info, "files") < 6000, "{info}");
    let stacks = scratch.folded("oxprof.data");
    assert!(stacks.through(&["heavy"]) > 0, "{stacks:?}");
}

#[test]
fn an_unmount_right_after_an_exit_succeeds_and_frees_the_device() {
    let scratch = Scratch::new();
    let image = r#"modprobe -d "$OXPROF_KERNEL" -a loop squashfs
        mkdir m tree; cp $W/no-id/alpha tree; mksquashfs tree image -quiet -no-progress
        device=$(losetup -f --show image); export TRUTH=/dev/null
        "#;
    scratch.sh(&format!(
        "{image} oxprof record -e timer -F 4000 -- $W/unruly unmount m/alpha $device 60
        losetup -d $device"
    ));
    assert!(scratch.folded("oxprof.data").through(&["alpha_inner"]) > 0);

    // This reader never releases a cookie.
    Scratch::new().sh(&format!(
        "{image} exec 3</dev/oprofile/stream; echo 1 >/dev/oprofile/enable
        until grep -q m/alpha /dev/oprofile/cookies; do $W/unruly unmount m/alpha $device 1; done
        losetup -d $device"
    ));
}

#[test]
fn a_users_jit_has_names_even_if_it_has_exited_before_it_is_noticed() {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "{SET_UP}{AWAIT} oxprof record -e timer -a & await oxprof.data
        kill -STOP $!; $as_user ./toy-jit dump brief:200; kill -CONT $!; kill $!; wait $!"
    ));
    let stacks = scratch.folded("oxprof.data");
    assert!(stacks.through(&["brief"]) > 0, "{stacks:?}");
}

#[test]
fn a_running_file_whose_cookie_is_forgotten_gets_a_new_one() {
    let said = Scratch::new().sh(r#"forget() {
            perl -e 'print ioctl(STDIN, 0xbc06, $_ = pack("L*", @ARGV)) ? "done " : "$! "' "$@" <&3
        }
        cookies() { awk '/\/app$/ { print $1 }' /dev/oprofile/cookies; }
        cp $W/split app; exec 3</dev/oprofile/stream; echo 1 >/dev/oprofile/enable
        cat <&3 >/dev/null & reader=$!; ./app 600 >/dev/null &
        until [ "$(cookies)" ]; do sleep 0.1; done
        forget 2 99 98; forget 16385; forget 1 99999; sleep 1.2; printf "$(cookies | wc -l) "
        forget 1 $(($(cookies)))
        until [ $(cookies | wc -l) = 2 ]; do sleep 0.1; done
        kill $! $reader"#);
    assert_eq!(said, "Invalid argument Invalid argument done 1 done ");
}
