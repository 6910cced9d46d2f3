// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gives each frame its row among the profile's locations.

use crate::{CookieRecord, Malformed};
use oxprof_abi::{Cookie, Frame, RuntimeAddress, cookie};
use oxprof_profile::{BStr, File, FileId, FileKind, FileStamp, Function, FunctionId};
use oxprof_profile::{Holder, Location, LocationId, Profile, Sweep};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// The stamp given to a file whose size and time prove nothing about its contents. No real file has
/// this stamp, so no file that is found later can be mistaken for the one that was sampled.
pub const UNVERIFIABLE: FileStamp = FileStamp {
    size: 0,
    seconds: 0,
    nanoseconds: u32::MAX,
};

/// A range of kernel code.
struct Symbol {
    end: u64,
    file: FileId,
    function: Option<FunctionId>,
    /// The addresses in the range that frames have had.
    seen: Vec<u64>,
}

/// Maps frames to locations, and adds a location to the profile when its frame is first seen.
///
/// A user frame is found by its cookie and offset, which never change their meaning. A kernel frame
/// is found by its address, whose meaning changes when a module or a BPF program is replaced. A new
/// symbol therefore makes the addresses under it map to new locations, and earlier samples keep the
/// old ones.
#[derive(Default)]
pub struct Locations {
    cookies: FxHashMap<Cookie, FileId>,
    /// The rows that stand for something other than a file, such as `[kernel]` and `[anon]`.
    labels: FxHashMap<FileKind, FxHashMap<Vec<u8>, FileId>>,
    /// Kernel symbols by their first address. They do not overlap.
    symbols: BTreeMap<u64, Symbol>,
    user: FxHashMap<(FileId, u64), LocationId>,
    /// The present location of each kernel address that frames have had.
    kernel: FxHashMap<u64, LocationId>,
    /// The keys of `kernel` that no symbol covers.
    gaps: BTreeSet<u64>,
}

impl Locations {
    /// Adds the cookie's file to the profile.
    pub fn define(
        &mut self,
        profile: &mut Profile,
        record: &CookieRecord<'_>,
    ) -> Result<(), Malformed> {
        if self.file(record.cookie).is_some() {
            return Err(Malformed("a cookie is defined twice"));
        }
        let trusted = record.flags & (cookie::DELETED | cookie::FRESH) == 0;
        let file = profile.files.push(File {
            kind: FileKind::Elf,
            path: record.path.into(),
            build_id: Vec::new(),
            code_sum: None,
            stamp: Some(if trusted { record.stamp } else { UNVERIFIABLE }),
            deleted: record.flags & cookie::DELETED != 0,
        });
        self.redirect(record.cookie, file);
        Ok(())
    }

    /// Makes `cookie` stand for `file`.
    pub fn redirect(&mut self, cookie: Cookie, file: FileId) {
        self.cookies.insert(cookie, file);
    }

    /// Adds a kernel symbol in place of those that it overlaps. Returns whether that has changed
    /// the meaning of an address that a frame has had, so that cached stacks are out of date.
    pub fn add_symbol(
        &mut self,
        profile: &mut Profile,
        RuntimeAddress(start): RuntimeAddress,
        size: u64,
        name: &BStr,
        module: &BStr,
    ) -> bool {
        let end = start.saturating_add(size.max(1));
        let file = match &**module {
            _ if start == RuntimeAddress::GUEST.0 => {
                self.label(profile, FileKind::Kernel, b"[guest]")
            }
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
            stale.extend(&old.seen);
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
            seen: Vec::new(),
        };
        self.symbols.insert(start, symbol);
        for address in &stale {
            self.kernel.remove(address);
            self.gaps.remove(address);
        }
        !stale.is_empty()
    }

