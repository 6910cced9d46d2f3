// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a function's address into a record that names it.
//!
//! It asks /proc/self/maps and not the loader, whose lock another thread may hold while it waits
//! for a lock that the hooked function holds.

use crate::elf::{BuildId, Elf, Symbols};
use crate::layout::{File, Function, kind};
use crate::sys;
use crate::table::{Table, Word};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A line of /proc/self/maps.
struct Mapping<'a> {
    addresses: Range<usize>,
    readable: bool,
    offset: u64,
    device: &'a [u8],
    /// 0 for memory without a file.
    inode: u64,
    path: &'a [u8],
    deleted: bool,
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let number = |text, radix| u64::from_str_radix(std::str::from_utf8(text).ok()?, radix).ok();
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut bounds = fields.next()?.split(|&byte| byte == b'-');
        let addresses = number(bounds.next()?, 16)? as usize..number(bounds.next()?, 16)? as usize;
        let readable = fields.next()?.starts_with(b"r");
        let offset = number(fields.next()?, 16)?;
        let device = fields.next()?;
        let inode = number(fields.next()?, 10)?;
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        let former = path.strip_suffix(b" (deleted)");
        let (path, deleted) = (former.unwrap_or(path), former.is_some());
        Some(Self {
            addresses,
            readable,
            offset,
            device,
            inode,
            path,
            deleted,
        })
    }

    fn all(maps: &'a [u8]) -> impl Iterator<Item = Self> {
        maps.split(|&byte| byte == b'\n').filter_map(Self::parse)
    }

    /// The very file that is mapped, if there is still a way to it.
    fn open(&self) -> Option<(Elf, Stamp)> {
        let Range { start, end } = self.addresses;
        let direct = format!("/proc/self/map_files/{start:x}-{end:x}");
        [self.path, b"/proc/self/exe", direct.as_bytes()]
            .into_iter()
            .find_map(|path| {
                let file = sys::open(path)?;
                let status = rustix::fs::fstat(&file)
                    .ok()
                    .filter(|s| s.st_ino == self.inode)?;
                let stamp = [
                    status.st_size as u64,
                    status.st_mtime as u64,
                    status.st_mtime_nsec,
                ];
                Some((Elf::map(&file, status.st_size as usize)?, stamp))
            })
    }

    /// Whether this piece of a file shows `id` where it belongs.
    fn shows(&self, id: &BuildId) -> bool {
        let Some(within) = id.offset.checked_sub(self.offset) else {
            return false;
        };
        self.readable && within as usize + id.bytes.len() <= self.addresses.len() && {
            let start = (self.addresses.start + within as usize) as *const u8;
            // SAFETY: The bytes are readable, and stay so while the file's code is running.
            id.bytes == unsafe { std::slice::from_raw_parts(start, id.bytes.len()) }
        }
    }
}

/// A file's size, and its modification time in seconds and nanoseconds.
type Stamp = [u64; 3];

/// One version of a file.
#[derive(Default)]
struct Image {
    device: Vec<u8>,
    inode: u64,
    path: Vec<u8>,
    deleted: bool,
    /// Zeros if it could not be opened.
    stamp: Stamp,
    build_id: BuildId,
    symbols: Symbols,
    /// Its record, or 0.
    record: u32,
    /// The records of its functions, by offset.
    functions: FxHashMap<u64, u32>,
}

impl Image {
    fn is_file_of(&self, mapping: &Mapping<'_>) -> bool {
        self.inode == mapping.inode && self.device == mapping.device
    }

