// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof top`, which lets the user browse a live or a stored profile in a terminal.
//!
//! The contents of each screen come from [`oxprof_views::page`]. [`browser`] keeps track of where
//! the user is and what each key does, and [`terminal`] reads the keys and draws. For a live
//! profile, [`live`] starts the sampling and [`window`] keeps the last few seconds of samples. This
//! module has the options, and the loops that tie those parts together.

mod browser;
mod live;
mod terminal;
mod window;

use super::record::scope::Scope;
use crate::{input, output};
use anyhow::Result;
use browser::{Browser, Effect};
use live::Sampling;
use oxprof_symbols::Search;
use oxprof_views::page::Topic;
use oxprof_views::{Analysis, Detail, Tally};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use terminal::Terminal;
use window::{Feed, Pace, Window};

/// The longest wait for a key. After each wait, live samples are read and signals are checked.
const TICK: Duration = Duration::from_millis(50);

/// Watch where the time goes, live, or browse a profile
///
/// Without a terminal, it prints one page and ends.
#[derive(clap::Args)]
pub struct Args {
    /// Browse this file or folder instead of sampling
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["Scope", "events", "filter", "off_cpu", "frequency", "period", "callers", "call_graph", "depth", "cpus", "backend", "idle", "buffer_size", "Pace"])]
    input: Vec<PathBuf>,
    #[command(flatten)]
    scope: Scope,
    /// Do not load the JVMTI agent into the Java program that -p names
    #[arg(long, requires = "pid")]
    no_java_agent: bool,
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    search: crate::options::SearchOptions,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let search = args.search.get();
    if !args.input.is_empty() {
        let mut tally = Tally::default();
        tally.keep_activity();
        let profile = input::Inputs::new(&args.input)?.read(Some(&search), &mut tally)?;
        let analysis = input::analyse(&profile, tally, Detail::Functions, &search)?;
        return browse(&analysis, None, search);
    }
    let dirs = args.search.symbol_dirs;
    let _helpers = super::record::start_helpers()?;
    let mut feed = live::start(
        args.sampling,
        args.scope.target()?,
        args.no_java_agent,
        dirs,
    )?;
    watch(&mut feed, args.pace, search)
}

/// Shows a stored profile until the user quits. Without a terminal, prints its first page.
///
/// With `tree`, it begins at the call tree, which is bottom-up if that is set.
pub fn browse(analysis: &Analysis<'_>, tree: Option<bool>, search: Search) -> Result<ExitCode> {
    analysis.first_view()?;
    let mut browser = Browser::new(false, search);
    tree.inspect(|&bottom_up| browser.open(Topic::Tree(bottom_up)));
    let title = oxprof_views::report::subject(analysis.profile);
    browser.load(analysis, &title);
    let Some(mut terminal) = Terminal::open()? else {
        return print(&browser);
    };
    terminal.draw(&mut browser)?;
    loop {
        match terminal.wait(&mut browser, 10 * TICK)? {
            None => continue,
            Some(Effect::Quit) => return Ok(ExitCode::SUCCESS),
            Some(Effect::Reload) => browser.load(analysis, &title),
            Some(_) => {}
        }
        terminal.draw(&mut browser)?;
    }
}

/// Shows the samples of `feed` until the user quits. Without a terminal, prints one page after one
/// interval.
fn watch(feed: &mut dyn Feed, pace: Pace, search: Search) -> Result<ExitCode> {
    let mut window = Window::new(pace, Instant::now());
    let mut browser = Browser::new(
        true,
        Search {
            debuginfod: false,
            ..search
        },
    );
    let Some(mut terminal) = Terminal::open()? else {
        while !window.fill(feed, Instant::now())? {
            std::thread::sleep(TICK);
        }
        window.show(feed.profile(), &mut browser)?;
        return print(&browser);
    };
    let mut next = Some(Effect::Reload);
    loop {
        feed.sweep(&mut [&mut window, &mut browser]);
        if window.fill(feed, Instant::now())? {
            next = Some(Effect::Reload);
        }
        if let Some(effect) = next {
            if effect != Effect::Redraw {
                window.show(feed.profile(), &mut browser)?;
            }
            terminal.draw(&mut browser)?;
        }
        next = terminal.wait(&mut browser, TICK)?;
        match next {
            Some(Effect::Quit) => return Ok(ExitCode::SUCCESS),
            Some(Effect::Pause) => window.paused = !window.paused,
            Some(Effect::Zero) => window.intervals.clear(),
            _ => {}
        }
    }
}

/// Prints the browser's page as plain lines, for when there is no terminal.
fn print(browser: &Browser) -> Result<ExitCode> {
    let lines = browser.render_once(&output::screen());
    output::print(|out| Ok(writeln!(out, "{}", lines.join("\n"))?))
}
