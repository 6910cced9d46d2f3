// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes to a file or a pipe that may stop taking data, without letting that hang the end of a run.

use crate::ending;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

/// The most bytes in one write, which is what a pipe holds. A slow reader thus shows progress.
const PIECE_BYTES: usize = 1 << 16;
/// How often a write that waits looks whether it should give up.
const SLICE: Duration = Duration::from_millis(50);
/// How long a pipe may take nothing once the run is to end.
const PIPE_TIMEOUT: Duration = Duration::from_secs(1);
/// The same for a file. A busy disk can pause for seconds, and giving up cuts the recording short.
const FILE_TIMEOUT: Duration = Duration::from_secs(10);

/// A file whose writes are made by another thread, which can be left behind.
///
/// A write waits for that thread, and so reports errors as a plain write does. It waits without
/// limit until the [end of the run](ending) has been asked for.
pub struct PatientFile {
    pieces: Sender<Vec<u8>>,
    results: Receiver<io::Result<usize>>,
    timeout: Duration,
    is_stalled: bool,
}

impl PatientFile {
    pub fn new(mut file: File) -> io::Result<Self> {
        let is_file = file.metadata()?.is_file();
        let ((pieces, queue), (done, results)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        let work = move || queue.iter().try_for_each(|it| done.send(file.write(&it)));
        let thread = std::thread::Builder::new().name("oxprof-output".into());
        thread.spawn(work)?;
        Ok(Self {
            pieces,
            results,
            timeout: if is_file { FILE_TIMEOUT } else { PIPE_TIMEOUT },
            is_stalled: false,
        })
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let began = Instant::now();
        if !self.is_stalled {
            let _ = (self.pieces).send(bytes[..bytes.len().min(PIECE_BYTES)].into());
        }
        while !self.is_stalled {
            match self.results.recv_timeout(SLICE) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Disconnected) => return Err(ErrorKind::BrokenPipe.into()),
                Err(RecvTimeoutError::Timeout) => {}
            }
            let waited = ending::since_asked().map(|asked| asked.min(began.elapsed()));
            self.is_stalled = waited.is_some_and(|waited| waited > self.timeout);
        }
        Err(io::Error::other(
            "it has stopped taking data, so the recording is cut short",
        ))
    }
}
