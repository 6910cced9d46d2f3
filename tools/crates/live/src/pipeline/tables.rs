// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the unwind rules of sampled files, and gives the producer tables for the busy files.
//!
//! While the producer lacks a file's unwind table, it copies each stack that passes through the
//! file. A table ends those copies, but compiling one costs time that a file with few samples would
//! never repay. So a file gets its table once its copies have cost about as much as the table will.
//! That wastes at most as much again as the best choice in hindsight would have cost. A file gets
//! its table at once if a copy has been too short, because only the producer can then find the rest.

use super::files::Files;
use crate::CookieFiles;
use oxprof_profile::{Cookie, FileId, FileOffset, Sweep};
use oxprof_stream::Decoder;
use oxprof_unwind::Rules;
use oxprof_unwind::rule::{Row, Rule, form};
use rustc_hash::FxHashMap;
use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};

/// The fixed cost of one stack copy, as a number of bytes of stack that would cost as much.
const COPY_OVERHEAD: usize = 2048;
/// Compiling a byte of `.eh_frame` costs about as much as copying and unwinding this many bytes.
const BREAK_EVEN: usize = 6;
/// How many rules are cached before the cache is emptied.
const MAX_CACHED: usize = 1 << 18;

/// Asks for the table of these rules to be compiled and loaded for this cookie. A file
/// without rules holds generated code.
type Job = (Cookie, Option<Arc<Rules>>);

/// The unwind rules of the sampled files, and what each file's stack copies have cost.
pub struct UnwindTables {
    /// The rules of each file that has been read. `None` for a file of another architecture.
    rules: FxHashMap<FileId, Option<Arc<Rules>>>,
    /// The rules that have been looked up, by their frames.
    cached: FxHashMap<(Cookie, FileOffset), Rule>,
    /// How many bytes have been copied for each cookie. `None` once its table has been asked for.
    copied: FxHashMap<Cookie, Option<usize>>,
    /// The cookies whose rules the present stack has needed.
    used: Vec<Cookie>,
    /// Takes the tables. The reference is weak so that a long compilation does not keep the
    /// producer busy after the run has ended.
    producer: Weak<dyn CookieFiles>,
    /// The channels to and from the thread that compiles tables, once it has been started.
    compiler: Option<(Sender<Job>, Receiver<io::Error>)>,
}

impl UnwindTables {
    pub fn new(producer: Weak<dyn CookieFiles>) -> Self {
        Self {
            rules: FxHashMap::default(),
            cached: FxHashMap::default(),
            copied: FxHashMap::default(),
            used: Vec::new(),
            producer,
            compiler: None,
        }
    }

    fn rules(&mut self, decoder: &Decoder, files: &Files, cookie: Cookie) -> Option<&Arc<Rules>> {
        let file = decoder.file(cookie)?;
        let image = files.image(file)?;
        let new = || Rules::new(image.clone()).map(Arc::new);
        self.rules.entry(file).or_insert_with(new).as_ref()
    }

    /// The rule for the byte at `offset` in the file of `cookie`.
    pub fn rule(
        &mut self,
        decoder: &Decoder,
        files: &Files,
        cookie: Cookie,
        offset: FileOffset,
    ) -> Rule {
        self.note(cookie);
        let frame = (cookie, offset);
        if let Some(&rule) = self.cached.get(&frame) {
            return rule;
        }
        let Some(rule) = self.rules(decoder, files, cookie).map(|it| it.at(offset)) else {
            return Rule::default();
        };
        if self.cached.len() == MAX_CACHED {
            self.cached.clear();
        }
        self.cached.insert(frame, rule);
        rule
    }

    /// Notes that the present stack passes through the file of `cookie`.
    pub fn note(&mut self, cookie: Cookie) {
        if !self.used.contains(&cookie) {
            self.used.push(cookie);
        }
    }

    /// Whether the frame pointer leads to the caller of the code at `offset` in the file of `cookie`.
    pub fn has_frame_record(
        &mut self,
        decoder: &Decoder,
        files: &Files,
        cookie: Cookie,
        offset: FileOffset,
    ) -> bool {
        let rule = self.rule(decoder, files, cookie, offset);
        let rules = self.rules(decoder, files, cookie);
        rules.is_some_and(|rules| rules.has_frame_record(offset, &rule))
    }

    /// Forgets which files the previous stack has needed. Call this before unwinding a stack.
    pub fn begin_stack(&mut self) {
        self.used.clear();
    }

    /// Charges a copy of `bytes` bytes to each file that the present stack has needed, and orders
    /// the table of each file that has reached its break-even point, or of all if `is_urgent`.
    pub fn charge(&mut self, decoder: &Decoder, files: &Files, bytes: usize, is_urgent: bool) {
        while let Some(cookie) = self.used.pop() {
            let Some(copied) = self.copied.entry(cookie).or_insert(Some(0)) else {
                continue;
            };
            *copied += bytes + COPY_OVERHEAD;
            let copied = *copied;
            let rules = self.rules(decoder, files, cookie).cloned();
            let is_due = match &rules {
                Some(it) => is_urgent || it.switches_stacks() || copied >= BREAK_EVEN * it.bytes(),
                None => files.is_plain_code(decoder, cookie),
            };
            if is_due {
                self.copied.insert(cookie, None);
                self.compile((cookie, rules));
            }
        }
    }

    fn compile(&mut self, job: Job) {
        let (jobs, _) = self.compiler.get_or_insert_with(|| {
            let (jobs, queue) = mpsc::channel();
            let (errors, failures) = mpsc::channel();
            let producer = self.producer.clone();
            let thread = std::thread::Builder::new().name("oxprof-tables".into());
            // If the thread cannot be started, stacks simply go on being copied.
            let _ = thread.spawn(move || serve(&queue, &producer, &errors));
            (jobs, failures)
        });
        let _ = jobs.send(job);
    }

    /// Forgets the files that `sweep` has removed, and renumbers the others.
    pub fn renumber(&mut self, decoder: &Decoder, sweep: &Sweep) {
        let rules = std::mem::take(&mut self.rules).into_iter();
        let rules = rules.filter_map(|(file, rules)| Some((sweep.files.new_id(file)?, rules)));
        self.rules = rules.collect();
        (self.copied).retain(|&cookie, _| decoder.file(cookie).is_some());
    }

    /// Why a table could not be compiled or loaded, if that has happened.
    pub fn failure(&self) -> Option<io::Error> {
        self.compiler.as_ref()?.1.try_recv().ok()
    }
}

/// The work of the compiler thread, which ends with the run.
fn serve(queue: &Receiver<Job>, producer: &Weak<dyn CookieFiles>, errors: &Sender<io::Error>) {
    for (cookie, rules) in queue.iter().take_while(|_| producer.strong_count() > 0) {
        let rule = Rule::bare(form::GENERATED);
        let rows = rules.map_or(Some(vec![Row { start: 0, rule }]), |rules| rules.table());
        let loaded = match (rows, producer.upgrade()) {
            (Some(rows), Some(producer)) => producer.load_table(cookie, &rows),
            (None, _) => Err(io::ErrorKind::FileTooLarge.into()),
            (_, None) => return,
        };
        if let Err(error) = loaded {
            let _ = errors.send(error);
        }
    }
}
