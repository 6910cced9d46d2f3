// SPDX-License-Identifier: MIT OR Apache-2.0

//! Stores a run as a series of recordings, its *pieces*, while the sampling goes on.
//!
//! A sample goes into the piece that is open when it leaves the pipeline, so it is in exactly one. A loss is
//! counted in the first piece that can be written after it. Samples that cannot be written become a loss.

use super::MAX_STACKS;
use super::copier::Copier;
use super::kept::Samples;
use super::pieces::{Bound, Folder};
use crate::Pipeline;
use anyhow::Result;
use oxprof_host::clock::{self, SECOND};
use oxprof_profile::{Counts, Holder, Loss, Profile, Sweep};
use oxprof_recording::{PieceName, Writer};
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::time::SystemTime;

/// The most samples that wait in memory before they are written.
const MAX_WAITING: usize = 1 << 16;
/// How long a piece that has ended waits for the names in files that are still being read.
const NAME_WAIT: u64 = 10 * SECOND;
/// The most old pieces that are deleted for one write. Whatever else fills the disk then does not cost the
/// whole history at once.
const MAX_DROPS: usize = 4;
/// With less room than this on the disk, old pieces are deleted before a write can fail.
const RESERVE_BYTES: u64 = 256 << 10;
/// A piece ends early if it reaches one part in this many of the bytes that are kept.
const LEAST_PIECES: u64 = 4;

/// How a run is cut into pieces.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// The length or the size of a piece.
    pub every: Bound,
    /// How much is kept, unless all is.
    pub keep: Option<Bound>,
    /// Is given the path of each piece that is ready to be pushed, those of earlier runs first.
    pub outbox: Option<Sender<PathBuf>>,
}

struct Piece {
    path: PathBuf,
    writer: Writer,
    copy: Copier,
    /// The run's counts up to the start of this piece.
    before: Counts,
}

pub struct Rotator {
    plan: Rotation,
    folder: Folder,
    pub waiting: Samples,
    /// `None` until there is something to write, and while no file can be made.
    open: Option<Piece>,
    /// The pieces that have all their samples, and wait for names.
    ended: VecDeque<Piece>,
    /// When the stretch of the run that no piece has yet began, and when the open piece is to end.
    start: u64,
    due: u64,
    /// The run's counts as far as pieces hold them.
    stored: Counts,
    /// The samples that could not be written.
    unwritten: u64,
    /// Messages for the user that have yet to be shown, and whether the latest write has failed.
    pub messages: Vec<String>,
    is_failing: bool,
    /// The bytes of the pieces that have been completed.
    pub bytes: u64,
}

impl Rotator {
    pub fn new(path: &Path, plan: Rotation) -> Result<Self> {
        let folder = Folder::open(path)?;
        // The user should hear at once if nothing can be written there. A full disk may get room later.
        if folder.free_bytes() > RESERVE_BYTES {
            Writer::create(&folder.new_name(false))?;
        }
        if let Some(outbox) = &plan.outbox {
            let unsent = folder
                .pieces()
                .into_iter()
                .filter(|it| PieceName::of(&it.0).is_some_and(|it| it.pushed.is_some()));
            unsent.for_each(|(path, _)| drop(outbox.send(path)));
        }
        Ok(Self {
            plan,
            folder,
            waiting: Samples::default(),
            open: None,
            ended: VecDeque::new(),
            start: 0,
            due: u64::MAX,
            stored: Counts::default(),
            unwritten: 0,
            messages: Vec::new(),
            is_failing: false,
            bytes: 0,
        })
    }

    /// Begins a piece at the time `start`.
    pub fn begin(&mut self, start: u64) {
        self.start = start;
        self.due = match self.plan.every {
            Bound::Size(_) => u64::MAX,
            Bound::Time(length) => {
                let length = u64::try_from(length.as_nanos()).unwrap_or(u64::MAX);
                // A piece that ends a little late does not put off all later ones.
                let late = start
                    .checked_sub(self.due)
                    .filter(|&late| late < length / 2);
                (start - late.unwrap_or(0)).saturating_add(length)
            }
        };
        self.prune();
    }

