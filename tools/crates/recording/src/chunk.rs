// SPDX-License-Identifier: MIT OR Apache-2.0

//! Chunks: the units that are compressed, checksummed, and lost if damaged.

use crate::wire::Column;
use std::io::{self, BufRead, Read};
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective::{ZSTD_e_continue, ZSTD_e_end, ZSTD_e_flush};
use zstd::zstd_safe::{self, CCtx, CParameter, InBuffer, OutBuffer};

const MARK: [u8; 4] = *b"OXCK";
const HEAD_BYTES: usize = 28;
/// The most that a chunk may hold, before and after compression.
const MAX_BYTES: usize = 64 << 20;
/// A column this long is worth a zstd block, and so a Huffman table, of its own.
const OWN_BLOCK_BYTES: usize = 200;

struct Head {
    stored: u32,
    plain: u32,
    checksum: u32,
    /// The samples in this chunk and in all before it.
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

/// Gathers sections and seals them into a chunk.
pub struct Builder {
    plain: Column,
    /// Where in `plain` a zstd block should end.
    breaks: Vec<usize>,
    sealed: Vec<u8>,
    zstd: CCtx<'static>,
}

impl Builder {
    pub fn new() -> Self {
        Self {
            plain: Column::default(),
            breaks: Vec::new(),
            sealed: Vec::new(),
            zstd: CCtx::create(),
        }
    }

    pub fn len(&self) -> usize {
        self.plain.0.len()
    }

    pub fn section(&mut self, kind: u64, columns: &[Column]) {
        let prefix = |length: usize| (length | 1).ilog2() as usize / 7 + 1;
        let lengths = columns.iter().map(|column| column.0.len());
        self.plain.number(kind);
        self.plain.count(lengths.map(|n| prefix(n) + n).sum());
        for column in columns {
            self.plain.text(&column.0);
            if column.0.len() >= OWN_BLOCK_BYTES {
                self.breaks.push(self.len());
            }
        }
    }

    /// Returns the finished chunk, and begins another.
    pub fn seal(&mut self, samples: u64) -> io::Result<&[u8]> {
        if self.len() > MAX_BYTES / 2 {
            return Err(io::Error::other("names or command lines exceed 32 MiB"));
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

    /// `sealed` has room for the worst case, so each step takes all of its input.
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

/// What comes next in a file.
pub enum Found {
    /// A sound chunk: its sections, and the samples up to its end.
    Chunk { sections: Vec<u8>, samples: u64 },
    /// Bytes that are no sound chunk, and the samples up to their end if their head is sound.
    Damage { samples: Option<u64> },
    /// Nothing, or only the beginning of a chunk.
    End,
}

/// Splits a file into chunks, and finds the next one after damage.
pub struct Scanner<R> {
    input: R,
    /// Bytes that have been read, and may begin a chunk.
    window: Vec<u8>,
    /// The position of `window` in the file.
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

    pub fn next(&mut self) -> io::Result<Found> {
        let start = self.position;
        let head = self.find_head()?;
        if self.position != start {
            return Ok(Found::Damage { samples: None });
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
        let sound = crc32fast::hash(&stored) == head.checksum
            && self.zstd.decompress(&mut sections, &stored) == Ok(head.plain as usize);
        if sound {
            return Ok(Found::Chunk { sections, samples });
        }
        let samples = Some(samples);
        Ok(Found::Damage { samples })
    }

    /// Moves on until `window` holds a sound head, or the file ends.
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