    fn function(&mut self, offset: u64, table: &mut Table) -> Option<u32> {
        if let Some(&number) = self.functions.get(&offset) {
            return Some(number);
        }
        self.functions.try_reserve(1).ok()?;
        if self.record == 0 {
            let (file, number) = table.record::<File<Word>>()?;
            file.path.set(table.text(&self.path)?);
            file.build_id.set(table.text(&self.build_id.bytes)?);
            file.size.set(self.stamp[0]);
            file.seconds.set(self.stamp[1]);
            file.nanoseconds.set(self.stamp[2]);
            file.deleted.set(self.deleted);
            file.kind.publish(kind::FILE);
            self.record = number;
        }
        let (name, size) = self.symbols.at(offset).unwrap_or_default();
        let (function, number) = table.record::<Function<Word>>()?;
        function.file.set(self.record);
        function.offset.set(offset);
        function.size.set(size);
        function.name.set(table.text(name)?);
        function.kind.publish(kind::FUNCTION);
        self.functions.insert(offset, number);
        Some(number)
    }
}

/// Where a piece of an image is loaded.
struct Place {
    addresses: Range<usize>,
    offset: u64,
    image: usize,
}

/// Every image whose code has run.
pub struct Images {
    images: Vec<Image>,
    places: Vec<Place>,
}

impl Images {
    pub const NONE: Self = Self {
        images: Vec::new(),
        places: Vec::new(),
    };

    /// Forgets what is where, because something may have been unloaded.
    pub fn forget_places(&mut self) {
        self.places.clear();
    }

    /// Forgets what is in the table, because there is a new one.
    pub fn forget_records(&mut self) {
        for image in &mut self.images {
            image.record = 0;
            image.functions.clear();
        }
    }

    /// The record of the function at `address`.
    pub fn function(&mut self, address: usize, table: &mut Table) -> Option<u32> {
        let known = self
            .places
            .iter()
            .position(|place| place.addresses.contains(&address));
        let index = known.or_else(|| self.discover(address))?;
        let place = &self.places[index];
        let offset = place.offset + (address - place.addresses.start) as u64;
        self.images[place.image].function(offset, table)
    }

    /// Adds the place of `address`, and returns its index.
    fn discover(&mut self, address: usize) -> Option<usize> {
        self.images.try_reserve(1).ok()?;
        self.places.try_reserve(1).ok()?;
        let maps = sys::read(c"/proc/self/maps").unwrap_or_default();
        let found = Mapping::all(&maps).find(|mapping| mapping.addresses.contains(&address));
        let mapping = found
            .filter(|mapping| mapping.inode != 0)
            .unwrap_or(Mapping {
                addresses: address..address.saturating_add(1),
                readable: false,
                offset: address as u64,
                device: b"",
                inode: 0,
                path: b"",
                deleted: false,
            });
        let image = self.identify(&mapping, &maps);
        self.places.push(Place {
            addresses: mapping.addresses,
            offset: mapping.offset,
            image,
        });
        Some(self.places.len() - 1)
    }

    /// The index of the image that `mapping` shows, added if it is new.
    fn identify(&mut self, mapping: &Mapping<'_>, maps: &[u8]) -> usize {
        let opened = mapping.open();
        let stamp = opened.as_ref().map(|&(_, stamp)| stamp);
        let build_id = opened
            .as_ref()
            .and_then(|(elf, _)| elf.build_id())
            .unwrap_or_default();
        // A file may be rewritten in place, and a new one may get the number of a deleted one.
        let is_same = |image: &Image| match stamp {
            Some(stamp) => image.stamp == stamp && image.build_id == build_id,
            None if image.build_id.bytes.is_empty() => image.path == mapping.path,
            None => Mapping::all(maps).any(|m| image.is_file_of(&m) && m.shows(&image.build_id)),
        };
        let known = self
            .images
            .iter()
            .rposition(|image| image.is_file_of(mapping) && is_same(image));
        known.unwrap_or_else(|| {
            self.images.push(Image {
                device: mapping.device.to_vec(),
                inode: mapping.inode,
                path: mapping.path.to_vec(),
                deleted: mapping.deleted,
                stamp: stamp.unwrap_or_default(),
                build_id,
                symbols: opened
                    .and_then(|(elf, _)| elf.symbols())
                    .unwrap_or_default(),
                ..Image::default()
            });
            self.images.len() - 1
        })
    }
}
