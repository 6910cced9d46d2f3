// SPDX-License-Identifier: MIT OR Apache-2.0

//! A recorder that is left on: its pieces against the driver's counts, a full disk, and the service's
//! sandbox. `make soak` sets `OXPROF_SOAK=full`, which makes the first test last for an hour.

use oxprof_e2e::{Scratch, number};
use serde_json::Value;
use std::time::Duration;

const TESTING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Runs programs from files that no earlier round has had, in cgroups that come and go, and with a module.
const CHURN: &str = r#"exec unshare -m bash -ec '
    mkdir groups; mount -t cgroup2 none groups; export TRUTH=/dev/null
    for ((round = 0; ; round++)); do
        mkdir groups/job@$round.service; cp $W/hits hits$round; echo $round >>hits$round
        (echo $BASHPID >groups/job@$round.service/cgroup.procs; ./hits$round 200 100; $W/static/alpha 20)
        rm hits$round; rmdir groups/job@$round.service
        ((round % 16)) || { insmod $OXPROF_MODULES/test/variants/alpha.ko milliseconds=20; rmmod alpha; }
        echo >>rounds; sleep 0.3
    done'"#;

/// The private memory of the recorder and its helpers in KiB, and their descriptors.
fn usage(scratch: &Scratch) -> [u64; 2] {
    let text = scratch.sh("for pid in $(pidof oxprof); do
            echo $(awk '/^RssAnon/ { print $2 }' /proc/$pid/status) $(ls /proc/$pid/fd | wc -l)
        done 2>/dev/null | awk 'NF == 2 { kib += $1; open += $2 } END { print kib; print open }'");
    let mut numbers = text.lines().map(|it| it.parse().unwrap());
    [(); 2].map(|()| numbers.next().unwrap())
}

#[test]
fn the_pieces_and_the_server_have_each_of_the_drivers_samples_once() {
    let full = std::env::var_os("OXPROF_SOAK").is_some_and(|it| it == "full");
    let (step, piece) = if full {
        (60_000, "10s")
    } else {
        (60, "1500ms")
    };
    let scratch = Scratch::new();
    let serve = || Some(scratch.spawn(&format!("exec {TESTING}/pyroscope-stand-in server")));
    let mut _server = serve();
    scratch.sh("until [ -s server/port ]; do sleep 0.1; done");
    let churn = scratch.spawn(CHURN);
    scratch.sh("until [ -s rounds ]; do sleep 0.1; done");
    let _recorder = scratch.spawn(&format!(
        "XDG_CACHE_HOME=$PWD/cache oxprof record -a -F 250 --rotate {piece} -o pieces \
            --push http://127.0.0.1:$(cat server/port) 2>said & echo $! >pid; wait $!; : >ended"
    ));
    scratch.sh("until ls pieces/* >/dev/null 2>&1; do sleep 0.1; done");
    let mut used = Vec::new();
    for minute in 1..=60 {
        std::thread::sleep(Duration::from_millis(step));
        match minute {
            20 => _server = None,
            30 => _server = serve(),
            _ => {}
        }
        if full {
            used.push(usage(&scratch));
            println!(
                "minute {minute}: KiB and descriptors {:?}",
                used[minute - 1]
            );
        }
    }
    drop(churn);
    let has_all = if full {
        "[ $(ls pieces | grep -c unsent) -le 1 ]"
    } else {
        ":"
    };
    scratch.sh(&format!(
        "until grep -qs job server/taken && {has_all}; do sleep 0.5; done"
    ));
    scratch.sh("kill -TERM $(cat pid); until [ -e ended ]; do sleep 0.1; done");
    let info = scratch.info("pieces");
    println!(
        "{}{info}",
        scratch.sh("tail -n 20 said; ls pieces | wc -l; wc -l rounds; du -sk pieces")
    );
    assert!(number(&info, "recorded") > 0 && scratch.sh("ls pieces").lines().count() > 1);

    // What the recorder has not sent by its end is left on the disk.
    let sent =
        scratch.sh("for it in $(ls pieces/* | grep -v unsent); do oxprof info --json -i $it; done");
    let sent = serde_json::Deserializer::from_str(&sent).into_iter::<Value>();
    let sent: u64 = sent.map(|it| number(&it.unwrap(), "recorded")).sum();
    let taken = scratch.sh("cat server/taken");
    let samples = |line| {
        number(
            &serde_json::from_str::<Value>(line).unwrap()["sums"],
            "samples",
        )
    };
    let arrived: u64 = taken.lines().map(samples).sum();
    println!("the server has {arrived} samples, and the finished pieces {sent}");
    assert!(
        (sent..=number(&info, "recorded")).contains(&arrived),
        "{arrived}: {sent}"
    );
    assert!(taken.contains(r#""service_name": "job""#), "{taken}");
    if full {
        // Helpers come and go, so the least of ten minutes is compared.
        for (column, slack) in [(0, 2048), (1, 8)] {
            let least = |minutes: &[[u64; 2]]| minutes.iter().map(|it| it[column]).min().unwrap();
            assert!(
                least(&used[50..]) <= least(&used[10..20]) * 11 / 10 + slack,
                "{used:?}"
            );
        }
    }
}

#[test]
fn a_full_disk_costs_old_pieces_or_counted_samples_and_ends_nothing() {
    let scratch = Scratch::new();
    // The filler takes whatever room there is, again and again.
    let script = |options: &str| {
        format!(
            "mkdir -p disk; mount -t tmpfs -o size=600k none disk
            oxprof record -e syscalls:sys_enter_close --rotate 200ms {options} -o disk/pieces -- sh -c '
                $W/hits 50 0 20000; cat /dev/zero >disk/filler; $W/hits 50 0 30000; rm disk/filler; sleep 0.5; $W/hits 0 7' 2>said
            rm -rf pieces; cp -r disk/pieces .; umount disk; cat said"
        )
    };
    let said = scratch.sh(&script(""));
    let info = scratch.info("pieces");
    assert!(
        number(&info["lost_by_cause"], "disk_full") > 0 && said.contains("lost"),
        "{said}{info}"
    );
    assert_eq!(scratch.folded("pieces").through(&["second", "probed"]), 7);

    let said = scratch.sh(&script("--keep 1G"));
    assert!(said.contains("the oldest piece was deleted"), "{said}");
    assert_eq!(scratch.folded("pieces").through(&["second", "probed"]), 7);
}

/// The guest's first process is not systemd, so root's own manager runs the unit. It applies the same sandbox.
#[test]
fn the_service_names_other_users_code_and_leaves_the_driver_free() {
    let scratch = Scratch::new();
    let script = format!(
        r#"mount -t cgroup2 none /sys/fs/cgroup; mkdir /sys/fs/cgroup/manager; mount -t tmpfs none /var/lib
        export XDG_RUNTIME_DIR=/var/lib/run XDG_CONFIG_HOME=/var/lib XDG_STATE_HOME=/var/lib
        mkdir -p /run/systemd/system /var/lib/run /var/lib/systemd/user
        sed "s,@BINDIR@/oxprof,$(command -v oxprof),; s/FREQUENCY=19/FREQUENCY=200/; /^Condition/d" \
            {TESTING}/../packaging/oxprof.service >/var/lib/systemd/user/oxprof.service
        (echo $BASHPID >/sys/fs/cgroup/manager/cgroup.procs; exec /lib/systemd/systemd --user --unit=oxprof.service) &
        trap 'kill $!; wait; rm -r /run/systemd' EXIT
        until ls /var/lib/oxprof/*; do sleep 0.2; done

        chmod 755 .; mkdir -m 700 home; cp $W/split $W/toy-jit home; chown -R 4001 home
        oxprof record --backend driver -- /usr/bin/setpriv --reuid 4001 \
            sh -c 'timeout 1 home/split 600; home/toy-jit map compiled:1000'
        systemctl --user stop oxprof; cp -r /var/lib/oxprof pieces"#
    );
    std::fs::write(scratch.path().join("script"), script).unwrap();
    scratch.sh("unshare -m bash -e script");
    scratch.info("oxprof.data");
    let stacks = scratch.folded("pieces");
    for frames in [
        &["main", "round_", "heavy_caller", "heavy"][..],
        &["compiled"],
        &["do_syscall_64"],
    ] {
        assert!(stacks.through(frames) > 0, "{frames:?}: {stacks:?}");
    }
}
