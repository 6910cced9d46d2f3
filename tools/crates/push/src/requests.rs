// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a piece into requests of Pyroscope's `/ingest`.
//!
//! The server takes the service and the labels from the request's `name`, as in `web{host=a}`. That syntax has
//! no escapes. The limits below are the server's defaults.

use anyhow::Result;
use oxprof_profile::text::printable;
use oxprof_profile::{CgroupName, Process};
use oxprof_views::export::pprof::{self, Limits};
use oxprof_views::{Analysis, Detail, Tally};
use std::collections::BTreeMap;
use std::path::Path;

/// The server allows 16,000 samples in a profile, and a burst of 2 MiB before they are compressed.
const LIMITS: Limits = Limits {
    samples: 16_000,
    bytes: 1 << 20,
};
const MAX_KEY_BYTES: usize = 1024;
const MAX_VALUE_BYTES: usize = 2048;
/// The service of the processes that belong to no systemd service and no container.
const OTHER: &str = "other";

/// A label that the user has given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label(String, String);

impl std::str::FromStr for Label {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) = text
            .split_once('=')
            .ok_or("expected KEY=VALUE, as in region=eu")?;
        let (key, value) = (key.trim(), value.trim());
        let is_key = key.starts_with(|c: char| c.is_ascii_alphabetic())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !is_key || key.len() > MAX_KEY_BYTES {
            return Err("a key begins with a letter, and has only letters, digits and _");
        }
        if value.is_empty() || value != label_value(value) {
            return Err("a value has 1 to 2,048 bytes, and no comma, brace or control character");
        }
        Ok(Self(key.into(), value.into()))
    }
}

/// `text` with `_` in the place of what a label's value cannot hold.
fn label_value(text: &str) -> String {
    let fitting = text
        .char_indices()
        .take_while(|(at, c)| at + c.len_utf8() <= MAX_VALUE_BYTES);
    fitting
        .map(|(_, c)| {
            if c.is_control() || ",{}".contains(c) {
                '_'
            } else {
                c
            }
        })
        .collect()
}

/// One profile for the server.
pub struct Request {
    /// What follows the `?` of the URL.
    pub query: String,
    /// The profile in pprof's format.
    pub body: Vec<u8>,
    /// How many samples it stands for.
    pub samples: u64,
}

/// The `name` of the series that the samples of `process` belong to. The user's labels override ours.
fn series(process: &Process, host: &str, given: &[Label]) -> String {
    let cgroup = CgroupName::of(&process.cgroup);
    let container = cgroup
        .container
        .map(|(runtime, id)| format!("{runtime}:{id}"));
    let unit = cgroup
        .unit
        .as_deref()
        .and_then(|it| it.strip_suffix(".service"));
    // The instances of one template, such as `getty@tty1`, are one service.
    let service = unit
        .and_then(|it| it.split('@').next())
        .or(container.as_deref())
        .unwrap_or(OTHER);
    let own = [
        ("service_name", Some(service)),
        ("host", Some(host)),
        ("container", container.as_deref()),
    ];
    let own = own
        .into_iter()
        .filter_map(|(key, value)| Some((key, label_value(value.filter(|it| !it.is_empty())?))));
    let labels = BTreeMap::from_iter(own.chain(given.iter().map(|it| (&*it.0, it.1.clone()))));
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() || "_.-/".contains(c) {
            c
        } else {
            '_'
        }
    };
    let name = String::from_iter(
        labels
            .get("service_name")
            .map_or(OTHER, String::as_str)
            .chars()
            .map(plain),
    );
    let labels = Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}")));
    format!("{name}{{{}}}", labels.join(","))
}

/// The requests for `piece`. They are the same each time, and in the same order.
pub fn of(piece: &Path, labels: &[Label]) -> Result<Vec<Request>> {
    let mut tally = Tally::default();
    let profile = oxprof_recording::read_from(std::fs::File::open(piece)?, &mut tally)?;
    // No debug file is read, because this process is the recorder.
    let analysis = Analysis::new(&profile, tally, Detail::Functions, &mut |_, _| Vec::new())?;
    let (about, mut requests) = (&profile.about, Vec::new());
    let times = [
        about.wall_start,
        about
            .wall_start
            .saturating_add(about.end.saturating_sub(about.start)),
    ];
    let [from, until] = times.map(|it| (it / 1_000_000_000).to_string());
    for view in analysis.views() {
        for part in pprof::parts(
            &view,
            |it| series(it, &printable(&about.host), labels),
            LIMITS,
        )? {
            let pairs = [
                ("name", &*part.series),
                ("from", &from),
                ("until", &until),
                ("format", "pprof"),
                ("spyName", "oxprof"),
            ];
            requests.push(Request {
                query: form_urlencoded::Serializer::new(String::new())
                    .extend_pairs(pairs)
                    .finish(),
                body: part.bytes,
                samples: part.samples,
            });
        }
    }
    Ok(requests)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cgroup_or_host_can_add_a_label() {
        let name = |cgroup: &str, given: &[Label]| {
            series(
                &Process {
                    cgroup: cgroup.into(),
                    ..Process::default()
                },
                "a,b=c",
                given,
            )
        };
        assert_eq!(name("/", &[]), "other{host=a_b=c,service_name=other}");
        assert_eq!(
            name("/system.slice/x},y@1.service", &[]),
            "x__y{host=a_b=c,service_name=x__y}"
        );
        let (docker, given) = (
            format!("/docker/{}", "e".repeat(64)),
            ["service_name=shop".parse().unwrap()],
        );
        assert_eq!(
            name(&docker, &given),
            "shop{container=docker:eeeeeeeeeeee,host=a_b=c,service_name=shop}"
        );
        assert!(
            ["a", "=b", "a=", "a-b=c", "__name__=x", "a=b,c", "a=b\nc"]
                .iter()
                .all(|it| it.parse::<Label>().is_err())
        );
    }
}
