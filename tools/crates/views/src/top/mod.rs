// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof top`: a profile to browse in a terminal, live or from a file.

mod browser;
mod page;
mod terminal;

use crate::tally::Period;
use crate::text::{Screen, duration};
use crate::{Data, Detail, Tally};
use anyhow::Result;
use browser::{Browser, Effect};
use oxprof_profile::{Profile, Sink};
use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};
use terminal::{Input, Terminal};

/// How long samples may wait to be read while no key is pressed.
const TICK: Duration = Duration::from_millis(50);

/// Past this many distinct stacks, a live view begins afresh, so that its memory is bounded.
const MOST_STACKS: usize = 4 << 20;

/// Where live samples come from.
pub trait Feed {
    /// Hands over the samples that have arrived, without waiting. `false` once no more will.
    fn pump(&mut self, sink: &mut dyn Sink) -> Result<bool>;

    /// Makes every sample that has been taken arrive.
    fn hurry(&mut self) -> Result<()>;

    /// Empties the profile's stacks.
    fn forget_stacks(&mut self);

    /// The profile so far, with its code named.
    fn profile(&mut self) -> &Profile;
}

/// The pace of a live view.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Pace {
    /// Redraw this often
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_time)]
    pub interval: Duration,
    /// Show the samples of this much of the past
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_time)]
    pub window: Duration,
}

fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let time =
        humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s")));
    let time = time.ok().filter(|&time| time >= 2 * TICK);
    time.ok_or("expected a time of at least 100ms, such as 2s")
}

/// Browses a finished profile until the user quits. Without a terminal, prints its first page.
pub fn browse(data: &Data<'_>) -> Result<()> {
    data.first_view()?;
    let mut browser = Browser::new(false);
    let title = crate::report::summary::subject(data.profile);
    browser.load(data, &title);
    let Some(mut terminal) = open_terminal()? else {
        return print(&mut browser);
    };
    loop {
        terminal.draw(&browser.render(&Screen::of_stdout()))?;
        let input = loop {
            if let Some(input) = terminal.wait(10 * TICK)? {
                break input;
            }
        };
        match effect(&mut browser, input) {
            Effect::Quit => return Ok(()),
            Effect::Reload => browser.load(data, &title),
            _ => {}
        }
    }
}

/// Shows `feed` until the user quits. Without a terminal, prints one page after one interval.
pub fn live(feed: &mut dyn Feed, pace: Pace) -> Result<()> {
    let mut window = Window::new(pace);
    let mut browser = Browser::new(true);
    let Some(mut terminal) = open_terminal()? else {
        while !window.fill(feed)? {
            std::thread::sleep(TICK);
        }
        window.show(feed.profile(), &mut browser)?;
        return print(&mut browser);
    };
    let mut next = Some(Effect::Reload);
    loop {
        if !window.ended && window.fill(feed)? {
            next = Some(Effect::Reload);
        }
        if let Some(effect) = next {
            if effect != Effect::Redraw {
                window.show(feed.profile(), &mut browser)?;
            }
            terminal.draw(&browser.render(&Screen::of_stdout()))?;
        }
        next = terminal
            .wait(TICK)?
            .map(|input| effect(&mut browser, input));
        match next {
            Some(Effect::Quit) => return Ok(()),
            Some(Effect::Pause) => window.paused = !window.paused,
            Some(Effect::Zero) => window.periods.clear(),
            _ => {}
        }
    }
}

fn effect(browser: &mut Browser, input: Input) -> Effect {
    match input {
        Input::Key(key) => browser.press(key),
        Input::Resized => Effect::Reload,
        Input::Ended => Effect::Quit,
    }
}

fn open_terminal() -> io::Result<Option<Terminal>> {
    let is_there = io::stdin().is_terminal() && io::stdout().is_terminal();
    is_there.then(Terminal::open).transpose()
}

fn print(browser: &mut Browser) -> Result<()> {
    let mut out = io::stdout().lock();
    let lines = browser.render_once(&Screen::of_stdout());
    Ok(lines.iter().try_for_each(|line| writeln!(out, "{line}"))?)
}

/// The samples of the recent past.
struct Window {
    pace: Pace,
    /// Holds the samples since `began`.
    tally: Tally,
    began: Instant,
    periods: VecDeque<(Duration, Period)>,
    paused: bool,
    ended: bool,
    overfull: bool,
}

