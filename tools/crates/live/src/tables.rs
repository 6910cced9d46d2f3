// SPDX-License-Identifier: MIT OR Apache-2.0

//! Knows the unwind rules of sampled files, and gives the driver tables for the busy ones.
//!
//! A table costs about as much to compile as it costs to copy and unwind a few times its
//! `.eh_frame`'s size in stacks. So a file gets one once that much has been copied for it, which
//! wastes at most as much again as knowing the future would.

use crate::cookies::Lender;
use crate::files::Files;
use oxprof_abi::Frame;
use oxprof_profile::FileId;
use oxprof_stream::Decoder;
use oxprof_unwind::Rules;
use oxprof_unwind::rule::{Row, Rule};
use rustc_hash::FxHashMap;
use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};

/// What a copy costs apart from its stack, in bytes of stack.
const COPY_OVERHEAD: usize = 2048;
/// Compiling a byte of `.eh_frame` costs about as much as copying and unwinding this many.
const BREAK_EVEN: usize = 6;
/// How many rules are remembered before all are forgotten.
const MAX_REMEMBERED: usize = 1 << 18;

type Job = (u32, Arc<Rules>);

pub(crate) struct Tables {
    /// By the file that was read. `None` if it is for another machine.
    rules: FxHashMap<FileId, Option<Arc<Rules>>>,
    /// By frame.
    remembered: FxHashMap<u64, Rule>,
    /// How many bytes have been copied for each cookie, until its table is asked for.
    copied: FxHashMap<u32, Option<usize>>,
    /// The cookies of the stack that is being unwound.
    used: Vec<u32>,
    /// Does not keep the driver busy while it compiles.
    lender: Weak<dyn Lender>,
    compiler: Option<(Sender<Job>, Receiver<io::Error>)>,
}

impl Tables {
    pub fn new(lender: Weak<dyn Lender>) -> Self {
        Self {
            rules: FxHashMap::default(),
            remembered: FxHashMap::default(),
            copied: FxHashMap::default(),
            used: Vec::new(),
            lender,
            compiler: None,
        }
    }

    fn rules(&mut self, decoder: &Decoder, files: &Files, cookie: u32) -> Option<&Arc<Rules>> {
        let file = decoder.file(cookie)?;
        let image = files.image(file)?;
        let new = || Rules::new(image.clone()).map(Arc::new);
        self.rules.entry(file).or_insert_with(new).as_ref()
    }

    /// The rule for the byte at `offset` in the file of `cookie`.
    pub fn rule(&mut self, decoder: &Decoder, files: &Files, cookie: u32, offset: u64) -> Rule {
        if !self.used.contains(&cookie) {
            self.used.push(cookie);
        }
        let frame = Frame::File { cookie, offset }.word();
        if let Some(&rule) = self.remembered.get(&frame) {
            return rule;
        }
        let Some(rule) = self.rules(decoder, files, cookie).map(|it| it.at(offset)) else {
            return Rule::default();
        };
        if self.remembered.len() == MAX_REMEMBERED {
            self.remembered.clear();
        }
        self.remembered.insert(frame, rule);
        rule
    }

    /// Blames a copy of `bytes` bytes on the files whose rules were used since the last call.
    pub fn charge(&mut self, decoder: &Decoder, files: &Files, bytes: usize) {
        while let Some(cookie) = self.used.pop() {
            let Some(copied) = self.copied.entry(cookie).or_insert(Some(0)) else {
                continue;
            };
            *copied += bytes + COPY_OVERHEAD;
            let copied = *copied;
            let rules = self.rules(decoder, files, cookie);
            if let Some(rules) = rules
                .filter(|it| copied >= BREAK_EVEN * it.bytes())
                .cloned()
            {
                self.copied.insert(cookie, None);
                self.compile((cookie, rules));
            }
        }
    }

    /// Like [`Self::charge`], for a stack that no table could have spared.
    pub fn excuse(&mut self) {
        self.used.clear();
    }

    fn compile(&mut self, job: Job) {
        let (jobs, _) = self.compiler.get_or_insert_with(|| {
            let (jobs, queue) = mpsc::channel();
            let (complaints, failures) = mpsc::channel();
            let lender = self.lender.clone();
            let thread = std::thread::Builder::new().name("oxprof-tables".into());
            // Without the thread, stacks go on being copied.
            let _ = thread.spawn(move || serve(&queue, &lender, &complaints));
            (jobs, failures)
        });
        let _ = jobs.send(job);
    }

    /// Why the driver refused a table, if it has.
    pub fn failure(&self) -> Option<io::Error> {
        self.compiler.as_ref()?.1.try_recv().ok()
    }
}

fn serve(queue: &Receiver<Job>, lender: &Weak<dyn Lender>, complaints: &Sender<io::Error>) {
    for (cookie, rules) in queue.iter().take_while(|_| lender.strong_count() > 0) {
        let loaded = match (rules.table(), lender.upgrade()) {
            (Some(rows), Some(lender)) => lender.load_table(&request(cookie, &rows)),
            (None, _) => Err(io::ErrorKind::FileTooLarge.into()),
            (_, None) => return,
        };
        if let Err(error) = loaded {
            let _ = complaints.send(error);
        }
    }
}

fn request(cookie: u32, rows: &[Row]) -> Vec<u64> {
    let mut words = Vec::with_capacity(2 + 2 * rows.len());
    words.extend([cookie.into(), rows.len() as u64]);
    words.extend(rows.iter().flat_map(Row::words));
    words
}
