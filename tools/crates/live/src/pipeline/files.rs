// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps track of the sampled files, and names their code once they have been read.

use super::file_reader::{FileReader, FileRequest, Finding, Reply};
use oxprof_profile::{Cookie, File, FileId, FileKind, Id, LocationId, Profile};
use oxprof_stream::{CookieRecord, Decoder, UNVERIFIABLE};
use oxprof_symbols::{Image, Namer, own_vdso};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// How long the end of a run waits for a file system that does not answer.
const FINAL_TIMEOUT: Duration = Duration::from_secs(10);
/// How many unreadable files get a warning of their own.
const NAMED_FAILURES: usize = 10;

/// How far the reading of a file has come.
enum State {
    /// A background thread is reading the file.
    Opening,
    /// The file's symbols and unwind rules are in this image.
    Read(Arc<Image>),
    /// The file is the same as the one in this earlier row.
    Same(FileId),
}

/// The files that cookies have named so far.
///
/// Each file is read as soon as its cookie appears, because it may be rewritten at any moment. Its
/// samples do not wait for their names: they refer to locations, and [`Self::name`] gives those
/// their functions later, many at a time.
pub struct Files {
    reader: FileReader,
    /// The state of each file. A file that is not listed cannot be named.
    states: FxHashMap<FileId, State>,
    /// The locations that have yet to be named, by their files.
    unnamed: BTreeMap<FileId, Vec<LocationId>>,
    /// How many of the profile's locations [`Self::name`] has looked at.
    seen: usize,
    /// How many files could not be read.
    failures: usize,
    kernel_identified: bool,
    namer: Namer,
}

impl Files {
    pub fn new(reader: FileReader) -> Self {
        Self {
            reader,
            states: FxHashMap::default(),
            unnamed: BTreeMap::new(),
            seen: 0,
            failures: 0,
            kernel_identified: false,
            namer: Namer::default(),
        }
    }

    /// Starts reading the file of a cookie that `decoder` has just defined.
    pub fn open(&mut self, decoder: &Decoder, record: &CookieRecord<'_>) {
        if let Some(file) = decoder.file(record.cookie) {
            self.states.insert(file, State::Opening);
            self.reader.request(FileRequest {
                cookie: record.cookie,
                file,
                path: record.path.into(),
            });
        }
    }

    /// Takes in the files that have been read so far, without waiting for the others.
    pub fn collect(&mut self, decoder: &mut Decoder) {
        while let Some(reply) = self.reader.reply(Duration::ZERO) {
            self.accept(decoder, reply);
        }
    }

    /// Waits for the files that are still being read, and gives up on those that hang.
    pub fn wait(&mut self, decoder: &mut Decoder) {
        // A second call must not wait again for the files that the first has given up on.
        if !self.states.values().any(|it| matches!(it, State::Opening)) {
            return;
        }
        while let Some(reply) = self.reader.reply(FINAL_TIMEOUT) {
            self.accept(decoder, reply);
        }
        let states = self.states.iter();
        let stuck = states.filter(|(_, state)| matches!(state, State::Opening));
        for file in stuck.map(|(&file, _)| file).collect::<Vec<_>>() {
            self.give_up(
                &mut decoder.profile,
                file,
                "its file system does not answer",
            );
        }
    }

    fn accept(&mut self, decoder: &mut Decoder, (request, finding): Reply) {
        let profile = &mut decoder.profile;
        match finding {
            Ok(Finding::New(image, warnings)) => {
                let file = &mut profile.files[request.file];
                (file.build_id, file.stamp) = (image.build_id().to_vec(), image.stamp());
                warnings.into_iter().for_each(|it| profile.warn(it));
                self.states.insert(request.file, State::Read(image));
            }
            Ok(Finding::Same(first)) => {
                decoder.redirect(request.cookie, first);
                self.states.insert(request.file, State::Same(first));
            }
            Ok(Finding::NotElf) => {
                profile.files[request.file].kind = FileKind::Anonymous;
                self.states.remove(&request.file);
            }
            Err(error) => self.give_up(profile, request.file, &format!("{error:#}")),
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
            ..=NAMED_FAILURES => format!(
                "the code of {} stays unnamed: {why}; to name it, keep the file readable and \
                 unchanged for a moment after it has run",
                file.path
            ),
            _ => "more files could not be read, and their code stays unnamed too".into(),
        };
        profile.warn(warning);
    }

    /// The image of `file`, if it has been read.
    pub fn image(&self, file: FileId) -> Option<&Arc<Image>> {
        match self.states.get(&file)? {
            State::Read(image) => Some(image),
            State::Same(first) => self.image(*first),
            State::Opening => None,
        }
    }

    /// Whether the file of `cookie` is still being read.
    pub fn is_opening(&self, decoder: &Decoder, cookie: Cookie) -> bool {
        let mut state = decoder.file(cookie).and_then(|file| self.states.get(&file));
        if let Some(State::Same(first)) = state {
            state = self.states.get(first);
        }
        matches!(state, Some(State::Opening))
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
        self.identify_kernel(&mut decoder.profile);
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
                Some(State::Read(image)) => self.namer.name(profile, image, &locations),
                Some(_) => drop(self.unnamed.insert(file, locations)),
                None => {}
            }
        }
    }

    /// Stores the running kernel's build ID, by which `oxprof annotate` finds the right vmlinux.
    fn identify_kernel(&mut self, profile: &mut Profile) {
        if self.kernel_identified {
            return;
        }
        let is_kernel = |file: &File| file.kind == FileKind::Kernel && file.path == "[kernel]";
        if let Some(index) = profile.files.rows().iter().position(is_kernel) {
            let build_id = oxprof_symbols::loaded_build_id(None).unwrap_or_default();
            profile.files[FileId::from_index(index)].build_id = build_id;
            self.kernel_identified = true;
        }
    }

    /// Reads the vDSO, if a frame has been in it. The vDSO has no file, but every 64-bit process
    /// has the same one, so this process's own copy serves.
    pub fn read_vdso(&mut self, decoder: &mut Decoder) {
        let vdso = decoder.file(Cookie::VDSO);
        let Some(vdso) = vdso.filter(|vdso| !self.states.contains_key(vdso)) else {
            return;
        };
        if let Ok(image) = own_vdso().and_then(|bytes| Image::from_bytes(&bytes)) {
            decoder.profile.files[vdso].build_id = image.build_id().to_vec();
            self.states.insert(vdso, State::Read(Arc::new(image)));
        }
    }
}