    /// When the open piece is to end, on the clock of the samples.
    pub fn due(&self) -> u64 {
        let is_large = |piece: &Piece| piece.writer.bytes() >= self.largest_piece();
        if self.open.as_ref().is_some_and(is_large) {
            0
        } else {
            self.due
        }
    }

    fn largest_piece(&self) -> u64 {
        let size = |bound| match bound {
            Some(Bound::Size(bytes)) => bytes,
            _ => u64::MAX,
        };
        size(Some(self.plan.every)).min(size(self.plan.keep) / LEAST_PIECES)
    }

    /// Whether there is work for [`Self::flush`].
    pub fn is_behind(&self) -> bool {
        self.waiting.len() > 0 || !self.ended.is_empty()
    }

    /// Keeps the memory in bounds, and the pieces near their size.
    pub fn tidy(&mut self, pipeline: &mut Pipeline) {
        pipeline.sweep(&mut [self]);
        pipeline.take_exited();
        // A sample takes some 16 bytes.
        if self.waiting.len() as u64 >= (MAX_WAITING as u64).min(self.largest_piece() / 64) {
            self.flush(pipeline);
        }
    }

    /// Writes the waiting samples, and completes the pieces that have their names.
    pub fn flush(&mut self, pipeline: &mut Pipeline) {
        if self.waiting.len() > 0 {
            let all = pipeline.name();
            self.write(all, all.about.end);
        }
        self.complete(pipeline);
    }

    /// Ends the open piece, and begins the next.
    pub fn rotate(&mut self, pipeline: &mut Pipeline) {
        let end = clock::now().max(pipeline.profile().about.end);
        pipeline.warn_of_past_jits();
        self.write(pipeline.name(), end);
        if let Some(piece) = self.open.take() {
            self.ended.push_back(piece);
            // Each piece has the warnings of its own time.
            self.messages.append(&mut pipeline.profile_mut().warnings);
        }
        self.complete(pipeline);
        self.begin(end);
    }

    /// Writes the last piece. Returns `profile` with the counts of what all the pieces hold.
    pub fn finish(&mut self, mut profile: Profile) -> Profile {
        self.write(&profile, profile.about.end);
        self.ended.extend(self.open.take());
        while let Some(piece) = self.ended.pop_front() {
            self.close(piece, &profile);
        }
        self.prune();
        profile.counts = self.counts(&profile, 0);
        profile.check_counts("the pieces");
        profile
    }

    /// The run's counts, if `more` samples are written.
    fn counts(&self, all: &Profile, more: u64) -> Counts {
        let mut counts = all.counts.clone();
        counts.recorded = self.stored.recorded + more;
        counts
            .lost
            .extend((self.unwritten > 0).then_some((Loss::DiskFull, self.unwritten)));
        counts
    }

    fn open_paths(&self) -> Vec<&Path> {
        self.ended
            .iter()
            .chain(&self.open)
            .map(|it| &*it.path)
            .collect()
    }

    /// Deletes what is not to be kept, and leaves room for a piece as large as the latest ones.
    fn prune(&self) {
        if let Some(keep) = self.plan.keep {
            let room = match keep {
                Bound::Size(_) if self.open.is_none() => self.largest_piece(),
                _ => 0,
            };
            self.folder.prune(keep, room, &self.open_paths());
        }
    }

    /// Deletes the oldest piece, if the user has agreed to lose old pieces.
    fn make_room(&mut self) -> bool {
        let has_dropped = self.plan.keep.is_some() && self.folder.drop_oldest(&self.open_paths());
        if has_dropped {
            self.messages
                .push("the disk is full, so the oldest piece was deleted; lower --keep".into());
        }
        has_dropped
    }

