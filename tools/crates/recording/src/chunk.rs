// SPDX-License-Identifier: MIT OR Apache-2.0

//! Builds and finds chunks, the units in which a recording is compressed and checksummed.
//!
//! A chunk is a head followed by one zstd frame. The head begins with a fixed mark and has a
//! checksum of its own, so a reader can find the next chunk after any damage.

use crate::wire::Column;
use std::io::{self, BufRead, Read};
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective::{ZSTD_e_continue, ZSTD_e_end, ZSTD_e_flush};
use zstd::zstd_safe::{self, CCtx, CParameter, InBuffer, OutBuffer};

const MARK: [u8; 4] = *b"OXCK";
const HEAD_BYTES: usize = 28;
/// The most that a chunk may hold, before and after compression.
const MAX_BYTES: usize = 64 << 20;
/// A zstd block is ended after each column of at least this length. Each block can have its own
/// Huffman table, which pays because the bytes of different columns have different distributions.
const OWN_BLOCK_BYTES: usize = 200;

/// The fields of a chunk's head, apart from the mark and the head's own checksum.
struct Head {
    /// The length of the zstd frame.
    stored: u32,
    /// The length of the sections when they are decompressed.
    plain: u32,
    /// The CRC-32 of the zstd frame.
    checksum: u32,
    /// The number of samples in this chunk and all before it. From this a reader knows how many
    /// samples a skipped chunk held.
    samples: u64,
}

impl Head {
    fn bytes(&self) -> Vec<u8> {
        let mut bytes = MARK.to_vec();
        for field in [self.stored, self.plain, self.checksum] {
            bytes.extend(field.to_le_bytes());
        }
        bytes.extend(self.samples.to_le_bytes());
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Parses a head. Returns `None` if its mark or checksum is wrong, or a length is over the
    /// limit.
    fn of(bytes: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        if !bytes.starts_with(&MARK) || word(24)? != crc32fast::hash(&bytes[..24]) {
            return None;
        }
        let head = Self {
            stored: word(4)?,
            plain: word(8)?,
            checksum: word(12)?,
            samples: u64::from(word(16)?) | (u64::from(word(20)?) << 32),
        };
        (head.stored.max(head.plain) as usize <= MAX_BYTES).then_some(head)
    }
}

/// Collects sections, and then *seals* them: compresses them and puts a head in front.
#[derive(Default)]
pub struct Builder {
    /// The sections so far, uncompressed.
    plain: Column,
    /// The positions in `plain` at which a zstd block should end.
    breaks: Vec<usize>,
    /// The last sealed chunk. The buffer is reused.
    sealed: Vec<u8>,
    zstd: CCtx<'static>,
}

impl Builder {
    /// Returns the uncompressed length of the sections so far.
    pub fn len(&self) -> usize {
        self.plain.0.len()
    }

    /// Appends a section: its kind, its length, and each column preceded by the column's length.
    pub fn section(&mut self, kind: u64, columns: &[Column]) {
        let prefix = |length: usize| (length | 1).ilog2() as usize / 7 + 1;
        let lengths = columns.iter().map(|column| column.0.len());
        self.plain.number(kind);
        self.plain.count(lengths.map(|n| prefix(n) + n).sum());
        for column in columns {
            self.plain.bytes(&column.0);
            if column.0.len() >= OWN_BLOCK_BYTES {
                self.breaks.push(self.len());
            }
        }
    }

    /// Returns the finished chunk, and leaves the builder empty. `samples` is for
    /// [`Head::samples`].
    pub fn seal(&mut self, samples: u64) -> io::Result<&[u8]> {
        if self.len() > MAX_BYTES / 2 {
            return Err(io::Error::other("a chunk exceeds 32 MiB"));
        }
        self.sealed.clear();
        self.sealed.resize(HEAD_BYTES, 0);
        let bound = zstd_safe::compress_bound(self.len()) + 8 * self.breaks.len();
        self.sealed.reserve(bound);
        self.compress()
            .map_err(|code| io::Error::other(zstd_safe::get_error_name(code)))?;
        let stored = &self.sealed[HEAD_BYTES..];
        let head = Head {
            stored: stored.len() as u32,
            plain: self.len() as u32,
            checksum: crc32fast::hash(stored),
            samples,
        };
        self.sealed[..HEAD_BYTES].copy_from_slice(&head.bytes());
        self.plain.0.clear();
        Ok(&self.sealed)
    }

