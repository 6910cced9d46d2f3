// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps track of the sampled files, and names their code once they have been read.

mod budget;
mod jobs;
mod postponed;
mod reader;
mod sweeping;

pub use reader::{FileReader, caller};

use crate::CookieFiles;
use budget::Budget;
use oxprof_host::ending::{Stage, Wait};
use oxprof_host::machine;
use oxprof_profile::{Cookie, FileId, FileKind, Id, LocationId, Profile};
use oxprof_stream::{CookieRecord, Decoder, UNVERIFIABLE};
use oxprof_symbols::{Image, Installed, Namer, own_vdso, vdso_32};
use postponed::{Postponed, System, Work};
use reader::{FileRequest, Finding, Reply, STALLED};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// The most memory that the names of the functions in one user's files may take.
const MAX_NAME_BYTES: usize = 256 << 20;
/// A byte of a file costs about as much to read and to compile as this many bytes of stack copies do.
const BREAK_EVEN: u64 = 2;
/// How many unreadable files get a warning of their own.
const NAMED_FAILURES: usize = 10;

/// How far the reading of a file has come.
enum State {
    /// The file is being read, or waits to be.
    Opening,
    /// The file has been read, and the search for its debug file is not over. The flag says whether the
    /// file can be unwound meanwhile.
    Searching(Arc<Image>, u32, bool),
    /// The file's symbols and unwind rules are in this image. Its names count against this user.
    Read(Arc<Image>, u32),
    /// The file is the same as the one in this earlier row.
    Same(FileId),
}

impl State {
    fn is_pending(&self) -> bool {
        matches!(self, Self::Opening | Self::Searching(..))
    }
}

/// The files that cookies have named so far.
///
/// A file is read as soon as its cookie appears, because it may be rewritten at any moment. Only the
/// system's own files can be [`postponed`]. Samples do not wait for their names: they refer to
/// locations, and [`Self::name`] gives those their functions later, many at a time.
pub struct Files {
    reader: FileReader,
    system: System,
    is_patient: bool,
    /// The latest cookie of the recorder's own program.
    own: Option<Cookie>,
    postponed: Postponed,
    /// The state of each file. A file that is not listed cannot be named.
    states: FxHashMap<FileId, State>,
    /// The locations that have yet to be named, by their files.
    unnamed: BTreeMap<FileId, Vec<LocationId>>,
    /// How many of the profile's locations [`Self::name`] has looked at.
    seen: usize,
    /// How many files could not be read.
    failures: usize,
    /// Whether the 64-bit and the 32-bit vDSO have been read, or have failed to be.
    tried_vdsos: [bool; 2],
    namer: Namer,
    name_budget: Budget,
}

impl Files {
    /// If it `is_patient`, the system's own files wait while the machine is busy.
    pub fn new(reader: FileReader, is_patient: bool) -> Self {
        Self {
            reader,
            system: System::of_this_machine(),
            is_patient,
            own: None,
            postponed: Postponed::default(),
            states: FxHashMap::default(),
            unnamed: BTreeMap::new(),
            seen: 0,
            failures: 0,
            tried_vdsos: [false; 2],
            namer: Namer::default(),
            name_budget: Budget::new(MAX_NAME_BYTES),
        }
    }

    /// Starts reading the file of a cookie that `decoder` has just defined.
    pub fn open(&mut self, decoder: &Decoder, record: &CookieRecord<'_>) {
        if let Some(file) = decoder.file(record.cookie) {
            self.states.insert(file, State::Opening);
            if self.system.is_own(record) {
                self.own = Some(record.cookie);
            }
            let mut request = FileRequest::new(record);
            request.may_wait = self.is_patient && self.installed(record).is_some();
            if request.may_wait {
                self.postponed.push(Work::Read(request));
            } else {
                self.reader.request(request);
            }
        }
    }

    /// The file of `record`, if it is one of the system's own.
    pub fn installed(&self, record: &CookieRecord<'_>) -> Option<Installed> {
        self.system.installed(record)
    }

    /// Whether `cookie` stands for the recorder's own program.
    pub fn is_own(&self, cookie: Cookie) -> bool {
        self.own == Some(cookie)
    }

    fn begin(&self, work: Work) {
        match work {
            Work::Read(request) => self.reader.request(request),
            Work::Search(request, image) => self.reader.search(request, image),
        }
    }

    /// Whether any file has been postponed.
    pub fn has_postponed(&self) -> bool {
        self.postponed.cookies().next().is_some()
    }

