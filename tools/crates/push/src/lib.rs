// SPDX-License-Identifier: MIT OR Apache-2.0

//! Sends the pieces of a continuous recording to Grafana Pyroscope.
//!
//! A [`Pusher`] is a thread that is given the path of each finished piece. It turns the piece into requests,
//! one or more for each service, and has the [`Server`] take them in order. The recorder never waits for it.
//! The piece's file name says how many of its requests are done with, so a later recorder goes on from there.

#![forbid(unsafe_code)]

mod requests;
mod server;

pub use requests::Label;
pub use server::Server;

use anyhow::Result;
use nix::sys::signal::{SigSet, SigmaskHow};
use oxprof_recording::PieceName;
use requests::Request;
use server::Answer;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// The first and the longest pause after a request that has failed.
const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];
/// How often a request is tried that the server answers with an error of an unknown kind.
const MAX_DOUBTFUL: u32 = 10;
/// How long the last pieces are given once the recording has ended. The others are left for the next run.
const LAST_WAIT: Duration = Duration::from_millis(1000);
/// How often a wait looks whether the end has come.
const TICK: Duration = Duration::from_millis(20);

/// What has become of the pieces of one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// The samples that the server has taken, and those that it has refused for good.
    pub sent: u64,
    /// See `sent`.
    pub refused: u64,
    /// The pieces that were deleted or unreadable before they could be sent.
    pub dropped: u64,
    /// The pieces that are still on the disk.
    pub waiting: u64,
    /// The requests that were sent again although the server may have had them, because no answer came.
    pub repeated: u64,
}

impl Tally {
    /// Whether everything has arrived exactly once.
    pub fn is_complete(&self) -> bool {
        self.refused + self.dropped + self.waiting + self.repeated == 0
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "pushed {} samples", self.sent)?;
        let others = [
            (self.refused, "samples were refused"),
            (self.dropped, "pieces were given up"),
            (self.waiting, "pieces wait for the next run"),
            (self.repeated, "requests without an answer were repeated"),
        ];
        (others.iter().filter(|it| it.0 > 0))
            .try_for_each(|(count, what)| write!(out, "; {count} {what}"))
    }
}

/// The moment by which the pusher must have ended, once there is one.
#[derive(Clone, Default)]
struct Ending(Arc<OnceLock<Instant>>);

impl Ending {
    fn is_over(&self) -> bool {
        self.0.get().is_some_and(|&end| Instant::now() >= end)
    }
}

/// Sends pieces in the background.
pub struct Pusher {
    outbox: Sender<PathBuf>,
    ending: Ending,
    unstarted: Option<(Server, Vec<Label>, Receiver<PathBuf>)>,
    thread: Option<JoinHandle<Tally>>,
}

impl Pusher {
    /// Prepares to send to `server`, with these further `labels`.
    pub fn new(server: Server, labels: Vec<Label>) -> Self {
        let (outbox, pieces) = mpsc::channel();
        Self {
            outbox,
            ending: Ending::default(),
            unstarted: Some((server, labels, pieces)),
            thread: None,
        }
    }

    /// Takes the paths of the pieces that are to be sent.
    pub fn outbox(&self) -> Sender<PathBuf> {
        self.outbox.clone()
    }

    /// Starts the thread, which gives its messages for the user to `tell`.
    pub fn start(&mut self, tell: fn(&str)) -> Result<()> {
        let Some((server, labels, pieces)) = self.unstarted.take() else {
            return Ok(());
        };
        let (ending, tally, trouble) = (self.ending.clone(), Tally::default(), None);
        let worker = Worker {
            server,
            labels,
            ending,
            tell,
            tally,
            trouble,
        };
        // The recorder waits for its signals, so no other thread may take them.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = std::thread::Builder::new()
            .name("oxprof-push".into())
            .spawn(move || worker.run(&pieces));
        mask.thread_set_mask()?;
        self.thread = Some(thread?);
        Ok(())
    }

    /// Gives the last pieces a moment, and says what has become of all.
    pub fn finish(self) -> Tally {
        self.ending.0.get_or_init(|| Instant::now() + LAST_WAIT);
        // An empty path wakes the thread.
        let _ = self.outbox.send(PathBuf::new());
        self.thread
            .and_then(|it| it.join().ok())
            .unwrap_or_default()
    }
}