    /// The location of a kernel frame, named by the symbols so far.
    pub fn kernel(
        &mut self,
        profile: &mut Profile,
        RuntimeAddress(address): RuntimeAddress,
    ) -> LocationId {
        if let Some(&location) = self.kernel.get(&address) {
            return location;
        }
        if RuntimeAddress(address) == RuntimeAddress::GUEST && !self.symbols.contains_key(&address)
        {
            self.add_symbol(
                profile,
                RuntimeAddress::GUEST,
                1,
                "[guest]".into(),
                "".into(),
            );
        }
        let below = self.symbols.range_mut(..=address).next_back();
        let (file, function) = match below.filter(|(_, symbol)| address < symbol.end) {
            Some((_, symbol)) => {
                symbol.seen.push(address);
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

    /// The location that frames at the kernel's `address` have at present, if there have been any.
    pub fn known_kernel(&self, address: u64) -> Option<LocationId> {
        self.kernel.get(&address).copied()
    }

    /// The location of the user frame `word`. The location is not named.
    #[inline]
    pub fn user(&mut self, profile: &mut Profile, word: u64) -> LocationId {
        let (file, offset) = match Frame::of(word) {
            Frame::File { cookie, offset } => match self.cookies.get(&cookie) {
                Some(&file) => (file, offset.0),
                None => (self.undefined(profile, cookie), offset.0),
            },
            Frame::Anonymous(at) => (self.label(profile, FileKind::Anonymous, b"[anon]"), at.0),
            Frame::Unknown(at) => (self.label(profile, FileKind::Unknown, b"[unknown]"), at.0),
        };
        let new = || profile.locations.push(Location::new(file, offset));
        *self.user.entry((file, offset)).or_insert_with(new)
    }

    /// The file of a cookie that no record has defined: a vDSO, or else `[unknown]`.
    #[cold]
    pub fn undefined(&mut self, profile: &mut Profile, cookie: Cookie) -> FileId {
        let file = match cookie {
            Cookie::VDSO => self.label(profile, FileKind::Vdso, b"[vdso]"),
            Cookie::VDSO32 => self.label(profile, FileKind::Vdso, b"[vdso32]"),
            _ => return self.label(profile, FileKind::Unknown, b"[unknown]"),
        };
        self.redirect(cookie, file);
        file
    }

    /// The file of `cookie`, if the cookie has been defined or used.
    pub fn file(&self, cookie: Cookie) -> Option<FileId> {
        self.cookies.get(&cookie).copied()
    }

    /// Each cookie that has a file, with that file.
    pub fn cookies(&self) -> impl Iterator<Item = (Cookie, FileId)> {
        self.cookies.iter().map(|(&cookie, &file)| (cookie, file))
    }

    pub fn forget(&mut self, cookie: Cookie) {
        self.cookies.remove(&cookie);
    }

    /// The row with this kind and label, which is added if it is new.
    fn label(&mut self, profile: &mut Profile, kind: FileKind, label: &[u8]) -> FileId {
        let labels = self.labels.entry(kind).or_default();
        if let Some(&file) = labels.get(label) {
            return file;
        }
        let file = profile.files.push(File::new(kind, label));
        labels.insert(label.into(), file);
        file
    }
}

/// The stream tells of each cookie and each kernel symbol only once, so those stay.
impl Holder for Locations {
    fn mark(&self, sweep: &mut Sweep) {
        let labels = self.labels.values().flat_map(|labels| labels.values());
        (labels.chain(self.cookies.values())).for_each(|&file| sweep.files.keep(file));
        let functions = self.symbols.values().filter_map(|symbol| symbol.function);
        functions.for_each(|function| sweep.functions.keep(function));
    }

    fn renumber(&mut self, sweep: &Sweep) {
        let labels = self.labels.values_mut().flat_map(|it| it.values_mut());
        for file in labels.chain(self.cookies.values_mut()) {
            sweep.files.update(file);
        }
        self.kernel.retain(|_, id| sweep.locations.update(id));
        self.gaps.retain(|it| self.kernel.contains_key(it));
        for symbol in self.symbols.values_mut() {
            sweep.files.update(&mut symbol.file);
            symbol.function = symbol.function.and_then(|id| sweep.functions.new_id(id));
            symbol.seen.retain(|it| self.kernel.contains_key(it));
        }
        let user = std::mem::take(&mut self.user).into_iter();
        let user = user.filter_map(|((file, offset), id)| {
            Some((
                (sweep.files.new_id(file)?, offset),
                sweep.locations.new_id(id)?,
            ))
        });
        self.user = user.collect();
    }
}
