// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recognises code that a program has copied to anonymous memory, and put in place of the original.
//!
//! Programs do that to get their text onto huge pages, as `node --use-largepages` does. The producer
//! then sees only anonymous frames. If such a frame lies within the text of the process's executable,
//! a helper [compares](compare) the memory there with the file. Where the two are equal, the frames
//! are turned back into frames of that file, before they are unwound and named.
//!
//! The comparison is made a moment after the first sample, and is believed for the whole life of the
//! program. That is safe for an executable, whose addresses are never given to other code. It would
//! not be for a library, which can be unloaded.

mod compare;

use super::files::Files;
use crate::CookieFiles;
use compare::{COMPARE, Moved};
use oxprof_abi::{Cookie, FileOffset, Frame, Head, Task, User, attachment};
use oxprof_helper::{Pool, Strand, Strands, lock};
use oxprof_host::clock;
use oxprof_host::ending::Wait;
use oxprof_host::process::ProcDir;
use oxprof_profile::{ByteSlice, FileStamp, ProgramKey};
use oxprof_stream::{CookieRecord, Decoder, IncompleteSample, attachments};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

/// How often one program is looked at. It may move its code after the first look, or in parts.
const MAX_LOOKS: u8 = 8;
/// A program is forgotten when it has had no anonymous frame for this long, in nanoseconds.
const MAX_IDLE: u64 = 120 * clock::SECOND;

/// What is known of one program's text.
#[derive(Default)]
struct Program {
    /// The addresses of the executable's code. Empty until the first look has ended.
    text: Range<u64>,
    /// As in [`Moved::ranges`].
    ranges: Vec<(Range<u64>, u64)>,
    /// The cookie of the executable, and the stamp that it had when it was compared.
    file: Option<(Cookie, FileStamp)>,
    looks: u8,
    is_pending: bool,
    /// When the latest look began.
    looked: u64,
    /// The time of the latest sample.
    sampled: u64,
}

impl Program {
    /// The offset in the file of `address`, if that is in moved code.
    fn find(&self, address: u64) -> Option<u64> {
        let before = self.ranges.partition_point(|it| it.0.start <= address);
        let (range, offset) = self.ranges[..before].last()?;
        (address < range.end).then(|| offset + (address - range.start))
    }
}

/// The result of one look.
struct Look {
    program: ProgramKey,
    user: User,
    text: Range<u64>,
    moved: Option<(Moved, File)>,
}

/// Gives a [`Files`] the one executable that it has been asked to read.
struct Executable(Mutex<Option<File>>);

impl CookieFiles for Executable {
    fn locate(&self, _: Cookie) -> io::Result<File> {
        lock(&self.0)
            .as_ref()
            .ok_or(io::ErrorKind::NotFound)?
            .try_clone()
    }

    fn release(&self, _: Cookie) {
        lock(&self.0).take();
    }
}

/// The moved code of the programs that have anonymous frames.
pub struct MovedCode {
    programs: FxHashMap<ProgramKey, Program>,
    /// The executables by device, inode and stamp. Each has a cookie above [`Cookie::LAST`], where
    /// the producer defines none.
    executables: FxHashMap<(u64, u64, FileStamp), (Cookie, Arc<Executable>)>,
    strands: Strands,
    helpers: Arc<Pool>,
    looks: (Sender<Look>, Receiver<Look>),
    pending: usize,
    swept: u64,
}

impl Default for MovedCode {
    fn default() -> Self {
        Self {
            programs: FxHashMap::default(),
            executables: FxHashMap::default(),
            strands: Strands::default(),
            helpers: Arc::new(Pool::new(&COMPARE)),
            looks: mpsc::channel(),
            pending: 0,
            swept: 0,
        }
    }
}

fn anonymous(&frame: &u64) -> Option<u64> {
    match Frame::of(frame) {
        Frame::Anonymous(address) => Some(address.0),
        _ => None,
    }
}

impl MovedCode {
    /// Notes a sample that begins to wait for its anonymous frames, and has its program looked at if
    /// one of those may be in moved code that is not known yet.
    pub fn want(&mut self, sample: &IncompleteSample<'_>) {
        let program = self
            .programs
            .entry(ProgramKey::of(&sample.task))
            .or_default();
        program.sampled = sample.time;
        if program.is_pending || program.looks == MAX_LOOKS || sample.time < program.looked {
            return;
        }
        let is_new = |at: &u64| program.text.contains(at) && program.find(*at).is_none();
        let mut addresses = sample.user.iter().filter_map(anonymous);
        if program.looks > 0 && !addresses.any(|at| is_new(&at)) {
            return;
        }
        (program.is_pending, program.looked) = (true, clock::now());
        program.looks += 1;
        self.pending += 1;
        let (task, addresses) = (
            sample.task,
            sample.user.iter().filter_map(anonymous).collect(),
        );
        let (helpers, sender) = (Arc::clone(&self.helpers), self.looks.0.clone());
        let (account, resource) = (task.user.uid, 0);
        let work = move || drop(sender.send(look(&task, addresses, &helpers)));
        self.strands.run(Strand { account, resource }, work);
    }

