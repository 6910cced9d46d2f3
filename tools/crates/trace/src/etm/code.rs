// SPDX-License-Identifier: MIT OR Apache-2.0

//! The machine code of the traced files. A file is read when the trace first enters it.

use super::a64::{self, Block};
use crate::UserBinary;
use crate::flow::Site;
use anyhow::{Result, anyhow, bail, ensure};
use object::elf::{EM_AARCH64, EM_ARM};
use oxprof_abi::FileOffset;
use oxprof_profile::{File, FileId, FileKind, Id, Table};
use oxprof_symbols::{Elf, Search};
use rustc_hash::FxHashMap;

/// Executable segments, each with its file offset.
type Segments = Vec<(FileOffset, Vec<u8>)>;

/// Finds, loads and caches the code of the files in a profile. `images` has an entry for each of
/// `files`.
pub struct Code<'a> {
    files: &'a Table<FileId, File>,
    search: &'a Search,
    given: Option<UserBinary<'a>>,
    images: Vec<Image>,
}

/// The code of one file, and how well it has agreed with the trace.
#[derive(Default)]
pub struct Image {
    /// The file's code, or the reason why it cannot be read. This is `None` until the trace enters
    /// the file.
    segments: Option<Result<Segments, String>>,
    /// The blocks that have been decoded, by their offset. Bit 63 of the key is set if WFI and WFE
    /// end a block, which differs between trace units.
    blocks: FxHashMap<u64, Block>,
    pub runs: u64,
    /// How often the trace reported something that this code cannot do.
    pub contradictions: u64,
}

impl Image {
    /// The reason why the file could not be read, if the trace entered it.
    pub fn failure(&self) -> Option<&str> {
        self.segments.as_ref()?.as_ref().err().map(String::as_str)
    }
}

impl<'a> Code<'a> {
    pub fn new(
        files: &'a Table<FileId, File>,
        search: &'a Search,
        given: Option<UserBinary<'a>>,
    ) -> Self {
        Self {
            files,
            search,
            given,
            images: files.iter().map(|_| Image::default()).collect(),
        }
    }

    #[inline]
    pub fn image(&mut self, file: FileId) -> &mut Image {
        &mut self.images[file.index()]
    }

    pub fn images(&self) -> impl Iterator<Item = (&File, &Image)> {
        self.files.rows().iter().zip(&self.images)
    }

    pub fn file(&self, file: FileId) -> &File {
        &self.files[file]
    }

    /// Whether `file` can be found and holds 32-bit Arm code.
    pub fn is_aarch32(&self, file: FileId) -> bool {
        let machine = self.with_elf(file, |elf| Ok(elf.machine()));
        machine.is_ok_and(|machine| machine == EM_ARM)
    }

    /// The code from `site` to the end of its segment, which is empty if `site` is in none.
    /// `None` if the file cannot be read.
    pub fn bytes(&mut self, site: Site) -> Option<&[u8]> {
        if self.image(site.file).segments.is_none() {
            let segments = self.with_elf(site.file, |elf| load(self.file(site.file), elf));
            self.image(site.file).segments = Some(segments.map_err(|error| format!("{error:#}")));
        }
        let segments = self.image(site.file).segments.as_ref()?.as_ref().ok()?;
        let mut tails = segments.iter().filter_map(|(offset, bytes)| {
            bytes.get(usize::try_from(site.offset.0.checked_sub(offset.0)?).ok()?..)
        });
        Some(tails.find(|tail| !tail.is_empty()).unwrap_or_default())
    }

    /// The block that begins at `site`, or `None` if the file cannot be read. `waits` says whether
    /// WFI and WFE have atoms.
    #[inline]
    pub fn block(&mut self, site: Site, waits: bool) -> Option<Block> {
        let key = site.offset.0 ^ u64::from(waits) << 63;
        match self.image(site.file).blocks.get(&key) {
            Some(&block) => Some(block),
            None => self.decode_block(site, waits, key),
        }
    }

    #[cold]
    fn decode_block(&mut self, site: Site, waits: bool, key: u64) -> Option<Block> {
        let block = a64::block(self.bytes(site)?, waits);
        self.image(site.file).blocks.insert(key, block);
        Some(block)
    }

    /// Calls `read` with the binary of the file `id`, or says why there is none.
    fn with_elf<T>(&self, id: FileId, read: impl FnOnce(&Elf) -> Result<T>) -> Result<T> {
        if let Some(given) = self.given.filter(|given| given.is_file[id.index()]) {
            return read(given.elf);
        }
        let file = &self.files[id];
        match file.kind {
            FileKind::Elf | FileKind::Vdso => {}
            kind if kind.is_kernel() => bail!(
                "{} is kernel code, which is not decoded; record with cs_etm//u",
                file.path
            ),
            _ => bail!("{} has no file to read its code from", file.path),
        }
        let found = self.search.find_symbols(file);
        let binary = found.binary.as_ref();
        read(&binary.ok_or_else(|| anyhow!(found.missing(file)))?.1)
    }
}

/// Reads the executable segments of `elf`, which was found for `file`.
fn load(file: &File, elf: &Elf) -> Result<Segments> {
    ensure!(
        [EM_ARM, EM_AARCH64].contains(&elf.machine()),
        "what was found for {} is not an Arm binary; use the file that was traced",
        file.path
    );
    let code = elf.segments().iter().filter(|segment| segment.executable);
    let code = code.map(|code| Ok((code.offset, elf.read(code.offset, code.size)?)));
    let code: Result<_> = code.collect();
    code.map_err(|error| anyhow!("{} is damaged ({error}); use a whole copy", file.path))
}
