// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the unwind rules of sampled files, and gives the producer tables for the busy files.
//!
//! While the producer lacks a file's unwind table, it copies each stack that passes through the
//! file. A table ends those copies, but compiling one costs time that a file with few samples would
//! never repay. So a file gets its table once its copies have cost about as much as the table will.
//! That wastes at most as much again as the best choice in hindsight would have cost. A file gets
//! its table at once if a copy has been too short, because only the producer can then find the rest.
//!
//! The tables of the system's own files are kept in the cache. Taking one from there costs far less, and
//! so is tried first.

use super::compiler::{CachePlace, Compiler, Order};
use super::files::Files;
use crate::CookieFiles;
use oxprof_profile::{Cookie, FileId, FileOffset, Sweep};
use oxprof_stream::Decoder;
use oxprof_symbols::Installed;
use oxprof_unwind::Rules;
use oxprof_unwind::rule::Rule;
use rustc_hash::FxHashMap;
use std::io;
use std::sync::{Arc, Weak};

/// The fixed cost of one stack copy, as a number of bytes of stack that would cost as much.
pub const COPY_OVERHEAD: usize = 2048;
/// The same for one table.
const TABLE_OVERHEAD: usize = 32 << 10;
/// Compiling a byte of `.eh_frame` costs about as much as copying and unwinding this many bytes.
const BREAK_EVEN: usize = 6;
/// Loading a file's table from the cache costs about as much as copies of the file's size do. With an idle
/// CPU to do that work, the table is loaded after one part in this many.
const IDLE_RECALL_SHARE: u64 = 16;
/// How many rules are cached before the cache is emptied.
const MAX_CACHED: usize = 1 << 18;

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
    /// The cookies whose tables the cache may have or get.
    cacheable: FxHashMap<Cookie, Cacheable>,
    cache: Option<CachePlace>,
    /// Takes the tables.
    producer: Weak<dyn CookieFiles>,
    /// It is started when it is first needed.
    compiler: Option<Compiler>,
}

struct Cacheable {
    file: Installed,
    /// How many bytes have been copied that point into the file. `None` once the cache has been asked.
    cost: Option<u64>,
}

impl UnwindTables {
    pub fn new(producer: Weak<dyn CookieFiles>, cache: Option<CachePlace>) -> Self {
        Self {
            rules: FxHashMap::default(),
            cached: FxHashMap::default(),
            copied: FxHashMap::default(),
            used: Vec::new(),
            cacheable: FxHashMap::default(),
            cache,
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
        if let Some(rule) = self.known_rule(cookie, offset) {
            return rule;
        }
        self.note(cookie);
        let Some(rule) = self.rules(decoder, files, cookie).map(|it| it.at(offset)) else {
            return Rule::default();
        };
        if self.cached.len() == MAX_CACHED {
            self.cached.clear();
        }
        self.cached.insert((cookie, offset), rule);
        rule
    }

    /// Like [`Self::rule`], if that has been looked up before.
    #[inline]
    pub fn known_rule(&mut self, cookie: Cookie, offset: FileOffset) -> Option<Rule> {
        let rule = *self.cached.get(&(cookie, offset))?;
        self.note(cookie);
        Some(rule)
    }

    /// Notes that the present stack passes through the file of `cookie`.
    pub fn note(&mut self, cookie: Cookie) {
        if self.used.last() != Some(&cookie) && !self.used.contains(&cookie) {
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
        // After the end, a table would come too late.
        while let Some(cookie) = self.used.pop().filter(|_| !decoder.has_ended()) {
            let Some(copied) = self.copied.entry(cookie).or_insert(Some(0)) else {
                continue;
            };
            *copied += bytes + COPY_OVERHEAD;
            let copied = *copied;
            let rules = self.rules(decoder, files, cookie).cloned();
            let is_due = match &rules {
                Some(it) => {
                    is_urgent
                        || it.switches_stacks()
                        || copied >= BREAK_EVEN * it.bytes() + TABLE_OVERHEAD
                }
                None => files.is_plain_code(decoder, cookie),
            };
            if is_due {
                self.copied.insert(cookie, None);
                self.recall(cookie, usize::MAX, false);
                // Rules that depend on a debug file can change while their file stays the same.
                let image = decoder.file(cookie).and_then(|file| files.image(file));
                let file = self.cacheable.remove(&cookie).map(|it| it.file);
                let file = file.filter(|_| image.is_some_and(|it| it.describes_its_frames()));
                let order = rules.map(|rules| Order::Compile(rules, file));
                self.compiler()
                    .order(cookie, order.unwrap_or(Order::Generated));
            }
        }
    }

    /// Notes that `cookie` stands for a file whose table the cache may keep.
    pub fn may_cache(&mut self, cookie: Cookie, file: Installed) {
        if self.cache.is_some() {
            let cost = Some(0);
            self.cacheable.insert(cookie, Cacheable { file, cost });
        }
    }

    /// Charges a copy of `bytes` bytes to the file of `cookie`, which it points into, and asks the cache
    /// for that file's table once loading it has become worthwhile. The file need not have been read.
    pub fn recall(&mut self, cookie: Cookie, bytes: usize, is_busy: bool) {
        let share = if is_busy { 1 } else { IDLE_RECALL_SHARE };
        let Some(Cacheable { file, cost }) = self.cacheable.get_mut(&cookie) else {
            return;
        };
        *cost = cost.map(|cost| cost.saturating_add(bytes.saturating_add(COPY_OVERHEAD) as u64));
        if (cost.take_if(|cost| *cost >= file.stamp.size / share)).is_some() {
            let order = Order::Recall(file.clone());
            self.compiler().order(cookie, order);
        }
    }

    /// The compiler, which is started if need be.
    pub fn compiler(&mut self) -> &Compiler {
        let start = || Compiler::start(self.producer.clone(), self.cache.clone());
        self.compiler.get_or_insert_with(start)
    }

    /// Forgets the files that `sweep` has removed, and renumbers the others.
    pub fn renumber(&mut self, decoder: &Decoder, sweep: &Sweep) {
        let rules = std::mem::take(&mut self.rules).into_iter();
        let rules = rules.filter_map(|(file, rules)| Some((sweep.files.new_id(file)?, rules)));
        self.rules = rules.collect();
        (self.cached).retain(|&(cookie, _), _| decoder.file(cookie).is_some());
        (self.copied).retain(|&cookie, _| decoder.file(cookie).is_some());
        (self.cacheable).retain(|&cookie, _| decoder.file(cookie).is_some());
    }

    /// Why a table could not be compiled or loaded, if that has happened.
    pub fn failure(&self) -> Option<io::Error> {
        self.compiler.as_ref()?.failure()
    }
}
