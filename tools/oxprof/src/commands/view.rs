// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof view`, which exports a flame graph and opens it in the user's browser.

use super::export::{self, Contents};
use crate::{shell, tell};
use anyhow::{Context, Result};
use oxprof_host::{sudo, user};
use oxprof_views::export::Format;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

/// Open the flame graph in your browser
#[derive(clap::Args)]
pub struct Args {
    /// Keep the flame graph in this file; sandboxed browsers cannot read /tmp
    #[arg(short, long, value_name = "SVG", default_value = "oxprof.svg")]
    output: PathBuf,
    #[command(flatten)]
    contents: Contents,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let format = Format::of_file("graph.svg".as_ref()).context("no format writes SVG")?;
    export::write(args.contents, format, Some(&args.output))?;
    let path = std::path::absolute(&args.output)?;
    let is_set = |name| std::env::var_os(name).is_some_and(|it| !it.is_empty());
    // As in xdg-open, the variable lists commands, in which `%s` may stand for the file.
    let listed = std::env::var("BROWSER").unwrap_or_default();
    let desktop = (is_set("DISPLAY") || is_set("WAYLAND_DISPLAY")).then_some("xdg-open");
    for words in listed.split(':').chain(desktop).filter_map(shlex::split) {
        let mut words = words.iter().filter(|it| *it != "%s");
        let Some(mut browser) = words.next().map(Command::new) else {
            continue;
        };
        if let Some((caller, _)) = sudo::caller() {
            user::run_as(&mut browser, &caller.as_raw().to_string())?;
        }
        browser.args(words).arg(&path).process_group(0);
        if browser
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .is_ok()
        {
            tell(format_args!("opening {}", shell::quote(&path)));
            return Ok(ExitCode::SUCCESS);
        }
    }
    tell(format_args!(
        "found no browser to open {}; open it yourself, or set BROWSER",
        shell::quote(&path)
    ));
    Ok(ExitCode::SUCCESS)
}