    /// Writes the waiting samples and the counts up to the time `end`, or else counts those samples as lost.
    fn write(&mut self, all: &Profile, end: u64) {
        let samples = std::mem::take(&mut self.waiting);
        if self.folder.free_bytes() < RESERVE_BYTES {
            self.make_room();
        }
        for drops in 0.. {
            let Err(error) = self.try_write(all, &samples, end) else {
                self.is_failing = false;
                return;
            };
            // Nothing can follow half a chunk, so the piece stays as it is, and reads as cut.
            match self.open.take() {
                Some(piece) if piece.before == self.stored => {
                    drop(std::fs::remove_file(piece.path))
                }
                Some(piece) => self.hand_over(piece.path),
                None => {}
            }
            if drops == MAX_DROPS || !self.make_room() {
                self.unwritten += samples.count();
                if !std::mem::replace(&mut self.is_failing, true) {
                    self.messages
                        .push(format!("{error:#}; until then samples count as lost"));
                }
                return;
            }
        }
    }

    fn try_write(&mut self, all: &Profile, samples: &Samples, end: u64) -> Result<()> {
        let counts = self.counts(all, samples.count());
        let piece = match &mut self.open {
            Some(piece) => piece,
            vacant => {
                let path = self.folder.new_name(self.plan.outbox.is_some());
                let (mut writer, mut copy) = (Writer::create(&path)?, Copier::new(all));
                writer.publish()?;
                // The two clocks drift apart in every suspend.
                let now = SystemTime::UNIX_EPOCH
                    .elapsed()
                    .unwrap_or_default()
                    .as_nanos() as u64;
                let about = &mut copy.part.about;
                about.start = self.start;
                about.wall_start = (now + self.start).saturating_sub(clock::now());
                let before = self.stored.clone();
                vacant.insert(Piece {
                    path,
                    writer,
                    copy,
                    before,
                })
            }
        };
        let Piece {
            writer,
            copy,
            before,
            ..
        } = piece;
        copy.refresh(all);
        for sample in samples.iter(all) {
            let sample = copy.sample(all, &all.stacks, &sample);
            writer.push(&copy.part, &sample);
        }
        let part = &mut copy.part;
        (part.counts, part.about.end) = (counts.since(before), end.max(part.about.start));
        part.warnings.clone_from(&all.warnings);
        if part.stacks.len() > MAX_STACKS {
            writer.forget_stacks(part)?;
            copy.stacks.clear();
        } else {
            writer.flush(part)?;
        }
        (self.stored, self.start) = (counts, end.max(self.start));
        Ok(())
    }

    /// Completes the pieces that have ended, unless their files are still being read.
    fn complete(&mut self, pipeline: &mut Pipeline) {
        let is_late = |piece: &Piece| clock::now() > piece.copy.part.about.end + NAME_WAIT;
        while (self.ended.front()).is_some_and(|it| !pipeline.is_reading_files() || is_late(it)) {
            if let Some(piece) = self.ended.pop_front() {
                self.close(piece, pipeline.name());
            }
        }
    }

    fn close(&mut self, mut piece: Piece, all: &Profile) {
        piece.copy.refresh(all);
        // All its samples are on the disk already. After a failure it reads as cut.
        self.bytes += piece.writer.finish(&piece.copy.part).unwrap_or(0);
        self.hand_over(piece.path);
    }

    fn hand_over(&self, piece: PathBuf) {
        self.plan.outbox.as_ref().map(|outbox| outbox.send(piece));
    }
}

impl Holder for Rotator {
    fn mark(&self, sweep: &mut Sweep) {
        self.waiting.mark(sweep, true);
        (self.ended.iter().chain(&self.open)).for_each(|it| it.copy.mark(sweep));
    }

    fn renumber(&mut self, sweep: &Sweep) {
        self.waiting.renumber(sweep, true);
        (self.ended.iter_mut().chain(&mut self.open)).for_each(|it| it.copy.renumber(sweep));
    }
}
