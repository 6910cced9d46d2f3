// SPDX-License-Identifier: MIT OR Apache-2.0

//! Encodes jitdump records.

use crate::format;
use crate::lines::LineTable;

/// The `e_machine` for the file header: `EM_AARCH64`, `EM_X86_64` or none.
const ELF_MACHINE: u32 = if cfg!(target_arch = "aarch64") {
    183
} else if cfg!(target_arch = "x86_64") {
    62
} else {
    0
};

/// Records that go into the file with one write.
#[derive(Default)]
pub struct Records(pub Vec<u8>);

impl Records {
    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_ne_bytes())
    }

    fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_ne_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.bytes(text.as_bytes()).bytes(&[0])
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Adds a record: a head of kind, length and time, and then whatever `body` writes.
    fn record(&mut self, kind: u32, time: u64, body: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.0.len();
        body(self.u32(kind).u32(0).u64(time));
        let length = (self.0.len() - start) as u32;
        self.0[start + 4..start + 8].copy_from_slice(&length.to_ne_bytes());
        self
    }

    /// Adds the file header.
    pub fn header(&mut self, time: u64) -> &mut Self {
        self.u32(format::MAGIC).u32(1);
        self.u32(format::HEADER_BYTES as u32).u32(ELF_MACHINE);
        self.u32(format::AGENT).u32(std::process::id());
        self.u64(time).u64(0)
    }

    /// Adds a load record with a copy of the code. `index` is a number that no other load has.
    pub fn load(&mut self, time: u64, index: u64, address: u64, name: &str, code: &[u8]) {
        let thread = rustix::thread::gettid().as_raw_nonzero().get() as u32;
        self.record(format::LOAD, time, |body| {
            body.u32(std::process::id()).u32(thread);
            body.u64(address).u64(address).u64(code.len() as u64);
            body.u64(index).text(name).bytes(code);
        });
    }

    /// Adds the debug record for the load that follows.
    ///
    /// The standard part holds the innermost line of each row, which any reader understands. The
    /// whole table of inlined calls follows after a tag, for oxprof.
    pub fn source(&mut self, time: u64, address: u64, source: &LineTable) {
        let mut lines: Vec<_> = (source.rows.iter())
            .map(|&(offset, frame)| {
                let frame = source.frames[frame as usize];
                let path = source.methods[frame.method as usize].path.as_str();
                (offset, frame.line, path)
            })
            .filter(|&(_, line, path)| line != 0 && !path.is_empty())
            .collect();
        lines.dedup_by_key(|&mut (_, line, path)| (line, path));

        self.record(format::DEBUG_INFO, time, |body| {
            body.u64(address).u64(lines.len() as u64);
            for (offset, line, path) in lines {
                let address = address + u64::from(offset);
                body.u64(address).u32(line).u32(0).text(path);
            }
            body.bytes(&format::INLINE_TAG);
            body.u32(source.methods.len() as u32);
            for method in &source.methods {
                body.text(&method.name).text(&method.path);
            }
            body.u32(source.frames.len() as u32);
            for frame in &source.frames {
                body.u32(frame.caller).u32(frame.method).u32(frame.line);
            }
            body.u32(source.rows.len() as u32);
            for &(offset, frame) in &source.rows {
                body.u32(offset).u32(frame);
            }
        });
    }

    /// Adds a record that says that the code at `address` is gone.
    ///
    /// jitdump has no such record, and perf warns about each kind that it does not know. So this is
    /// a debug record without lines, followed by a tag.
    pub fn unload(&mut self, time: u64, address: u64) -> &mut Self {
        self.record(format::DEBUG_INFO, time, |body| {
            body.u64(address).u64(0).bytes(&format::UNLOAD_TAG);
        })
    }

    /// Adds a record that says that the code of the next load may have run from the time
    /// `earliest`.
    ///
    /// This too is a debug record without lines. It must come before the one from [`Self::source`],
    /// because other readers keep only the last debug record.
    pub fn earliest(&mut self, time: u64, address: u64, earliest: u64) {
        self.record(format::DEBUG_INFO, time, |body| {
            body.u64(address).u64(0).bytes(&format::EARLIEST_TAG);
            body.u64(earliest);
        });
    }

    /// Adds the record that ends the file.
    pub fn close(&mut self, time: u64) -> &mut Self {
        self.record(format::CLOSE, time, |_| {})
    }
}
