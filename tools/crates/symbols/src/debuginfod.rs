// SPDX-License-Identifier: MIT OR Apache-2.0

//! Fetches binaries, debug files and sources from the servers in `DEBUGINFOD_URLS`.
//!
//! `curl` does the transfer, so the system's certificates and proxies apply. Downloads go into the
//! cache that gdb and perf use. In that cache an empty file records that no server had the item.

use crate::cache::{user_caches, variable};
use crate::{Elf, hex};
use anyhow::{Context, Result, anyhow, bail};
use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How long a file that no server had is not asked for again.
const MISS_TIME: Duration = Duration::from_secs(600);
/// The largest download, unless `DEBUGINFOD_MAXSIZE` says otherwise.
const MAX_SIZE: u64 = 16 << 30;

/// The servers that have failed to answer. They are not asked again, so that a dead server costs
/// one time-out and not one for each file.
static FAILED: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// How a server that could be reached has dealt with one request.
enum Answer {
    Fetched,
    NotFound,
    /// The server has trouble of its own, which may be over by the next try.
    Busy(String),
    /// This file cannot be had, although others may be.
    Refused(String),
}

/// What a server can give for a build ID.
#[derive(Clone, Copy)]
pub(crate) enum Item<'a> {
    Executable,
    DebugInfo,
    /// A source file, by its absolute path.
    Source(&'a [u8]),
}

impl Item<'_> {
    /// The end of the item's URL, and the item's file name in the cache.
    fn names(self) -> (String, String) {
        match self {
            Self::Executable => ("executable".into(), "executable".into()),
            Self::DebugInfo => ("debuginfo".into(), "debuginfo".into()),
            Self::Source(path) => {
                let escaped = path.iter().map(|&byte| match byte {
                    b'/' | b'.' | b'-' | b'_' => char::from(byte).to_string(),
                    _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
                    _ => format!("%{byte:02X}"),
                });
                let escaped: String = escaped.collect();
                let base = escaped.rsplit('/').next().unwrap_or_default();
                let name = format!("source-{:08x}-{base:.100}", crc32fast::hash(path));
                (format!("source{escaped}"), name)
            }
        }
    }
}

/// The path of `item` in the cache, after downloading it if need be. A server that fails adds to
/// `warnings`.
pub(crate) fn fetch(
    build_id: &[u8],
    item: Item<'_>,
    warnings: &mut Vec<String>,
) -> Option<PathBuf> {
    let servers = std::env::var("DEBUGINFOD_URLS").ok()?;
    if build_id.is_empty() || servers.trim().is_empty() {
        return None;
    }
    let usual = || Some(user_caches()?.join("debuginfod_client"));
    let directory = variable("DEBUGINFOD_CACHE_PATH").or_else(usual)?;
    let directory = directory.join(hex(build_id));
    let (tail, name) = item.names();
    let place = directory.join(name);
    if let Ok(known) = fs::metadata(&place) {
        if known.len() > 0 {
            return Some(place);
        }
        let age = known.modified().ok()?.elapsed();
        if age.is_ok_and(|age| age < MISS_TIME) {
            return None;
        }
    }
    let mut failed = FAILED.lock().ok()?;
    let mut all_answered = true;
    // elfutils takes words such as `ima:enforcing` between the servers.
    let words = servers.split_whitespace();
    for server in words.filter(|it| !it.starts_with("ima:")) {
        if failed.iter().any(|known| known == server) {
            all_answered = false;
            continue;
        }
        let base = server.trim_end_matches('/');
        let url = format!("{base}/buildid/{}/{tail}", hex(build_id));
        let expected = (!matches!(item, Item::Source(_))).then_some(build_id);
        let mut retries = 0..number("DEBUGINFOD_RETRY_LIMIT").unwrap_or(2);
        let answer = loop {
            match download(&url, expected, &directory, &place) {
                Ok(Answer::Busy(_)) if retries.next().is_some() => {}
                answer => break answer,
            }
        };
        match answer {
            Ok(Answer::Fetched) => return Some(place),
            Ok(Answer::NotFound) => {}
            Ok(Answer::Busy(why) | Answer::Refused(why)) => {
                warnings.push(format!(
                    "the debuginfod server {server} did not give a file: {why}"
                ));
                all_answered = false;
            }
            Err(error) => {
                warnings.push(format!(
                    "the debuginfod server {server} was given up: {error:#}; \
                     check DEBUGINFOD_URLS, or give --no-debuginfod"
                ));
                failed.push(server.into());
                all_answered = false;
            }
        }
    }
    if all_answered {
        let _ = fs::write(&place, "");
    }
    None
}

