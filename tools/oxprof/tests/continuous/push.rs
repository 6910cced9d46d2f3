// SPDX-License-Identifier: MIT OR Apache-2.0

//! `--push`, against a stand-in for Pyroscope on loopback.

use crate::Folder;
use serde_json::Value;

/// A command that has its faults, and then waits until they have been pushed.
const WORK: &str = r#"-- sh -c './hits 300 70 1000 # secret-argument
    sleep 0.5; for piece in $(ls pieces | grep unsent); do while [ -e pieces/$piece ]; do sleep 0.1; done; done
    until [ $(ls pieces | grep -c unsent) -le 1 ]; do sleep 0.1; done'"#;

/// What the server has taken.
fn taken(folder: &Folder) -> Vec<Value> {
    let lines = folder.sh("cat server/taken");
    lines
        .lines()
        .map(|it| serde_json::from_str(it).unwrap())
        .collect()
}

/// The faults of the two callers, as `go tool pprof` reads them from what the server has taken.
fn pushed_faults(folder: &Folder) -> [u64; 2] {
    let traces = folder.sh("go tool pprof -symbolize=none -sample_index=0 -traces server/*.pprof");
    let words = Vec::from_iter(traces.split_whitespace());
    ["first", "second"].map(|caller| {
        let stacks = words.windows(3).filter(|it| it[1..] == ["probed", caller]);
        stacks.map(|it| it[0].parse::<u64>().unwrap()).sum()
    })
}

#[test]
fn what_is_pushed_has_the_recordings_totals_and_labels_and_no_command_line() {
    let folder = Folder::new();
    let said = folder.sh(&format!(
        r#"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
            -addext subjectAltName=IP:127.0.0.1 -keyout key -out certificate; cat key certificate >pem
        serve --tls pem --tenant team-a --authorization "Basic $(printf 'me:p"a\\ss' | base64)"
        printf '\357\273\277me:p"a\\ss\r\n' >login
        CURL_CA_BUNDLE=certificate record --rotate 200ms --push https:${{url#*:}} --credentials login \
            --tenant team-a --label region=eu {WORK}"#
    ));
    assert_eq!(pushed_faults(&folder), [300, 70], "{said}");
    let (taken, host) = (taken(&folder), folder.sh("uname -n"));
    let total: u64 = taken
        .iter()
        .map(|it| it["sums"]["samples"].as_u64().unwrap())
        .sum();
    assert!(
        said.contains(&format!("pushed {total} samples")),
        "{total}: {said}"
    );
    assert!(folder.info("pieces")["recorded"] == total || said.contains("wait for the next run"));
    assert!(
        taken
            .iter()
            .all(|it| it["labels"]["region"] == "eu" && it["labels"]["host"] == host.trim())
    );
    let texts = folder.sh("for it in server/*.pprof; do gzip -dc <$it; done | strings");
    assert!(
        texts.contains("probed") && !texts.contains("secret-argument") && !texts.contains("1000")
    );
}

#[test]
fn a_certificate_that_is_not_trusted_gets_no_profile() {
    let folder = Folder::new();
    let said = folder.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout pem -out - >>pem
        serve --tls pem; record --rotate 200ms --push https:${url#*:} -- ./hits 300 70 1000; test ! -e server/taken");
    assert!(
        said.contains("certificate") && said.contains("wait for the next run"),
        "{said}"
    );
}

#[test]
fn passing_errors_are_tried_again_and_a_refusal_is_counted() {
    let folder = Folder::new();
    let said = folder.sh(&format!(
        r"serve --authorization 'Bearer token'; printf '503\n429\nsilence\n' >server/answers
        OXPROF_PUSH_CREDENTIALS=token record --rotate 200ms --push $url {WORK}"
    ));
    assert_eq!(pushed_faults(&folder), [300, 70], "{said}");
    assert!(
        said.contains("1 requests without an answer were repeated"),
        "{said}"
    );

    let said = folder.sh(
        "rm -r pieces server; serve; echo '422 invalid_argument: bad' >server/answers
        record --push $url -- ./hits 300 70; test ! -e server/taken",
    );
    let recorded = &folder.info("pieces")["recorded"];
    assert!(
        said.contains(&format!("{recorded} samples were refused")),
        "{said}"
    );
}

#[test]
fn the_next_run_sends_what_a_killed_recorder_has_left_and_nothing_twice() {
    let folder = Folder::new();
    folder.sh(r#"serve; kill $server; wait $server || :
        record --rotate 300ms --push $url -- sh -c './hits 300 70 1000; sleep 2.5; ./hits 0 0; kill -9 $PPID' || :"#);
    assert_eq!(folder.faults("pieces"), [300, 70]);
    for _ in 0..2 {
        folder.sh(r#"serve; record --rotate 1h --push $url -- sh -c \
            'until [ $(ls pieces | grep -c unsent) -le 1 ]; do sleep 0.1; done'"#);
        assert_eq!(pushed_faults(&folder), [300, 70]);
    }
}

#[test]
fn the_stand_in_takes_what_pyroscopes_own_client_sends() {
    let folder = Folder::new();
    folder.sh(r#"serve --tenant team-a --authorization "Basic $(printf me:pass | base64)"
        "$TESTING/setup/pyroscope-client" -c "if True:
            import os, pyroscope
            pyroscope.configure(application_name='shop', server_address='$url', tags={'region': 'eu'}, upload_interval=1,
                basic_auth_username='me', basic_auth_password='pass', tenant_id='team-a')
            while not os.path.exists('server/taken'):
                sum(range(1000))
            pyroscope.shutdown()""#);
    let first = &taken(&folder)[0];
    assert!(
        first["labels"]["service_name"] == "shop" && first["labels"]["region"] == "eu",
        "{first}"
    );
}
