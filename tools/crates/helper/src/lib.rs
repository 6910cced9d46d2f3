// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs work that may block or balloon in processes that can be abandoned.
//!
//! The recorder is root, and must go on draining its producer whatever the profiled programs do.
//! Their files can lie on a file system that never answers, and a thread that waits for such a file
//! system cannot even be killed. So the recorder touches none of those files. It sends requests to
//! *helpers*: processes that have few rights, a memory limit and a deadline.
//!
//! - A [`Job`] is a kind of helper. [`Job::start`] makes a helper, and returns the [`Link`] to it.
//! - The [`Server`] forks the helpers. A program that has not started it, such as a test, gets
//!   threads instead, which do the same work without the protection.
//! - A [`Pool`] keeps idle helpers for the next request.
//! - [`Strands`] are threads that wait for helpers, so that the recorder's main thread need not.
//!
//! # Examples
//!
//! ```
//! use oxprof_helper::{Job, Rights, UNUSED_USER};
//! use std::time::Duration;
//!
//! static MEASURE: Job = Job {
//!     name: c"measure",
//!     rights: Rights::OfUser,
//!     is_urgent: true,
//!     timeout: Duration::from_secs(10),
//!     serve: |link| loop {
//!         let path: String = link.receive()?;
//!         link.send(&std::fs::metadata(path).map(|it| it.is_dir()).ok())?;
//!     },
//! };
//!
//! let mut link = MEASURE.start(UNUSED_USER)?;
//! link.send(&"/")?;
//! assert_eq!(link.receive::<Option<bool>>()?, Some(true));
//! # std::io::Result::Ok(())
//! ```

mod confine;
mod link;
mod pool;
mod server;
mod strands;

pub use link::{Link, MAX_MESSAGE_BYTES, message_bytes};
pub use oxprof_abi::User;
pub use pool::Pool;
pub use server::Server;
pub use strands::{Strand, Strands};

use std::ffi::CStr;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A user who owns no file and runs no process, so that only root can signal a helper of this user.
/// No system gives out this ID, because it means "none" to the system calls with 16-bit IDs.
pub const UNUSED_USER: User = User {
    uid: 0xffff,
    gid: 0xffff,
};

/// A kind of helper.
pub struct Job {
    /// The name of the helper's process, of up to 15 bytes.
    pub name: &'static CStr,
    /// What the helper may do.
    pub rights: Rights,
    /// Whether a delay would lose names. Any other helper runs at the lowest priority.
    pub is_urgent: bool,
    /// How long the helper may take to answer a request. After that it is abandoned, and ends
    /// itself if it can.
    pub timeout: Duration,
    /// The helper's main function, which answers requests until the link fails.
    pub serve: fn(&mut Link) -> io::Result<()>,
}

/// What a helper of a recorder that is root may do. Any other recorder's helpers have its rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// What its user may do. Root loses every capability except that of reading any file.
    OfUser,
    /// The helper may also read any file, and look into any process through `/proc`. A process that
    /// has changed its user is closed even to that user.
    Inspect,
}

impl Job {
    /// Starts a helper that runs as `user`. The helper ends when the link is dropped.
    pub fn start(&'static self, user: User) -> io::Result<Link> {
        let (ours, theirs) = UnixStream::pair()?;
        if !server::fork(self, user, &theirs)? {
            let thread = std::thread::Builder::new().name(self.name.to_string_lossy().into());
            thread.spawn(|| (self.serve)(&mut Link::new(theirs, link::Limit::None)))?;
        }
        Ok(Link::new(ours, link::Limit::Reply(self.timeout)))
    }
}

/// The user as whom this process runs.
pub fn own_user() -> User {
    User {
        uid: rustix::process::geteuid().as_raw(),
        gid: rustix::process::getegid().as_raw(),
    }
}

/// Locks a mutex whose data stays valid even if a thread has panicked while it held the lock.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
