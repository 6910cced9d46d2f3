// SPDX-License-Identifier: MIT OR Apache-2.0

//! The connection between the recorder and one helper.
//!
//! A message is its length in four bytes, and then a value in the format of `postcard`. A
//! descriptor travels with the length.

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// The longest message. The symbols and unwind rules of a web browser take about half of this.
pub const MAX_MESSAGE_BYTES: usize = 512 << 20;

/// How one end of a link enforces the timeout of its job.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    None,
    /// This is the recorder's end, which waits no longer than this for the helper.
    Reply(Duration),
    /// This is the end in a helper process, which kills itself if a request takes longer.
    Work(Duration),
}

/// One end of the connection between the recorder and a helper.
///
/// At the recorder's end, a call fails with [`ErrorKind::TimedOut`] if the helper is silent for
/// longer than its job allows. After any error the link is out of step, and must be dropped.
pub struct Link {
    socket: UnixStream,
    limit: Limit,
}

impl Link {
    pub(crate) fn new(socket: UnixStream, limit: Limit) -> Self {
        if let Limit::Reply(timeout) = limit {
            // These calls fail only for a timeout of zero.
            let _ = socket.set_read_timeout(Some(timeout));
            let _ = socket.set_write_timeout(Some(timeout));
        }
        Self { socket, limit }
    }

    /// Sends `value`. If it is too large, this fails with [`ErrorKind::FileTooLarge`], sends nothing
    /// and leaves the link usable.
    pub fn send(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.send_with(value, None)
    }

    /// Sends `value` together with a copy of `descriptor`.
    pub fn send_with(
        &mut self,
        value: &impl Serialize,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        let length = message_bytes(value);
        if length > MAX_MESSAGE_BYTES {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let head = (length as u32).to_ne_bytes();
        let head = [IoSlice::new(&head)];
        let send = || sendmsg(&self.socket, &head, &mut control, SendFlags::NOSIGNAL);
        rustix::io::retry_on_intr(send).map_err(|error| explain(error.into()))?;
        // The buffer passes long byte strings straight through, so they are not copied here.
        let body = postcard::to_io(value, io::BufWriter::with_capacity(1 << 16, &self.socket));
        let mut body = body.map_err(|_| explain(ErrorKind::BrokenPipe.into()))?;
        body.flush().map_err(explain)
    }

    /// Whether the other end is still there, and has nothing to say.
    pub(crate) fn is_idle(&self) -> bool {
        let ready = oxprof_host::wait_readable(&[self.socket.as_fd()], Some(Duration::ZERO));
        ready.is_ok_and(|ready| !ready[0])
    }

    /// Waits for the next message.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        Ok(self.receive_with()?.0)
    }

    /// Waits for the next message, and returns it with its descriptor.
    pub fn receive_with<T: DeserializeOwned>(&mut self) -> io::Result<(T, Option<OwnedFd>)> {
        if let Limit::Work(_) = self.limit {
            nix::unistd::alarm::cancel();
        }
        let message = self.read().map_err(explain)?;
        if let Limit::Work(timeout) = self.limit {
            // The extra second lets the recorder time out first, and so give the true reason.
            nix::unistd::alarm::set(timeout.as_secs() as u32 + 1);
        }
        Ok(message)
    }

    fn read<T: DeserializeOwned>(&mut self) -> io::Result<(T, Option<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut head) = (RecvAncillaryBuffer::new(&mut space), [0; 4]);
        let got = rustix::io::retry_on_intr(|| {
            let head = &mut [IoSliceMut::new(&mut head)];
            recvmsg(&self.socket, head, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        self.socket.read_exact(&mut head[got.bytes..])?;
        let length = u32::from_ne_bytes(head) as usize;
        if length > MAX_MESSAGE_BYTES {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let mut body = Vec::new();
        body.try_reserve_exact(length)?;
        (&self.socket).take(length as u64).read_to_end(&mut body)?;
        let value = postcard::from_bytes(&body).map_err(|_| ErrorKind::UnexpectedEof)?;
        Ok((value, descriptor))
    }
}

/// The length of the message for `value`, which is also about the memory that `value` takes.
pub fn message_bytes(value: &impl Serialize) -> usize {
    let counter = postcard::ser_flavors::Size::default();
    postcard::serialize_with_flavor(value, counter).unwrap_or(usize::MAX)
}

/// Says what a failure of the socket means for the request.
fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            io::Error::other("the helper process was killed, or ran out of memory")
        }
        _ => error,
    }
}
