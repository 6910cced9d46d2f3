// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names the code of a live stream's files, as their images arrive.

use crate::cookies::{Answer, Finding, Lender, Opener, Wanted};
use oxprof_abi::cookie;
use oxprof_profile::{File, FileId, FileKind, Id, LocationId, Profile};
use oxprof_stream::{Cookie, Decoder, UNVERIFIABLE};
use oxprof_symbols::{Cache, Image, Namer, own_vdso};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// How long the end of a run waits for a file system that does not answer.
const LAST_PATIENCE: Duration = Duration::from_secs(10);
/// How many files that could not be read are named one by one.
const NAMED_FAILURES: usize = 10;

enum State {
    Opening,
    Read(Arc<Image>),
    Same(FileId),
}

pub(crate) struct Files {
    pub opener: Opener,
    /// A file that is not here cannot be named.
    states: FxHashMap<FileId, State>,
    /// The locations that have been seen and not yet looked up.
    unnamed: BTreeMap<FileId, Vec<LocationId>>,
    /// How many of the profile's locations have been seen.
    seen: usize,
    failures: usize,
    kernel_identified: bool,
    namer: Namer,
}

impl Files {
    pub fn new(lender: Arc<dyn Lender>, cache: Option<Cache>) -> Self {
        Self {
            opener: Opener::new(lender, cache),
            states: FxHashMap::default(),
            unnamed: BTreeMap::new(),
            seen: 0,
            failures: 0,
            kernel_identified: false,
            namer: Namer::default(),
        }
    }

    /// Has the file of a cookie that `decoder` has just defined opened.
    pub fn open(&mut self, decoder: &Decoder, cookie: &Cookie<'_>) {
        if let Some(file) = decoder.file(cookie.number) {
            self.states.insert(file, State::Opening);
            self.opener.ask(Wanted {
                cookie: cookie.number,
                file,
                path: cookie.path.into(),
            });
        }
    }

    /// Takes in the files that have been read by now.
    pub fn collect(&mut self, decoder: &mut Decoder) {
        while let Some(answer) = self.opener.answer(Duration::ZERO) {
            self.accept(decoder, answer);
        }
    }

    /// Waits for the files that are still being read.
    pub fn wait(&mut self, decoder: &mut Decoder) {
        while let Some(answer) = self.opener.answer(LAST_PATIENCE) {
            self.accept(decoder, answer);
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

    fn accept(&mut self, decoder: &mut Decoder, (wanted, finding): Answer) {
        let profile = &mut decoder.profile;
        match finding {
            Ok(Finding::New(image, warnings)) => {
                let file = &mut profile.files[wanted.file];
                (file.build_id, file.stamp) = (image.build_id().to_vec(), image.stamp());
                warnings.into_iter().for_each(|it| profile.warn(it));
                self.states.insert(wanted.file, State::Read(image));
            }
            Ok(Finding::Same(first)) => {
                decoder.alias(wanted.cookie, first);
                self.states.insert(wanted.file, State::Same(first));
            }
            Ok(Finding::NotElf) => {
                profile.files[wanted.file].kind = FileKind::Anonymous;
                self.states.remove(&wanted.file);
            }
            Err(error) => self.give_up(profile, wanted.file, &format!("{error:#}")),
        }
    }

    fn give_up(&mut self, profile: &mut Profile, id: FileId, why: &str) {
        self.states.remove(&id);
        let file = &mut profile.files[id];
        // Whatever has its path later must not be taken for it.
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
    pub fn is_opening(&self, decoder: &Decoder, cookie: u32) -> bool {
        let mut state = decoder.file(cookie).and_then(|file| self.states.get(&file));
        if let Some(State::Same(first)) = state {
            state = self.states.get(first);
        }
        matches!(state, Some(State::Opening))
    }

    /// Whether the file of `cookie` has turned out to be no ELF file.
    pub fn is_plain_code(&self, decoder: &Decoder, cookie: u32) -> bool {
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
        // A duplicate's locations move first, so that each image is searched only once.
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

    /// Its build ID lets `annotate` find the right vmlinux.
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

    /// Every 64-bit process has the vDSO that we have.
    pub fn read_vdso(&mut self, decoder: &mut Decoder) {
        let vdso = decoder.file(cookie::VDSO);
        let Some(vdso) = vdso.filter(|vdso| !self.states.contains_key(vdso)) else {
            return;
        };
        if let Ok(image) = own_vdso().and_then(|bytes| Image::from_bytes(&bytes)) {
            decoder.profile.files[vdso].build_id = image.build_id().to_vec();
            self.states.insert(vdso, State::Read(Arc::new(image)));
        }
    }
}
