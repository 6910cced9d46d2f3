// SPDX-License-Identifier: MIT OR Apache-2.0

//! Posts one request, and tells what the answer means.
//!
//! curl does the talking, so TLS, the system's certificates and proxies work as they do for everything else on
//! the machine, and no network code runs in the recorder. Secrets reach it through a pipe, never as arguments.

use crate::requests::Request;
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

/// The variable that holds the credentials, if no file is named.
const CREDENTIALS: &str = "OXPROF_PUSH_CREDENTIALS";
const MAX_CREDENTIAL_BYTES: u64 = 16 << 10;
/// The longest pause that a server can ask for.
const MAX_RETRY_AFTER: u64 = 300;

/// What has become of a request. Each text says why, for the user.
pub enum Answer {
    Taken,
    /// Sending it again would not help.
    Refused(String),
    /// It has not been taken, and may be later. The server may say when.
    Later(String, Option<Duration>),
    /// It has not been taken, and the fault may be its own or the server's.
    Doubtful(String),
    /// It has been sent, but no answer has come.
    Missing(String),
}

/// A Pyroscope server, and how to log in to it.
pub struct Server {
    url: String,
    /// This is read for each request, so that a token can be replaced while the recorder runs.
    credentials: Option<PathBuf>,
    tenant: Option<String>,
}

/// One line of curl's configuration.
fn option(name: &str, value: &str) -> String {
    format!(
        "{name} = \"{}\"\n",
        value.replace('\\', "\\\\").replace('"', "\\\"")
    )
}