impl Window {
    fn new(pace: Pace) -> Self {
        Self {
            pace,
            tally: Tally::default(),
            began: Instant::now(),
            periods: VecDeque::new(),
            paused: false,
            ended: false,
            overfull: false,
        }
    }

    /// Takes the samples that have arrived. Returns whether that changed what is to be shown.
    fn fill(&mut self, feed: &mut dyn Feed) -> Result<bool> {
        if std::mem::take(&mut self.overfull) {
            feed.forget_stacks();
            self.tally = Tally::default();
            self.periods.clear();
        }
        let is_due = self.began.elapsed() >= self.pace.interval;
        if is_due {
            feed.hurry()?;
        }
        self.ended = !feed.pump(&mut self.tally)?;
        if !(is_due || self.ended) {
            return Ok(false);
        }
        self.overfull = feed.profile().stacks.len() > MOST_STACKS;
        Ok(self.advance())
    }

    /// Ends the current period. While paused, its samples are dropped and this returns `false`.
    fn advance(&mut self) -> bool {
        let began = std::mem::replace(&mut self.began, Instant::now());
        let period = self.tally.cut();
        if !self.paused {
            let most = self
                .pace
                .window
                .div_duration_f64(self.pace.interval)
                .round()
                .max(1.0);
            self.periods.push_front((self.began - began, period));
            self.periods.truncate(most as usize);
        }
        !self.paused
    }

    fn show(&self, profile: &Profile, browser: &mut Browser) -> Result<()> {
        let tally = self.tally.of(self.periods.iter().map(|(_, period)| period));
        let data = Data::new(profile, tally, Detail::Functions, &mut |_, _| Vec::new())?;
        let span: Duration = self.periods.iter().map(|&(span, _)| span).sum();
        let state = match self {
            Self { ended: true, .. } => "Ended",
            Self { paused: true, .. } => "Paused",
            _ => "Live",
        };
        let (span, lost) = (duration(span.as_nanos() as u64), profile.counts.lost());
        browser.load(
            &data,
            &format!("{state}: the last {span}, {lost} samples lost since the start"),
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use oxprof_profile::{Event, EventId, File, Location, Process, Sample, StackEnd, Thread};

    /// Gives one sample for each call of `pump`, which stands for as many as there have been calls.
    #[derive(Default)]
    struct Counter(Profile, u64);

    impl Feed for Counter {
        fn pump(&mut self, sink: &mut dyn Sink) -> Result<bool> {
            let Self(profile, calls) = self;
            *calls += 1;
            profile.events.push(Event::default());
            let process = profile.processes.push(Process::default());
            let file = profile.files.push(File::default());
            let location = profile.locations.push(Location::new(file, 0));
            let sample = Sample {
                time: 0,
                cpu: None,
                event: EventId(0),
                thread: profile.threads.push(Thread {
                    process,
                    tid: 1,
                    name: "".into(),
                }),
                stack: profile.stacks.intern(None, location),
                end: StackEnd::Whole,
                count: *calls,
                cost: 1,
                record: None,
            };
            sink.sample(profile, &sample).map(|()| true)
        }

        fn hurry(&mut self) -> Result<()> {
            Ok(())
        }

        fn forget_stacks(&mut self) {
            self.0.stacks = Default::default();
        }

        fn profile(&mut self) -> &Profile {
            &self.0
        }
    }

    #[test]
    fn the_window_slides_pauses_and_begins_afresh() {
        let interval = Duration::from_millis(1);
        let mut window = Window::new(Pace {
            interval,
            window: 2 * interval,
        });
        let mut feed = Counter::default();
        let mut step = |window: &mut Window| {
            std::thread::sleep(interval);
            window.fill(&mut feed).unwrap();
            let mut browser = Browser::new(true);
            window.show(&feed.0, &mut browser).unwrap();
            let total = &browser.render_once(&Screen::default())[1];
            total.rsplit(' ').nth(1).unwrap().parse::<u64>().unwrap()
        };
        assert_eq!([(); 3].map(|()| step(&mut window)), [1, 1 + 2, 2 + 3]);
        window.paused = true;
        assert_eq!(step(&mut window), 2 + 3);
        window.paused = false;
        assert_eq!(step(&mut window), 3 + 5);
        window.overfull = true;
        assert_eq!(step(&mut window), 6);
    }
}
