// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps the samples of the last few seconds, which a live `top` shows.

use super::TICK;
use super::browser::Browser;
use anyhow::Result;
use oxprof_profile::{Profile, Sink};
use oxprof_views::text::duration;
use oxprof_views::{Analysis, Detail, Tally};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Once the profile has more distinct stacks than this, the window forgets all stacks and samples
/// and starts again. That keeps the memory of a long run bounded.
const MOST_STACKS: usize = 4 << 20;

/// A supplier of live samples, and of the profile that they refer to.
pub trait Feed {
    /// Sends the samples that have arrived to `sink`, without waiting for more. Returns `false`
    /// once sampling has ended.
    fn pump(&mut self, sink: &mut dyn Sink) -> Result<bool>;

    /// Flushes the producer's buffers, so that [`Self::pump`] gets the samples taken so far.
    fn flush(&mut self) -> Result<()>;

    /// Empties the profile's table of stacks. The stack IDs of earlier samples become invalid.
    fn forget_stacks(&mut self);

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
    /// Whether the profile has passed [`MOST_STACKS`]. The stacks are forgotten only at the next
    /// [`Self::fill`], so that the interval which has just ended can still be shown.
    overfull: bool,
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
            overfull: false,
        }
    }

    /// Takes the samples that have arrived, and ends the current interval if it is over at `now`.
    /// Returns whether the window has changed, and so must be shown again.
    pub fn fill(&mut self, feed: &mut dyn Feed, now: Instant) -> Result<bool> {
        if self.ended {
            return Ok(false);
        }
        if std::mem::take(&mut self.overfull) {
            feed.forget_stacks();
            self.tally = Tally::default();
            self.intervals.clear();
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
        self.overfull = feed.profile().stacks.len() > MOST_STACKS;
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
                record: None,
            };
            sink.sample(profile, &sample).map(|()| true)
        }

        fn flush(&mut self) -> Result<()> {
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
        let (interval, mut now) = (Duration::from_secs(1), Instant::now());
        let window = 2 * interval;
        let mut window = Window::new(Pace { interval, window }, now);
        let mut feed = Counter::default();
        let mut step = |window: &mut Window| {
            now += interval;
            window.fill(&mut feed, now).unwrap();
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