    /// Whether the work on the file of `cookie` has been postponed.
    pub fn is_postponed(&self, decoder: &Decoder, cookie: Cookie) -> bool {
        let file = decoder.file(cookie);
        self.postponed.cookies().any(|it| decoder.file(it) == file)
    }

    /// Begins the postponed work that is due.
    pub fn poll(&mut self) {
        for work in self.postponed.take_due(machine::has_spare_cpu) {
            self.begin(work);
        }
    }

    /// Begins the postponed work on the file of `cookie`, if the samples that wait for it have `cost`
    /// as much as that work and the file's table will. The cost is in bytes of stack copies.
    pub fn hurry(&mut self, decoder: &Decoder, cookie: Cookie, cost: usize) {
        let file = decoder.file(cookie);
        let stamp = file.and_then(|file| decoder.profile.files[file].stamp);
        if (cost as u64) < stamp.map_or(0, |it| it.size.saturating_mul(BREAK_EVEN)) {
            return;
        }
        if let Some(work) = self.postponed.take(|it| decoder.file(it) == file) {
            self.begin(work);
        }
    }

    /// Like [`Self::open`], for a cookie that is not the producer's, and whose file `source` has.
    pub fn open_from(
        &mut self,
        decoder: &Decoder,
        record: &CookieRecord<'_>,
        source: Weak<dyn CookieFiles>,
    ) {
        if let Some(file) = decoder.file(record.cookie) {
            self.states.insert(file, State::Opening);
            (self.reader).request_from(FileRequest::new(record), source);
        }
    }

    /// Takes in the files that have been read so far, without waiting for the others.
    pub fn collect(&mut self, decoder: &mut Decoder) {
        while let Ok(reply) = self.reader.replies.try_recv() {
            self.accept(decoder, reply);
        }
    }

    /// Has all files read, and waits for them for as long as `wait` allows.
    pub fn catch_up(&mut self, decoder: &mut Decoder, wait: &Wait) {
        let mut pending = self.states.values().filter(|it| it.is_pending()).count();
        while pending > 0 {
            for work in self.postponed.take_due(|| true) {
                self.begin(work);
            }
            let Some(reply) = wait.receive(&self.reader.replies) else {
                break;
            };
            pending -= usize::from(!matches!(reply.1, Ok(Finding::Stripped(_))));
            self.accept(decoder, reply);
        }
        self.collect(decoder);
    }

    /// Waits for the files that are still being read, and gives up on those that hang.
    pub fn wait(&mut self, decoder: &mut Decoder) {
        // A second call does not wait, because the first leaves no file pending.
        self.catch_up(decoder, &Wait::new(Stage::Files));
        let late = self.states.iter().filter(|(_, state)| state.is_pending());
        for file in Vec::from_iter(late.map(|(&file, _)| file)) {
            match self.states.remove(&file) {
                // A report searches for the debug file again.
                Some(State::Searching(image, user, _)) => {
                    self.states.insert(file, State::Read(image, user));
                }
                _ => self.give_up(&mut decoder.profile, file, STALLED),
            }
        }
    }

