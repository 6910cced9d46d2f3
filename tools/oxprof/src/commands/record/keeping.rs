// SPDX-License-Identifier: MIT OR Apache-2.0

//! The options for a recorder that is left running: what it keeps, and where it sends that.

use super::duration;
use anyhow::Result;
use oxprof_live::{Bound, Keeping, Rotation};
use oxprof_push::{Label, Pusher, Server};
use std::path::PathBuf;
use std::time::Duration;

/// Shorter or smaller pieces would be mostly names.
const LEAST_TIME: Duration = Duration::from_millis(100);
const LEAST_BYTES: u64 = 4 << 10;
/// The length of a piece if only `--keep` or `--push` is given.
const DEFAULT_PIECE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(next_help_heading = "Long runs", about = None, long_about = None)]
pub struct LongRun {
    /// Be a flight recorder: keep only the last TIME, and also write it to FILE.N on SIGUSR2
    #[arg(long, value_name = "TIME", value_parser = duration, conflicts_with_all = ["rotate", "keep", "push"])]
    keep_last: Option<Duration>,
    /// Begin a new file in the folder of -o after this much, such as 1min or 10M, and on SIGUSR2
    #[arg(long, alias = "switch-output", value_name = "TIME|SIZE", value_parser = bound, requires = "output")]
    rotate: Option<Bound>,
    /// Delete the oldest pieces beyond this much, such as 7d or 1G
    #[arg(long, value_name = "TIME|SIZE", value_parser = bound, requires = "output")]
    keep: Option<Bound>,
    /// Send each piece to this Pyroscope server
    #[arg(long, value_name = "URL", requires = "output")]
    push: Option<String>,
    /// Give what is pushed this label too
    #[arg(long = "label", value_name = "KEY=VALUE", requires = "push")]
    labels: Vec<Label>,
    /// Log in with the USER:PASSWORD or the token in this file [default: $OXPROF_PUSH_CREDENTIALS]
    #[arg(long, value_name = "FILE", requires = "push")]
    credentials: Option<PathBuf>,
    /// Push as this tenant
    #[arg(long, value_name = "ID", requires = "push")]
    tenant: Option<String>,
}

/// Parses a time such as `5m`, or a size such as `5M` or `5MB`.
fn bound(text: &str) -> Result<Bound, &'static str> {
    let text = text.trim();
    let bound = if text.ends_with(['K', 'k', 'M', 'G', 'g', 'T', 'B', 'b']) {
        let bytes = parse_size::Config::new()
            .with_binary()
            .parse_size(text)
            .ok();
        bytes.filter(|&it| it >= LEAST_BYTES).map(Bound::Size)
    } else {
        duration(text)
            .ok()
            .filter(|&it| it >= LEAST_TIME)
            .map(Bound::Time)
    };
    bound
        .ok_or("give a time of at least 100ms, such as 1min, or a size of at least 4K, such as 10M")
}

impl LongRun {
    /// What is kept, and what sends it to the server if there is one.
    pub fn plan(self) -> Result<(Keeping, Option<Pusher>)> {
        if self.rotate.is_none() && self.keep.is_none() && self.push.is_none() {
            return Ok((self.keep_last.map_or(Keeping::All, Keeping::Last), None));
        }
        let server = |url: String| Server::new(&url, self.credentials.as_deref(), self.tenant);
        let pusher = self
            .push
            .map(server)
            .transpose()?
            .map(|it| Pusher::new(it, self.labels));
        let rotation = Rotation {
            every: self.rotate.unwrap_or(Bound::Time(DEFAULT_PIECE)),
            keep: self.keep,
            outbox: pusher.as_ref().map(Pusher::outbox),
        };
        Ok((Keeping::Pieces(rotation), pusher))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capital_m_is_a_size_and_a_small_one_minutes() {
        let time = |seconds| Ok(Bound::Time(Duration::from_secs(seconds)));
        assert_eq!(
            [bound("5m"), bound("2"), bound("7d")],
            [time(300), time(2), time(604_800)]
        );
        assert_eq!(
            ["5M", "5mb", " 5 MiB"].map(bound),
            [Ok(Bound::Size(5 << 20)); 3]
        );
        assert!(
            ["", "0", "1ms", "1K", "often", "-1G"]
                .iter()
                .all(|it| bound(it).is_err())
        );
    }
}