fn memory_file(contents: &[u8]) -> Result<File> {
    let mut file = File::from(memfd_create("oxprof-push", MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    file.rewind()?;
    Ok(file)
}

impl Server {
    /// Checks the settings. Nothing is sent yet.
    pub fn new(url: &str, credentials: Option<&Path>, tenant: Option<String>) -> Result<Self> {
        let url = url.trim().trim_end_matches('/');
        let rest = url
            .strip_prefix("https://")
            .or_else(|| url.strip_prefix("http://"));
        let rest = rest.filter(|it| !it.contains(|c: char| c.is_control() || " ?#".contains(c)));
        let host = rest
            .and_then(|it| it.split('/').next())
            .filter(|it| !it.is_empty());
        let host = host
            .context("--push takes the server's address, such as https://pyroscope.example:4040")?;
        ensure!(
            !host.contains('@'),
            "every user can read a command line; give the password with --credentials"
        );
        ensure!(
            !tenant
                .as_ref()
                .is_some_and(|it| it.is_empty() || it.contains(char::is_control)),
            "--tenant takes an ID, such as team-a"
        );
        let this = Self {
            url: format!("{}/ingest", url.strip_suffix("/ingest").unwrap_or(url)),
            credentials: credentials.map(Path::to_owned),
            tenant,
        };
        this.login()?;
        let works = Command::new("curl")
            .arg("--version")
            .stdout(Stdio::null())
            .status();
        works.context("--push needs curl; install it")?;
        Ok(this)
    }

    /// The configuration that logs in: with `USER:PASSWORD`, or else with a token.
    fn login(&self) -> Result<String> {
        let mut text = std::env::var(CREDENTIALS).unwrap_or_default();
        if let Some(path) = &self.credentials {
            text.clear();
            let read = File::open(path)
                .and_then(|it| it.take(MAX_CREDENTIAL_BYTES).read_to_string(&mut text));
            read.with_context(|| {
                format!(
                    "cannot read {} as UTF-8 text; name a file with USER:PASSWORD or a token",
                    path.display()
                )
            })?;
        }
        Ok(match text.trim_start_matches('\u{feff}').trim() {
            "" if self.credentials.is_none() => String::new(),
            text if text.is_empty() || text.contains(char::is_control) => {
                bail!("the credentials must be one line, with USER:PASSWORD or a token")
            }
            text if text.contains(':') => option("user", text),
            token => option("header", &format!("Authorization: Bearer {token}")),
        })
    }

    /// Sends `request` and waits for the answer, or until `is_over`.
    pub(crate) fn post(&self, request: &Request, is_over: &dyn Fn() -> bool) -> Result<Answer> {
        let mut config = match self.login() {
            Ok(login) => login,
            Err(error) => return Ok(Answer::Later(format!("{error:#}"), None)),
        };
        config += &option("url", &format!("{}?{}", self.url, request.query));
        config.extend(
            self.tenant
                .iter()
                .map(|it| option("header", &format!("X-Scope-OrgID: {it}"))),
        );
        Ok(match run_curl(&config, &request.body, is_over) {
            Ok((report, reply)) => interpret(&report, &reply),
            Err(error) => Answer::Later(format!("cannot run curl: {error}"), None),
        })
    }
}

/// Returns what curl has written to standard error, and the beginning of the server's reply with its headers.
fn run_curl(config: &str, body: &[u8], is_over: &dyn Fn() -> bool) -> Result<(String, String)> {
    let body = memory_file(body)?;
    let body_path = oxprof_host::path::path_of(&body)
        .display()
        .to_string()
        .replace("self", &std::process::id().to_string());
    let mut curl = Command::new("curl");
    curl.args([
        "--disable",
        "--globoff",
        "--silent",
        "--show-error",
        "--include",
        "--config",
        "-",
    ])
    .args([
        "--connect-timeout",
        "10",
        "--max-time",
        "60",
        "--user-agent",
        concat!("oxprof/", env!("CARGO_PKG_VERSION")),
    ])
    .args([
        "--header",
        "Content-Type: application/octet-stream",
        "--header",
        "Expect:",
        "--suppress-connect-headers",
    ])
    .args([
        "--write-out",
        "%{stderr}\n%{http_code} %{size_upload}",
        "--data-binary",
        &format!("@{body_path}"),
    ]);
    curl.env_remove(CREDENTIALS)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut curl = curl.spawn()?;
    let written = curl
        .stdin
        .take()
        .map(|mut it| it.write_all(config.as_bytes()));
    // Closing the pipe ends a reply that is longer than this.
    let read = |from: Option<Box<dyn Read>>| {
        let mut bytes = Vec::new();
        from.map(|it| it.take(8 << 10).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let (stdout, stderr) = (curl.stdout.take(), curl.stderr.take());
    std::thread::scope(|scope| {
        let reply = scope.spawn(|| read(stdout.map(|it| Box::new(it) as _)));
        while curl.try_wait()?.is_none() {
            if is_over() {
                curl.kill()?;
            }
            std::thread::sleep(crate::TICK / 4);
        }
        written.transpose()?;
        Ok((
            read(stderr.map(|it| Box::new(it) as _)),
            reply.join().unwrap_or_default(),
        ))
    })
}

/// What the server's `reply` means. The last line of curl's `report` has the status and the bytes sent.
fn interpret(report: &str, reply: &str) -> Answer {
    let (error, numbers) = report
        .rsplit_once('\n')
        .unwrap_or(("the server had not answered by the end", "0 1"));
    let mut numbers = numbers.split(' ').map(|it| it.parse().unwrap_or(0u64));
    let (status, sent) = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    let (headers, text) = reply.split_once("\r\n\r\n").unwrap_or((reply, ""));
    let why = format!(
        "HTTP {status} {}",
        String::from_iter(text.trim().chars().take(200))
    )
    .trim_end()
    .to_owned();
    let error = error.lines().next().unwrap_or_default().to_owned();
    match status {
        0 if sent == 0 => Answer::Later(error, None),
        0 => Answer::Missing(error),
        200..300 => Answer::Taken,
        400 | 413 => Answer::Refused(why),
        // `/ingest` gives this status for a bad profile and for a failure of its own alike.
        422 if text.contains("invalid_argument") => Answer::Refused(why),
        422 | 500 => Answer::Doubtful(why),
        401 | 403 => Answer::Later(why + "; check --credentials and --tenant", None),
        300..400 | 404 | 405 => Answer::Later(why + "; check the URL of --push", None),
        _ => {
            let header = |line: &str| {
                line.to_ascii_lowercase()
                    .strip_prefix("retry-after:")?
                    .trim()
                    .parse()
                    .ok()
            };
            let seconds = headers.lines().find_map(header);
            Answer::Later(
                why,
                seconds.map(|it: u64| Duration::from_secs(it.clamp(1, MAX_RETRY_AFTER))),
            )
        }
    }
}