    /// Waits for the copies for the cache, for as long as `wait` allows.
    pub fn wait_for_copies(&self, wait: &Wait) {
        while self.reader.is_copying() && wait.slice().is_some() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn accept(&mut self, decoder: &mut Decoder, (request, finding): Reply) {
        let is_pending = |id: &FileId| self.states.get(id).is_some_and(State::is_pending);
        let Some(id) = decoder.file(request.cookie).filter(is_pending) else {
            return;
        };
        let profile = &mut decoder.profile;
        if let Ok(Finding::New(image, _) | Finding::Stripped(image)) = &finding {
            image.identify(&mut profile.files[id]);
        }
        match finding {
            Ok(Finding::New(image, warnings)) => {
                warnings.into_iter().for_each(|it| profile.warn(it));
                (self.states).insert(id, State::Read(image, request.account));
            }
            Ok(Finding::Stripped(image)) => {
                let is_usable = request.may_wait && image.describes_its_frames();
                let state = State::Searching(Arc::clone(&image), request.account, is_usable);
                self.states.insert(id, state);
                if request.may_wait {
                    self.postponed.push(Work::Search(request, image));
                }
            }
            Ok(Finding::Same(first)) => match decoder.file(first) {
                Some(first) => {
                    decoder.redirect(request.cookie, first);
                    self.states.insert(id, State::Same(first));
                }
                None => self.give_up(&mut decoder.profile, id, STALLED),
            },
            Ok(Finding::NotElf) => {
                profile.files[id].kind = FileKind::Anonymous;
                self.states.remove(&id);
            }
            Err(error) => self.give_up(profile, id, &format!("{error:#}")),
        }
    }

    /// Leaves a file's code unnamed for good, with a warning that says `why`.
    fn give_up(&mut self, profile: &mut Profile, id: FileId, why: &str) {
        self.states.remove(&id);
        let file = &mut profile.files[id];
        // A file that is found at this path later must not be taken for the one that was sampled.
        file.stamp = Some(UNVERIFIABLE);
        self.failures += 1;
        let warning = match self.failures {
            ..=NAMED_FAILURES => format!("the code of {} stays unnamed: {why}", file.path),
            _ => "more files could not be read, and their code stays unnamed too".into(),
        };
        profile.warn(warning);
    }

    /// The image of `file`, if it has been read as far as unwinding needs.
    pub fn image(&self, file: FileId) -> Option<&Arc<Image>> {
        match self.states.get(&file)? {
            State::Read(image, _) | State::Searching(image, _, true) => Some(image),
            State::Same(first) => self.image(*first),
            State::Opening | State::Searching(..) => None,
        }
    }

    /// Whether the file of `cookie` has yet to be read as far as unwinding needs.
    pub fn is_opening(&self, decoder: &Decoder, cookie: Cookie) -> bool {
        let mut state = decoder.file(cookie).and_then(|file| self.states.get(&file));
        if let Some(State::Same(first)) = state {
            state = self.states.get(first);
        }
        matches!(state, Some(State::Opening | State::Searching(_, _, false)))
    }

    /// Whether the file of `cookie` has turned out to be no ELF file.
    pub fn is_plain_code(&self, decoder: &Decoder, cookie: Cookie) -> bool {
        let file = decoder.file(cookie);
        file.is_some_and(|file| decoder.profile.files[file].kind == FileKind::Anonymous)
    }

    /// Names the new locations of the files that have been read.
    pub fn name(&mut self, decoder: &mut Decoder) {
        self.collect(decoder);
        self.read_vdso(decoder);
        let profile = &mut decoder.profile;
        let first = std::mem::replace(&mut self.seen, profile.locations.len());
        for (index, location) in profile.locations.rows()[first..].iter().enumerate() {
            if location.function.is_none() && self.states.contains_key(&location.file) {
                let waiting = self.unnamed.entry(location.file).or_default();
                waiting.push(LocationId::from_index(first + index));
            }
        }
        // The locations of a duplicate file move to the first copy's row before any are named, so
        // that each image is searched only once.
        let mut batches = BTreeMap::<FileId, Vec<LocationId>>::new();
        for (mut file, mut locations) in std::mem::take(&mut self.unnamed) {
            if let Some(&State::Same(first)) = self.states.get(&file) {
                file = first;
                for &location in &locations {
                    profile.locations[location].file = first;
                }
            }
            batches.entry(file).or_default().append(&mut locations);
        }
        for (file, locations) in batches {
            match self.states.get(&file) {
                Some(&State::Read(ref image, user)) if self.name_budget.allows(user, 0) => {
                    let known = profile.functions.len();
                    self.namer.name(profile, image, &locations);
                    let new = profile.functions.rows()[known..].iter();
                    let bytes = new.map(|function| function.name.len()).sum();
                    self.name_budget.charge(user, bytes);
                    if bytes > Image::MAX_NAME_BYTES / 2 {
                        self.give_up(profile, file, "its functions have vast names");
                    }
                }
                Some(State::Read(..)) => {
                    self.give_up(
                        profile,
                        file,
                        "the names in its owner's files exceed 256 MiB",
                    );
                }
                Some(_) => drop(self.unnamed.insert(file, locations)),
                None => {}
            }
        }
    }

    /// Whether any file is still being read, so that more of its locations may get names.
    pub fn is_reading(&self) -> bool {
        self.states.values().any(State::is_pending)
    }

    /// Reads each vDSO that has a row among the files, unless that has been tried.
    pub fn read_vdso(&mut self, decoder: &mut Decoder) {
        let readers = [own_vdso, vdso_32];
        for (index, cookie) in [Cookie::VDSO, Cookie::VDSO32].into_iter().enumerate() {
            let Some(vdso) = decoder.file(cookie).filter(|_| !self.tried_vdsos[index]) else {
                continue;
            };
            self.tried_vdsos[index] = true;
            if let Ok(image) = readers[index]().and_then(|bytes| Image::from_bytes(&bytes)) {
                decoder.profile.files[vdso].build_id = image.build_id().to_vec();
                self.states.insert(vdso, State::Read(Arc::new(image), 0));
            }
        }
    }
}