/// The number in the environment variable `name`.
fn number(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.trim().parse().ok()
}

/// Downloads `url` to `place` in `directory`. If `build_id` is given, a file of another build is
/// refused. An error means that the server cannot be reached or has stalled.
fn download(url: &str, build_id: Option<&[u8]>, directory: &Path, place: &Path) -> Result<Answer> {
    let file = fs::create_dir_all(directory)
        .and_then(|()| tempfile::NamedTempFile::new_in(directory))
        .with_context(|| format!("cannot write to {}", directory.display()))?;
    let timeout = number("DEBUGINFOD_TIMEOUT").unwrap_or(90).to_string();
    // For both limits, 0 means that there is none.
    let limit = |name| number(name).filter(|&limit| limit > 0);
    let max_size = limit("DEBUGINFOD_MAXSIZE").unwrap_or(MAX_SIZE);
    let max_time = limit("DEBUGINFOD_MAXTIME");
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--globoff", "--location"])
        .args(["--write-out", "%{http_code}"])
        .args(["--proto", "=http,https,file"])
        .args(["--proto-redir", "=http,https"])
        .args(["--connect-timeout", &timeout, "--speed-time", &timeout])
        .args(["--max-time", &max_time.unwrap_or(0).to_string()])
        .args(["--max-filesize", &max_size.to_string(), "--url", url])
        .arg("--output")
        .arg(file.path())
        .stdin(Stdio::null());
    // curl reads the file itself, so that a secret in it does not show in a command line.
    if let Some(headers) = variable("DEBUGINFOD_HEADERS_FILE") {
        let name = headers.display();
        fs::metadata(&headers).with_context(|| format!("cannot read its headers in {name}"))?;
        let mut argument = std::ffi::OsString::from("@");
        argument.push(headers);
        curl.arg("--header").arg(argument);
    }
    if io::stderr().is_terminal() {
        let _ = writeln!(io::stderr(), "oxprof: asking for {url}");
        curl.arg("--progress-bar").stderr(Stdio::inherit());
    } else {
        curl.args(["--silent", "--show-error"]);
    }
    let began = Instant::now();
    let output = curl.output();
    let output = output.map_err(|error| anyhow!("curl is needed and cannot be run ({error})"))?;
    let message = match String::from_utf8_lossy(&output.stderr).lines().next() {
        Some(message) => message.to_owned(),
        None => format!("curl ended with {}", output.status),
    };
    let status = output.stdout.escape_ascii();
    let was_cut = max_time.is_some_and(|limit| began.elapsed().as_secs() >= limit);
    let refused = |why: &str| Answer::Refused(why.into());
    // curl's exit statuses.
    const TIMED_OUT: i32 = 28;
    const NO_FILE: i32 = 37;
    const TOO_LARGE: i32 = 63;
    // Without a stated length, an older curl does not notice that a file is too large.
    let is_too_large = file.path().metadata()?.len() > max_size;
    Ok(match (output.status.code(), &output.stdout[..]) {
        (Some(NO_FILE), _) | (_, b"404") => Answer::NotFound,
        (_, [b'5', ..] | b"429") => Answer::Busy(format!("it answered with status {status}")),
        (_, b"401" | b"403") => refused(&format!(
            "it answered with status {status}; DEBUGINFOD_HEADERS_FILE can hold a key"
        )),
        (code, _) if code == Some(TOO_LARGE) || is_too_large => refused(&format!(
            "it has more than {max_size} bytes; raise DEBUGINFOD_MAXSIZE"
        )),
        (Some(0), b"200" | b"000") => {
            if build_id.is_some_and(|id| !Elf::open(file.path()).is_ok_and(|it| it.is_build(id))) {
                return Ok(refused("what it sent does not have the build ID asked for"));
            }
            file.persist(place)?;
            Answer::Fetched
        }
        (Some(0), _) => refused(&format!("it answered with status {status}")),
        (Some(TIMED_OUT), b"200") if was_cut => {
            refused("it takes too long; raise DEBUGINFOD_MAXTIME")
        }
        (Some(TIMED_OUT), _) | (_, b"000" | b"") => bail!("{message}"),
        _ => Answer::Busy(message),
    })
}