    /// Compresses `plain` into `sealed`, after the room for the head. The caller has reserved
    /// enough for the worst case, so each call of zstd consumes all of its input.
    fn compress(&mut self) -> Result<(), usize> {
        let plain = &self.plain.0;
        self.zstd.set_parameter(CParameter::CompressionLevel(1))?;
        self.zstd.set_pledged_src_size(Some(plain.len() as u64))?;
        let mut output = OutBuffer::around_pos(&mut self.sealed, HEAD_BYTES);
        let mut start = 0;
        let blocks = self.breaks.drain(..).map(|end| (end, ZSTD_e_flush));
        for (end, then) in blocks.chain([(plain.len(), ZSTD_e_continue), (plain.len(), ZSTD_e_end)])
        {
            let mut input = InBuffer::around(&plain[start..end]);
            self.zstd.compress_stream2(&mut output, &mut input, then)?;
            start = end;
        }
        Ok(())
    }
}

/// What a [`Scanner`] found next in the file.
pub enum Found {
    /// A valid chunk, with its decompressed sections and its [`Head::samples`].
    Chunk { sections: Vec<u8>, samples: u64 },
    /// Bytes that are not a valid chunk. If they began with a valid head, `samples` is from that
    /// head. `unpacked` is the most that was decompressed in vain.
    Damage {
        samples: Option<u64>,
        unpacked: usize,
    },
    /// The file ends here, or within the chunk that begins here.
    End,
}

/// Splits a file into chunks, and finds the next one after damage.
pub struct Scanner<R> {
    input: R,
    /// Bytes that have been read and may be the head of a chunk.
    window: Vec<u8>,
    /// The offset in the file of the start of `window`.
    pub position: u64,
    zstd: zstd_safe::DCtx<'static>,
}

impl<R: BufRead> Scanner<R> {
    pub fn new(input: R, position: u64) -> Self {
        Self {
            input,
            window: Vec::new(),
            position,
            zstd: zstd_safe::DCtx::create(),
        }
    }

    /// Reads the next chunk, or skips the next damaged part.
    pub fn next(&mut self) -> io::Result<Found> {
        let start = self.position;
        let head = self.find_head()?;
        if self.position != start {
            return Ok(Found::Damage {
                samples: None,
                unpacked: 0,
            });
        }
        let Some(head) = head else {
            return Ok(Found::End);
        };
        self.window.clear();
        let mut stored = Vec::new();
        let mut body = self.input.by_ref().take(head.stored.into());
        if body.read_to_end(&mut stored)? < head.stored as usize {
            return Ok(Found::End);
        }
        self.position += (HEAD_BYTES + stored.len()) as u64;
        let mut sections = Vec::with_capacity(head.plain as usize);
        let samples = head.samples;
        let (is_intact, plain) = (
            crc32fast::hash(&stored) == head.checksum,
            head.plain as usize,
        );
        if is_intact && self.zstd.decompress(&mut sections, &stored) == Ok(plain) {
            return Ok(Found::Chunk { sections, samples });
        }
        let (samples, unpacked) = (Some(samples), if is_intact { plain } else { 0 });
        Ok(Found::Damage { samples, unpacked })
    }

    /// Advances until `window` holds a valid head. Returns `None` if the file ends first.
    fn find_head(&mut self) -> io::Result<Option<Head>> {
        loop {
            let missing = (HEAD_BYTES - self.window.len()) as u64;
            let mut more = self.input.by_ref().take(missing);
            more.read_to_end(&mut self.window)?;
            let head = Head::of(&self.window);
            if head.is_some() || self.window.len() < HEAD_BYTES {
                return Ok(head);
            }
            let others = self.window[1..].iter().take_while(|&&byte| byte != MARK[0]);
            let skipped = 1 + others.count();
            self.window.drain(..skipped);
            self.position += skipped as u64;
        }
    }
}
