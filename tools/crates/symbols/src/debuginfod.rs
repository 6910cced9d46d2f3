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
use std::time::Duration;

/// How long a file that no server had is not asked for again.
const MISS_TIME: Duration = Duration::from_secs(600);
const MAX_SIZE: u64 = 16 << 30;

/// The servers that have failed to answer. They are not asked again, so that a dead server costs
/// one time-out and not one for each file.
static FAILED: Mutex<Vec<String>> = Mutex::new(Vec::new());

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
        match download(&url, expected, &directory, &place) {
            Ok(true) => return Some(place),
            Ok(false) => {}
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

/// Downloads `url` to `place` in `directory`, and returns whether the server had the file. If
/// `build_id` is given, a file of another build is an error.
fn download(url: &str, build_id: Option<&[u8]>, directory: &Path, place: &Path) -> Result<bool> {
    let file = fs::create_dir_all(directory)
        .and_then(|()| tempfile::NamedTempFile::new_in(directory))
        .with_context(|| format!("cannot write to {}", directory.display()))?;
    let timeout = std::env::var("DEBUGINFOD_TIMEOUT").ok();
    let timeout = timeout.and_then(|seconds| seconds.trim().parse::<u32>().ok());
    let timeout = timeout.unwrap_or(90).to_string();
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--globoff", "--location"])
        .args(["--write-out", "%{http_code}"])
        .args(["--proto", "=http,https,file"])
        .args(["--proto-redir", "=http,https"])
        .args(["--connect-timeout", &timeout, "--speed-time", &timeout])
        .args(["--max-filesize", &MAX_SIZE.to_string(), "--url", url])
        .arg("--output")
        .arg(file.path())
        .stdin(Stdio::null());
    if io::stderr().is_terminal() {
        let _ = writeln!(io::stderr(), "oxprof: asking for {url}");
        curl.arg("--progress-bar").stderr(Stdio::inherit());
    } else {
        curl.args(["--silent", "--show-error"]);
    }
    let output = curl.output();
    let output = output.map_err(|error| anyhow!("curl is needed and cannot be run ({error})"))?;
    /// curl's status for a `file:` URL that leads nowhere.
    const NO_FILE: i32 = 37;
    match (output.status.code(), &output.stdout[..]) {
        (Some(0), b"200" | b"000") => {}
        (Some(0), b"404") | (Some(NO_FILE), _) => return Ok(false),
        (Some(0), status) => bail!("it answered with status {}", status.escape_ascii()),
        _ => match String::from_utf8_lossy(&output.stderr).lines().next() {
            Some(message) => bail!("{message}"),
            None => bail!("curl ended with {}", output.status),
        },
    }
    if build_id.is_some_and(|id| !Elf::open(file.path()).is_ok_and(|elf| elf.is_build(id))) {
        bail!("it sent a file that does not have the build ID asked for");
    }
    file.persist(place)?;
    Ok(true)
}
