// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps the samples of the last few seconds, which a live `top` shows.

use super::TICK;
use super::browser::Browser;
use anyhow::Result;
use oxprof_profile::{Holder, Profile, Sink, Sweep};
use oxprof_views::text::duration;
use oxprof_views::{Analysis, Detail, Tally};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A supplier of live samples, and of the profile that they refer to.
pub trait Feed {
    /// Sends the samples that have arrived to `sink`, without waiting for more. Returns `false`
    /// once sampling has ended.
    fn pump(&mut self, sink: &mut dyn Sink) -> Result<bool>;

    /// Flushes the producer's buffers, so that [`Self::pump`] gets the samples taken so far.
    fn flush(&mut self) -> Result<()>;

    /// Now and then removes the profile's rows that none of `holders` needs, so that the memory of
    /// a long run stays flat.
    fn sweep(&mut self, holders: &mut [&mut dyn Holder]);

    /// Names the code that has been sampled so far, and returns the profile.
    fn profile(&mut self) -> &Profile;
}

/// The options that say how often a live view is redrawn, and how much of the past it shows.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Pace {
    /// Redraw this often
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_time)]
    interval: Duration,
    /// Show the samples of this much of the past
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_time)]
    window: Duration,
}

/// Parses a time such as `500ms`. A bare number is in seconds.
fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let time =
        humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s")));
    let time = time.ok().filter(|&time| time >= 2 * TICK);
    time.ok_or("expected a time of at least 100ms, such as 2s")
}

/// A sliding window over live samples.
///
/// The samples of each interval between two redraws go into a tally of their own. The window keeps
/// as many of those tallies as its [`Pace`] asks for, and shows their sum.
pub struct Window {
    pace: Pace,
    /// The samples of the current interval, which are not shown until it ends.
    tally: Tally,
    /// When the current interval began.
    began: Instant,
    /// The length and the samples of each finished interval, the newest first.
    pub intervals: VecDeque<(Duration, Tally)>,
    /// While this is set, the window stays as it is and new samples are dropped.
    pub paused: bool,
    /// Whether the feed has ended.
    ended: bool,
}

impl Window {
    pub fn new(pace: Pace, now: Instant) -> Self {
        Self {
            pace,
            tally: Tally::default(),
            began: now,
            intervals: VecDeque::new(),
            paused: false,
            ended: false,
        }
    }

    /// Takes the samples that have arrived, and ends the current interval if it is over at `now`.
    /// Returns whether the window has changed, and so must be shown again.
    pub fn fill(&mut self, feed: &mut dyn Feed, now: Instant) -> Result<bool> {
        if self.ended {
            return Ok(false);
        }
        let length = now - self.began;
        let is_due = length >= self.pace.interval;
        if is_due {
            feed.flush()?;
        }
        self.ended = !feed.pump(&mut self.tally)?;
        if !(is_due || self.ended) {
            return Ok(false);
        }
        self.began = now;
        let tally = std::mem::take(&mut self.tally);
        if !self.paused {
            let most = self.pace.window.div_duration_f64(self.pace.interval);
            self.intervals.push_front((length, tally));
            self.intervals.truncate(most.round().max(1.0) as usize);
        }
        Ok(!self.paused)
    }

    /// Loads the samples of the finished intervals into `browser`.
    pub fn show(&self, profile: &Profile, browser: &mut Browser) -> Result<()> {
        let (mut sum, mut span) = (Tally::default(), Duration::ZERO);
        for (length, tally) in &self.intervals {
            sum.merge(tally);
            span += *length;
        }
        let analysis = Analysis::new(profile, sum, Detail::Functions, &mut |_, _| Vec::new())?;
        let state = match self {
            Self { ended: true, .. } => "Ended",
            Self { paused: true, .. } => "Paused",
            _ => "Live",
        };
        let (span, lost) = (duration(span.as_nanos() as u64), profile.counts.lost());
        let title = format!("{state}: the last {span}, {lost} samples lost since the start");
        browser.load(&analysis, &title);
        Ok(())
    }
}

impl Holder for Window {
    fn mark(&self, sweep: &mut Sweep) {
        let finished = self.intervals.iter().map(|(_, tally)| tally);
        finished.chain([&self.tally]).for_each(|it| it.mark(sweep));
    }

    fn renumber(&mut self, sweep: &Sweep) {
        let finished = self.intervals.iter_mut().map(|(_, tally)| tally);
        (finished.chain([&mut self.tally])).for_each(|it| it.renumber(sweep));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use oxprof_profile::{Event, EventId, File, Location, Process, Sample, StackEnd, Thread};
    use oxprof_views::text::Screen;

    /// A feed whose nth call of `pump` gives one sample with a count of n.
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
                state: oxprof_profile::ThreadState::Running,
                record: None,
            };
            sink.sample(profile, &sample).map(|()| true)
        }

        fn flush(&mut self) -> Result<()> {
            Ok(())
        }

        fn sweep(&mut self, holders: &mut [&mut dyn Holder]) {
            let mut sweep = Sweep::new(&self.0);
            holders.iter().for_each(|it| it.mark(&mut sweep));
            sweep.apply(&mut self.0);
            holders.iter_mut().for_each(|it| it.renumber(&sweep));
        }

        fn profile(&mut self) -> &Profile {
            &self.0
        }
    }

    #[test]
    fn the_window_slides_and_pauses_while_old_rows_are_swept() {
        let (interval, mut now) = (Duration::from_secs(1), Instant::now());
        let window = 2 * interval;
        let mut window = Window::new(Pace { interval, window }, now);
        let mut feed = Counter::default();
        let mut step = |window: &mut Window| {
            now += interval;
            window.fill(&mut feed, now).unwrap();
            feed.sweep(&mut [window]);
            assert!(feed.0.stacks.len() <= 2 && feed.0.threads.len() <= 2);
            let mut browser = Browser::new(true, Default::default());
            window.show(&feed.0, &mut browser).unwrap();
            let total = &browser.render_once(&Screen::default())[1];
            total.rsplit(' ').nth(1).unwrap().parse::<u64>().unwrap()
        };
        assert_eq!([(); 3].map(|()| step(&mut window)), [1, 1 + 2, 2 + 3]);
        window.paused = true;
        assert_eq!(step(&mut window), 2 + 3);
        window.paused = false;
        assert_eq!(step(&mut window), 3 + 5);
        assert_eq!(step(&mut window), 5 + 6);
    }
}
