// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a function's address into a record of the table, with the function's file, offset and
//! name.
//!
//! Mappings come from `/proc/self/maps` and not from the dynamic loader. Asking the loader could
//! deadlock: another thread may hold the loader's lock while it waits for a lock that the hooked
//! function holds.

use crate::elf::{BuildId, Elf, Symbols};
use crate::layout::{File, Function, kind};
use crate::sys;
use crate::table::{TableFile, Word};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A line of `/proc/self/maps`.
#[derive(Default)]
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

    /// Opens the very file that is mapped, if there is still a way to reach it.
    ///
    /// The path may lead to another file by this time. The program itself can still be reached
    /// through `/proc/self/exe`, and root can reach any file through `/proc/self/map_files`.
    fn open(&self) -> Option<(Elf, Stamp)> {
        let Range { start, end } = self.addresses;
        let direct = format!("/proc/self/map_files/{start:x}-{end:x}");
        let paths = [self.path, b"/proc/self/exe", direct.as_bytes()];
        paths.into_iter().find_map(|path| {
            let file = sys::open(path)?;
            let stat = rustix::fs::fstat(&file).ok();
            let stat = stat.filter(|stat| stat.st_ino == self.inode)?;
            let (size, seconds) = (stat.st_size as u64, stat.st_mtime as u64);
            let elf = Elf::map(&file, size as usize)?;
            Some((elf, [size, seconds, stat.st_mtime_nsec]))
        })
    }

    /// Whether this mapping covers the file offset of `id`, and holds the bytes of `id` there.
    fn shows(&self, id: &BuildId) -> bool {
        let Some(within) = id.offset.checked_sub(self.offset) else {
            return false;
        };
        self.readable && within as usize + id.bytes.len() <= self.addresses.len() && {
            let start = (self.addresses.start + within as usize) as *const u8;
            // SAFETY: The test above put the bytes inside a readable mapping. The mapping belongs
            // to a file whose code is calling the hook, so it is not being unloaded.
            id.bytes == unsafe { std::slice::from_raw_parts(start, id.bytes.len()) }
        }
    }
}

/// A file's size, and its modification time in seconds and nanoseconds.
type Stamp = [u64; 3];

/// One version of a program or library whose code has run.
#[derive(Default)]
struct Image {
    device: Vec<u8>,
    inode: u64,
    path: Vec<u8>,
    deleted: bool,
    /// All zeros if the file could not be opened.
    stamp: Stamp,
    build_id: BuildId,
    symbols: Symbols,
    /// The cell number of the file's record, or 0 if the table has none yet.
    record: u32,
    /// The cell numbers of the records of the file's functions, by file offset.
    functions: FxHashMap<u64, u32>,
}

impl Image {
    fn is_file_of(&self, mapping: &Mapping<'_>) -> bool {
        self.inode == mapping.inode && self.device == mapping.device
    }

    /// The cell number of the record of the function at `offset`, which is added if it is new.
    fn function(&mut self, offset: u64, table: &mut TableFile) -> Option<u32> {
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
        function.name.set(table.text(&name)?);
        function.kind.publish(kind::FUNCTION);
        self.functions.insert(offset, number);
        Some(number)
    }
}

/// Where a part of an image is mapped. `image` is an index into [`Images::images`].
struct Loaded {
    addresses: Range<usize>,
    offset: u64,
    image: usize,
}

/// Every image whose code has run, and a cache of where the images are mapped.
pub struct Images {
    images: Vec<Image>,
    loaded: Vec<Loaded>,
}

impl Images {
    pub const NONE: Self = Self {
        images: Vec::new(),
        loaded: Vec::new(),
    };

    /// Forgets where images are mapped, because a library may have been unloaded.
    pub fn forget_mappings(&mut self) {
        self.loaded.clear();
    }

    /// Forgets all cell numbers, because the child of a fork begins a new table.
    pub fn forget_records(&mut self) {
        for image in &mut self.images {
            image.record = 0;
            image.functions.clear();
        }
    }

    /// The cell number of the record of the function at `address`, which is added if it is new.
    pub fn function(&mut self, address: usize, table: &mut TableFile) -> Option<u32> {
        let holds = |part: &Loaded| part.addresses.contains(&address);
        let known = self.loaded.iter().position(holds);
        let index = known.or_else(|| self.discover(address))?;
        let part = &self.loaded[index];
        let offset = part.offset + (address - part.addresses.start) as u64;
        self.images[part.image].function(offset, table)
    }

    /// Looks up the mapping that holds `address`, adds it to `loaded`, and returns its index there.
    fn discover(&mut self, address: usize) -> Option<usize> {
        self.images.try_reserve(1).ok()?;
        self.loaded.try_reserve(1).ok()?;
        let maps = sys::read(c"/proc/self/maps").unwrap_or_default();
        let found = Mapping::all(&maps).find(|mapping| mapping.addresses.contains(&address));
        // Code without a file is known only by its address, which takes the place of the offset.
        let found = found.filter(|mapping| mapping.inode != 0);
        let mapping = found.unwrap_or(Mapping {
            addresses: address..address.saturating_add(1),
            offset: address as u64,
            ..Mapping::default()
        });
        let image = self.identify(&mapping, &maps);
        self.loaded.push(Loaded {
            addresses: mapping.addresses,
            offset: mapping.offset,
            image,
        });
        Some(self.loaded.len() - 1)
    }

    /// The index of the image that `mapping` shows, added if it is new.
    fn identify(&mut self, mapping: &Mapping<'_>, maps: &[u8]) -> usize {
        let opened = mapping.open();
        let stamp = opened.as_ref().map(|&(_, stamp)| stamp);
        let build_id = opened.as_ref().and_then(|(elf, _)| elf.build_id());
        let build_id = build_id.unwrap_or_default();
        // The inode number is not enough: a file may be rewritten in place, and a new file may get
        // the number of a deleted one.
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
            let symbols = opened.and_then(|(elf, _)| elf.symbols());
            self.images.push(Image {
                device: mapping.device.to_vec(),
                inode: mapping.inode,
                path: mapping.path.to_vec(),
                deleted: mapping.deleted,
                stamp: stamp.unwrap_or_default(),
                build_id,
                symbols: symbols.unwrap_or_default(),
                ..Image::default()
            });
            self.images.len() - 1
        })
    }
}
