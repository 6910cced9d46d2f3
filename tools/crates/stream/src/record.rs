// SPDX-License-Identifier: MIT OR Apache-2.0

//! Takes one record apart, without regard to the others.

use oxprof_abi::{Head, Sample, Task, Totals, kind};
use oxprof_profile::{BStr, FileStamp};
use std::fmt;

/// What is wrong with a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Malformed {}

const SHORT: Malformed = Malformed("a record is too short for its contents");

/// A record. [`oxprof_abi::kind`] explains each kind and its fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Record<'a> {
    Header {
        machine: u16,
        cpus: u32,
        release: &'a BStr,
        version: &'a BStr,
        host: &'a BStr,
    },
    Start {
        time: u64,
        wall_time: u64,
    },
    Event {
        number: u8,
        period: u64,
        name: &'a BStr,
    },
    Cpu(u32),
    Task(Task),
    Sample(RawSample<'a>),
    Cookie(Cookie<'a>),
    Symbol {
        address: u64,
        size: u64,
        name: &'a BStr,
        module: &'a BStr,
    },
    Fork {
        time: u64,
        pid: u32,
        parent: u32,
        start_time: u64,
        parent_start_time: u64,
        exec_count: u64,
    },
    Exec {
        time: u64,
        pid: u32,
        parent: u32,
        start_time: u64,
        exec_count: u64,
        arguments: &'a BStr,
    },
    Exit {
        time: u64,
        pid: u32,
        start_time: u64,
    },
    Module {
        time: u64,
        loaded: bool,
        name: &'a BStr,
    },
    Loss {
        time: u64,
        cause: u8,
        count: u64,
    },
    EventTime {
        number: u8,
        enabled: u64,
        running: u64,
    },
    End(Totals),
    /// A kind that this release does not know.
    Other(Head),
}

/// The definition of a cookie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cookie<'a> {
    /// What frames call it.
    pub number: u32,
    /// Those of [`oxprof_abi::cookie`].
    pub flags: u64,
    /// The file's device.
    pub device: u64,
    /// Its inode number.
    pub inode: u64,
    /// Its size and time.
    pub stamp: FileStamp,
    /// Its path.
    pub path: &'a BStr,
}

/// A sample as it stands in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawSample<'a> {
    /// The event's number.
    pub event: u8,
    /// The code of a [`StackEnd`](oxprof_abi::StackEnd).
    pub end: u8,
    /// When it was taken.
    pub time: u64,
    /// Addresses, innermost first.
    pub kernel: &'a [u64],
    /// [`Frame`](oxprof_abi::Frame)s, innermost first.
    pub user: &'a [u64],
    /// What [`attachments`] takes apart.
    pub attachments: &'a [u64],
}

impl<'a> RawSample<'a> {
    #[inline(always)]
    pub(crate) fn parse(head: Head, body: &'a [u64]) -> Result<Self, Malformed> {
        let detail = Sample::of(head);
        let (&time, rest) = body.split_first().ok_or(SHORT)?;
        let (kernel, rest) = rest.split_at_checked(detail.kernel_frames).ok_or(SHORT)?;
        let (user, attachments) = rest.split_at_checked(detail.user_frames).ok_or(SHORT)?;
        Ok(Self {
            event: detail.event,
            end: detail.end,
            time,
            kernel,
            user,
            attachments,
        })
    }
}

/// The records nested in a sample, as far as they are whole.
pub fn attachments(mut words: &[u64]) -> impl Iterator<Item = (Head, &[u64])> {
    std::iter::from_fn(move || {
        let head = Head(*words.first()?);
        let body = words.get(1..head.words())?;
        words = &words[head.words()..];
        Some((head, body))
    })
}

/// A task's name without its padding.
pub fn until_nul(name: &[u8]) -> &BStr {
    BStr::new(name.split(|&byte| byte == 0).next().unwrap_or(name))
}

struct Body<'a>(&'a [u64]);

impl<'a> Body<'a> {
    fn words<const N: usize>(&mut self) -> Result<&'a [u64; N], Malformed> {
        let (words, rest) = self.0.split_first_chunk().ok_or(SHORT)?;
        self.0 = rest;
        Ok(words)
    }

    fn word(&mut self) -> Result<u64, Malformed> {
        Ok(self.words::<1>()?[0])
    }

    fn text(&mut self) -> Result<&'a BStr, Malformed> {
        let length = usize::try_from(self.word()?).map_err(|_| SHORT)?;
        let (words, rest) = self.0.split_at_checked(length.div_ceil(8)).ok_or(SHORT)?;
        self.0 = rest;
        Ok(BStr::new(&bytemuck::cast_slice::<_, u8>(words)[..length]))
    }
}

impl<'a> Record<'a> {
    /// The record that has `head`, and `body` after it.
    pub fn parse(head: Head, body: &'a [u64]) -> Result<Self, Malformed> {
        let detail = head.detail();
        let mut body = Body(body);
        Ok(match head.kind() {
            kind::HEADER => Self::Header {
                machine: detail as u16,
                cpus: body.word()? as u32,
                release: body.text()?,
                version: body.text()?,
                host: body.text()?,
            },
            kind::START => Self::Start {
                time: body.word()?,
                wall_time: body.word()?,
            },
            kind::EVENT => Self::Event {
                number: detail as u8,
                period: body.word()?,
                name: body.text()?,
            },
            kind::CPU => Self::Cpu(detail as u32),
            kind::TASK => Self::Task(Task::of(body.words()?)),
            kind::SAMPLE => Self::Sample(RawSample::parse(head, body.0)?),
            kind::COOKIE => Self::Cookie(Cookie {
                number: detail as u32,
                flags: body.word()?,
                device: body.word()?,
                inode: body.word()?,
                stamp: FileStamp {
                    size: body.word()?,
                    seconds: body.word()? as i64,
                    nanoseconds: body.word()? as u32,
                },
                path: body.text()?,
            }),
            kind::SYMBOL => Self::Symbol {
                address: body.word()?,
                size: body.word()?,
                name: body.text()?,
                module: body.text()?,
            },
            kind::FORK => {
                let &[time, pids, start_time, parent_start_time, exec_count] = body.words()?;
                Self::Fork {
                    time,
                    pid: pids as u32,
                    parent: (pids >> 32) as u32,
                    start_time,
                    parent_start_time,
                    exec_count,
                }
            }
            kind::EXEC => {
                let &[time, pids, start_time, exec_count] = body.words()?;
                Self::Exec {
                    time,
                    pid: pids as u32,
                    parent: (pids >> 32) as u32,
                    start_time,
                    exec_count,
                    arguments: body.text()?,
                }
            }
            kind::EXIT => Self::Exit {
                time: body.word()?,
                pid: body.word()? as u32,
                start_time: body.word()?,
            },
            kind::MODULE => Self::Module {
                loaded: detail != 0,
                time: body.word()?,
                name: body.text()?,
            },
            kind::LOSS => Self::Loss {
                cause: detail as u8,
                time: body.word()?,
                count: body.word()?,
            },
            kind::EVENT_TIME => Self::EventTime {
                number: detail as u8,
                enabled: body.word()?,
                running: body.word()?,
            },
            kind::END => Self::End(Totals::of(body.words()?)),
            _ => Self::Other(head),
        })
    }
}