struct Worker {
    server: Server,
    labels: Vec<Label>,
    ending: Ending,
    tell: fn(&str),
    tally: Tally,
    /// Why requests are failing, if the user has been told so.
    trouble: Option<String>,
}

impl Worker {
    fn run(mut self, pieces: &Receiver<PathBuf>) -> Tally {
        // The samples' own thread must not wait for a CPU because of this one.
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10);
        for piece in pieces.iter().take_while(|it| !it.as_os_str().is_empty()) {
            match self.push(&piece) {
                Ok(is_done) => self.tally.waiting += u64::from(!is_done),
                Err(error) => {
                    self.tally.dropped += 1;
                    let (name, count) = (piece.display(), self.tally.dropped);
                    (self.tell)(&format!(
                        "gave up pushing {name}, which makes {count}: {error:#}"
                    ));
                }
            }
        }
        self.tally
    }

    /// Sends what is left of `piece`. Returns false if the end has come first.
    fn push(&mut self, piece: &Path) -> Result<bool> {
        let (mut path, mut name) = (
            piece.to_owned(),
            PieceName::of(piece).ok_or(anyhow::anyhow!("it is no piece"))?,
        );
        check_kept(&path)?;
        if self.ending.is_over() {
            return Ok(false);
        }
        let requests = requests::of(&path, &self.labels);
        let all = requests.as_deref().unwrap_or_default();
        for (done, request) in all.iter().enumerate().skip(name.pushed.unwrap_or(0)) {
            if !self.deliver(request, &path)? {
                return Ok(false);
            }
            name.pushed = Some(done + 1).filter(|&done| done < all.len());
            path = rename(&path, &name);
        }
        name.pushed = None;
        rename(&path, &name);
        requests.map(|_| true)
    }

    /// Tries `request` until the server has taken or refused it. Returns false if the end has come first.
    fn deliver(&mut self, request: &Request, piece: &Path) -> Result<bool> {
        let (mut pause, mut doubtful) = (PAUSES[0], 0);
        loop {
            let (why, wait) = match self.server.post(request, &|| self.ending.is_over())? {
                Answer::Taken => {
                    self.trouble
                        .take()
                        .inspect(|_| (self.tell)("the server takes pieces again"));
                    self.tally.sent += request.samples;
                    return Ok(true);
                }
                Answer::Doubtful(why) if doubtful < MAX_DOUBTFUL => {
                    doubtful += 1;
                    (why, None)
                }
                Answer::Refused(why) | Answer::Doubtful(why) => {
                    self.tally.refused += request.samples;
                    let (count, name) = (request.samples, piece.display());
                    (self.tell)(&format!(
                        "the server has refused {count} samples of {name} for good: {why}"
                    ));
                    return Ok(true);
                }
                Answer::Later(why, wait) => (why, wait),
                Answer::Missing(why) => {
                    self.tally.repeated += u64::from(!self.ending.is_over());
                    (why, None)
                }
            };
            if self.trouble.is_none() {
                (self.tell)(&format!("cannot push: {why}; the pieces wait on the disk"));
                self.trouble = Some(why);
            }
            // Many machines that lost their server together should not all come back at one moment.
            let spread = 0.75 + f64::from(std::process::id() % 64) / 256.0;
            let until = Instant::now() + wait.unwrap_or(pause.mul_f64(spread));
            while Instant::now() < until && !self.ending.is_over() {
                std::thread::sleep(5 * TICK);
            }
            check_kept(piece)?;
            if self.ending.is_over() {
                return Ok(false);
            }
            pause = PAUSES[1].min(2 * pause);
        }
    }
}

fn check_kept(piece: &Path) -> Result<()> {
    anyhow::ensure!(
        piece.exists(),
        "it was deleted before the server took it; raise --keep"
    );
    Ok(())
}

/// Gives `piece` its new `name`, and returns its path afterwards.
fn rename(piece: &Path, name: &PieceName) -> PathBuf {
    let new = piece.with_file_name(name.to_string());
    std::fs::rename(piece, &new).map_or(piece.to_owned(), |()| new)
}
