// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a producer of samples must offer to feed the pipeline.

use anyhow::Result;
use oxprof_abi::{Cookie, Task, Totals};
use oxprof_stream::{Malformed, Records};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

/// Something that is taking samples, such as the driver.
///
/// A producer yields typed [`Records`], and knows nothing of names, stacks or recordings. Its last
/// record is the end record, which holds its own count of the samples that it took. Its descriptor
/// becomes readable when [`Self::fill`] has something to read. Dropping it stops the sampling.
pub trait Producer: Records + AsFd {
    /// Reads more records, without waiting. Call this only when all earlier ones have been taken.
    fn fill(&mut self) -> Result<Filled>;

    /// Asks for the samples that wait in the kernel's buffers to be delivered at once.
    fn flush(&self) -> Result<()>;

    /// Whether a flush is still delivering, so that the caller should go on reading.
    fn is_flushing(&self) -> bool {
        false
    }

    /// The idle, unrelated and overrun counts of the run so far, if they can be known before its end.
    fn totals(&self) -> Option<Totals> {
        None
    }

    /// Stops sampling. The samples that have been taken are still delivered.
    fn stop(&self) -> Result<()>;

    /// The files that the cookies in this producer's records stand for.
    fn files(&self) -> Arc<dyn CookieFiles>;

    /// Turns a fault in this producer's records into an error that gives the remedy.
    fn explain(&self, fault: Malformed) -> anyhow::Error;

    /// Takes the messages for the user that have come up since the last call.
    fn take_warnings(&mut self) -> Vec<String> {
        Vec::new()
    }
}

/// The result of [`Producer::fill`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filled {
    /// There may be new records, and another call may find more.
    Records,
    /// Nothing has arrived.
    Nothing,
    /// Sampling has stopped, and every record has been read.
    End,
}

/// Gives access to the very files that were sampled, even if they have since been deleted or
/// replaced.
///
/// The pipeline calls these methods from background threads. For each cookie it locates the file,
/// has a helper open and read it, checks that the file has not changed, and releases it.
pub trait CookieFiles: Send + Sync {
    /// Returns a descriptor of the cookie's file. It should be an `O_PATH` descriptor, because
    /// opening or closing any other can hang.
    fn locate(&self, cookie: Cookie) -> io::Result<File>;

    /// Fails with `ESTALE` if the file's contents have changed since it was sampled.
    fn check(&self, _: Cookie) -> io::Result<()> {
        Ok(())
    }

    /// Says that the file will not be opened again, so the producer need not keep it.
    fn release(&self, _: Cookie) {}

    /// Asks the producer to stop using these cookies, which are sorted, within a second. A file of
    /// theirs that is sampled later gets a new cookie.
    fn forget(&self, _: &[Cookie]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether the producer can use unwind tables.
    fn takes_tables(&self) -> bool {
        true
    }

    /// Hands over the file's unwind table, so that the producer can unwind through the file's code
    /// itself instead of copying stacks. The table is the bytes of the [words](oxprof_unwind::rule::Row::words)
    /// of its rows.
    fn load_table(&self, _: Cookie, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Says that the generated code of the task's program keeps frame pointers, so that the producer
    /// can follow those instead of copying stacks. This does not block.
    fn trust_frames(&self, _: &Task) {}
}
