// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns frames into locations: user frames by their cookies, kernel frames by the symbols so far.

use crate::Cookie;
use oxprof_abi::{Frame, cookie};
use oxprof_profile::{BStr, File, FileId, FileKind, FileStamp, Function, FunctionId};
use oxprof_profile::{Location, LocationId, Profile};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// The stamp of a file whose size and time prove nothing about its contents. No file has it.
pub const UNVERIFIABLE: FileStamp = FileStamp {
    size: 0,
    seconds: 0,
    nanoseconds: u32::MAX,
};

struct Symbol {
    end: u64,
    file: FileId,
    function: Option<FunctionId>,
    /// Its addresses that have been met.
    met: Vec<u64>,
}

#[derive(Default)]
pub struct Code {
    cookies: FxHashMap<u32, FileId>,
    /// The files that are no files, by their kinds and labels.
    labels: FxHashMap<FileKind, FxHashMap<Vec<u8>, FileId>>,
    /// Kernel symbols by their first address. They do not overlap.
    symbols: BTreeMap<u64, Symbol>,
    user: FxHashMap<(FileId, u64), LocationId>,
    /// What each kernel address that has been met means at present.
    kernel: FxHashMap<u64, LocationId>,
    /// Those of them that no symbol covers.
    gaps: BTreeSet<u64>,
}

impl Code {
    /// Adds the cookie's file to the profile.
    pub fn define(&mut self, profile: &mut Profile, cookie: &Cookie<'_>) -> FileId {
        let trusted = cookie.flags & (cookie::DELETED | cookie::FRESH) == 0;
        let file = profile.files.push(File {
            kind: FileKind::Elf,
            path: cookie.path.into(),
            build_id: Vec::new(),
            stamp: Some(if trusted { cookie.stamp } else { UNVERIFIABLE }),
            deleted: cookie.flags & cookie::DELETED != 0,
        });
        self.alias(cookie.number, file);
        file
    }

    pub fn alias(&mut self, cookie: u32, file: FileId) {
        self.cookies.insert(cookie, file);
    }

    /// Notes a kernel symbol. Returns whether an address that was met may now mean something else.
    pub fn name(
        &mut self,
        profile: &mut Profile,
        (start, size): (u64, u64),
        name: &BStr,
        module: &BStr,
    ) -> bool {
        let end = start.saturating_add(size.max(1));
        let file = match &**module {
            b"" => self.label(profile, FileKind::Kernel, b"[kernel]"),
            b"bpf" => self.label(profile, FileKind::Kernel, b"[bpf]"),
            name => self.label(profile, FileKind::Module, &[b"[", name, b"]"].concat()),
        };
        let is_repeat = self.symbols.get(&start).is_some_and(|old| {
            let old_name = old.function.map(|id| &profile.functions[id].name[..]);
            (old.end, old.file) == (end, file) && old_name.unwrap_or_default() == name
        });
        if is_repeat {
            return false;
        }
        let mut stale: Vec<u64> = self.gaps.range(start..end).copied().collect();
        while let Some((&at, old)) = self.symbols.range(..end).next_back() {
            if old.end <= start {
                break;
            }
            stale.extend(&old.met);
            self.symbols.remove(&at);
        }
        let function = (!name.is_empty()).then(|| {
            profile.functions.push(Function {
                file,
                name: name.into(),
                start,
                size,
            })
        });
        let symbol = Symbol {
            end,
            file,
            function,
            met: Vec::new(),
        };
        self.symbols.insert(start, symbol);
        for address in &stale {
            self.kernel.remove(address);
            self.gaps.remove(address);
        }
        !stale.is_empty()
    }

    pub fn kernel_location(&mut self, profile: &mut Profile, address: u64) -> LocationId {
        if let Some(&location) = self.kernel.get(&address) {
            return location;
        }
        let below = self.symbols.range_mut(..=address).next_back();
        let (file, function) = match below.filter(|(_, symbol)| address < symbol.end) {
            Some((_, symbol)) => {
                symbol.met.push(address);
                (symbol.file, symbol.function)
            }
            None => {
                self.gaps.insert(address);
                (self.label(profile, FileKind::Kernel, b"[kernel]"), None)
            }
        };
        let location = profile.locations.push(Location {
            function,
            ..Location::new(file, address)
        });
        self.kernel.insert(address, location);
        location
    }

    #[inline]
    pub fn user_location(&mut self, profile: &mut Profile, word: u64) -> LocationId {
        let (file, offset) = match Frame::of(word) {
            Frame::File { cookie, offset } => match self.cookies.get(&cookie) {
                Some(&file) => (file, offset),
                None => (self.undefined(profile, cookie), offset),
            },
            Frame::Anonymous(at) => (self.label(profile, FileKind::Anonymous, b"[anon]"), at),
            Frame::Unknown(at) => (self.label(profile, FileKind::Unknown, b"[unknown]"), at),
        };
        let new = || profile.locations.push(Location::new(file, offset));
        *self.user.entry((file, offset)).or_insert_with(new)
    }

    #[cold]
    pub fn undefined(&mut self, profile: &mut Profile, cookie: u32) -> FileId {
        let file = match cookie {
            cookie::VDSO => self.label(profile, FileKind::Vdso, b"[vdso]"),
            cookie::VDSO32 => self.label(profile, FileKind::Vdso, b"[vdso32]"),
            _ => return self.label(profile, FileKind::Unknown, b"[unknown]"),
        };
        self.alias(cookie, file);
        file
    }

    /// The file of `cookie`, if it has been defined or used.
    pub fn file(&self, cookie: u32) -> Option<FileId> {
        self.cookies.get(&cookie).copied()
    }

    fn label(&mut self, profile: &mut Profile, kind: FileKind, label: &[u8]) -> FileId {
        let labels = self.labels.entry(kind).or_default();
        if let Some(&file) = labels.get(label) {
            return file;
        }
        let file = profile.files.push(File {
            kind,
            path: label.into(),
            ..File::default()
        });
        labels.insert(label.into(), file);
        file
    }
}