    /// Takes in the looks that have ended, and has the executables read. With `wait`, this waits for
    /// all looks.
    pub fn poll(&mut self, decoder: &mut Decoder, files: &mut Files, wait: Option<&Wait>) {
        while self.pending > 0 {
            let ready = self.looks.1.try_recv().ok();
            let Some(look) = ready.or_else(|| wait?.receive(&self.looks.1)) else {
                break;
            };
            self.pending -= 1;
            let moved = look.moved.filter(|it| !it.0.ranges.is_empty());
            let moved = moved.and_then(|(moved, file)| {
                let cookie = self.cookie(&moved, file, look.user, decoder, files)?;
                Some((moved.ranges, Some((cookie, moved.stamp))))
            });
            let program = self.programs.entry(look.program).or_default();
            (program.is_pending, program.text) = (false, look.text);
            if let Some(moved) = moved {
                (program.ranges, program.file) = moved;
            }
        }
        let now = clock::now();
        if now >= self.swept + MAX_IDLE {
            self.swept = now;
            self.programs.retain(|_, it| it.sampled + MAX_IDLE > now);
        }
    }

    /// The cookie of the executable `file`, whose reading begins if it is new. `None` if the
    /// cookies have run out.
    fn cookie(
        &mut self,
        moved: &Moved,
        file: File,
        opener: User,
        decoder: &mut Decoder,
        files: &mut Files,
    ) -> Option<Cookie> {
        let identity = (moved.device, moved.inode, moved.stamp);
        if let Some((cookie, _)) = self.executables.get(&identity) {
            return Some(*cookie);
        }
        let cookie = Cookie(Cookie::LAST.0 + 1 + self.executables.len() as u32);
        let record = CookieRecord {
            cookie: Some(cookie).filter(|&it| it <= Cookie::MAX)?,
            flags: 0,
            // This is the form in which the driver gives a device.
            device: moved.device & 0xffff_ffff,
            inode: moved.inode,
            stamp: moved.stamp,
            path: moved.path.as_bstr(),
            opener,
            // A FUSE server can claim any owner, so the user who ran the file answers for it.
            owner: opener,
        };
        decoder.define(&record).ok()?;
        let executable = Arc::new(Executable(Mutex::new(Some(file))));
        files.open_from(decoder, &record, Arc::downgrade(&executable) as _);
        self.executables.insert(identity, (cookie, executable));
        Some(cookie)
    }

    /// Whether the samples of `program` should wait for a look, or for the executable to be read.
    pub fn is_pending(&self, program: ProgramKey, decoder: &Decoder, files: &Files) -> bool {
        self.programs.get(&program).is_some_and(|it| {
            it.is_pending
                || it
                    .file
                    .is_some_and(|file| files.is_opening(decoder, file.0))
        })
    }

    /// Turns the frames of `sample` that are in moved code into frames of the executable. The same
    /// goes for the mappings that come with a copy of the stack.
    pub fn restore(&self, sample: &mut IncompleteSample<'_>, decoder: &Decoder) {
        let key = ProgramKey::of(&sample.task);
        let known = self.programs.get(&key).and_then(|it| Some((it, it.file?)));
        let Some((program, (cookie, stamp))) = known else {
            return;
        };
        // The helper may have seen a later program of the process, or another version of the file.
        let read = decoder
            .file(cookie)
            .map(|id| decoder.profile.files[id].stamp);
        if decoder.has_later_program(key) || read != Some(Some(stamp)) {
            return;
        }
        let frame = |offset| {
            let offset = FileOffset(offset);
            Frame::File { cookie, offset }.word()
        };
        for word in sample.user.to_mut() {
            if let Some(offset) = anonymous(word).and_then(|at| program.find(at)) {
                *word = frame(offset);
            }
        }
        // The unwinder takes the first range that holds an address, so the moved ones go in front.
        let moved = program.ranges.iter();
        let moved = moved.flat_map(|(it, offset)| [it.start, it.end - it.start, frame(*offset)]);
        let mut words = Vec::new();
        for (head, body) in attachments(&sample.attachments) {
            let start = words.len();
            words.push(0);
            words.extend(moved.clone().filter(|_| head.kind() == attachment::CODE));
            words.extend(body);
            words[start] = Head::new(head.kind(), words.len() - start, head.detail()).0;
        }
        sample.attachments = words.into();
    }
}

/// Finds the text of the process of `task`. If one of `addresses` is in it, has a helper compare it.
fn look(task: &Task, addresses: Vec<u64>, helpers: &Pool) -> Look {
    let program = ProgramKey::of(task);
    let stat = ProcDir::open_exactly(task.pid, task.start_time).and_then(|it| it.stat());
    let text = stat.map(|stat| stat.text).unwrap_or_default();
    let is_in_text = addresses.iter().any(|address| text.contains(address));
    let reply = is_in_text.then(|| {
        helpers.ask(task.user, |link| {
            link.send(&program.process)?;
            link.receive_with::<Option<Moved>>()
        })
    });
    let reply = reply.and_then(Result::ok);
    Look {
        program,
        user: task.user,
        text,
        moved: reply.and_then(|(moved, file)| moved.zip(file.map(File::from))),
    }
}
