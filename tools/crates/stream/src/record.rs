// SPDX-License-Identifier: MIT OR Apache-2.0

//! The typed records, and the parser that makes one from its words.

use oxprof_abi::{Cookie, Head, RuntimeAddress, Sample, Task, Totals, User, kind};
use oxprof_profile::{BStr, BString, FileStamp, ProcessKey, ProgramKey};
use std::fmt;

/// The error for a stream that breaks the rules of its format. The text says which rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Malformed {}

const SHORT: Malformed = Malformed("a record is too short for its contents");

/// One thing that a producer of samples reports: a sample, or a fact that explains samples.
///
/// Records depend on those before them. A sample belongs to the latest `Cpu` and `Task`, and the
/// `Event`, `Cookie` and `Symbol` records that it needs come before it. [`oxprof_abi::kind`]
/// explains each kind and its fields. Times are in nanoseconds of `CLOCK_MONOTONIC`.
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
    Cookie(CookieRecord<'a>),
    Symbol {
        address: RuntimeAddress,
        size: u64,
        name: &'a BStr,
        module: &'a BStr,
    },
    Fork {
        time: u64,
        child: ProcessKey,
        parent: ProgramKey,
    },
    Exec {
        time: u64,
        program: ProgramKey,
        parent: u32,
        arguments: &'a BStr,
    },
    Exit {
        time: u64,
        process: ProcessKey,
    },
    Cgroup {
        id: u64,
        path: &'a BStr,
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
    OverQuota {
        pid: u32,
        name: &'a BStr,
    },
    /// A kind that this release does not know.
    Other(Head),
}

/// Says which file a cookie stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CookieRecord<'a> {
    /// The number by which frames refer to the file.
    pub cookie: Cookie,
    /// The flags that [`oxprof_abi::cookie`] defines.
    pub flags: u64,
    /// The file's device.
    pub device: u64,
    /// The file's inode number.
    pub inode: u64,
    /// The file's size and modification time when the cookie was made.
    pub stamp: FileStamp,
    /// The file's path when the cookie was made.
    pub path: &'a BStr,
    /// The user who opened the file in order to map it.
    pub opener: User,
    /// The file's owner.
    pub owner: User,
}

/// A sample as its producer reports it, before any frame has been looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawSample<'a> {
    /// The event's number.
    pub event: u8,
    /// The code of a [`StackEnd`](oxprof_abi::StackEnd).
    pub end: u8,
    /// When the sample was taken.
    pub time: u64,
    /// The addresses of the kernel frames, innermost first.
    pub kernel: &'a [u64],
    /// The user frames, innermost first, as the words of [`Frame`](oxprof_abi::Frame)s.
    pub user: &'a [u64],
    /// The words that [`attachments`] parses.
    pub attachments: &'a [u64],
}

impl<'a> RawSample<'a> {
    #[inline(always)]
    fn parse(head: Head, body: &'a [u64]) -> Result<Self, Malformed> {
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

/// Splits a sample's attachments, such as a stack copy or an architecture record, into the head and
/// the body of each. It stops at an attachment that is not whole.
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

/// The arguments in a command line. Each ends with a NUL, unless the line was cut short.
pub fn split_arguments(text: &[u8]) -> Vec<BString> {
    let length = text.iter().rposition(|&byte| byte != 0);
    let Some(text) = length.map(|last| &text[..=last]) else {
        return Vec::new();
    };
    text.split(|&byte| byte == 0).map(BString::from).collect()
}

/// The words of a record that have yet to be parsed.
struct Body<'a>(&'a [u64]);

impl<'a> Body<'a> {
    fn words<const N: usize>(&mut self) -> Result<&'a [u64; N], Malformed> {
        let (words, rest) = self.0.split_first_chunk().ok_or(SHORT)?;
        self.0 = rest;
        Ok(words)
    }

    /// Like [`Self::words`], for words that earlier releases did not write. Those read as 0.
    fn words_or_zeros<const N: usize>(&mut self, least: usize) -> Result<[u64; N], Malformed> {
        let present = self.0.len().clamp(least, N);
        let (words, rest) = self.0.split_at_checked(present).ok_or(SHORT)?;
        self.0 = rest;
        Ok(std::array::from_fn(|at| words.get(at).map_or(0, |&it| it)))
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
    /// Parses the record that has `head`, and `body` after it.
    #[inline(always)]
    pub(crate) fn parse(head: Head, body: &'a [u64]) -> Result<Self, Malformed> {
        // Samples are most of a stream, so only their parser is inlined.
        if head.kind() == kind::SAMPLE {
            RawSample::parse(head, body).map(Self::Sample)
        } else {
            Self::parse_other(head, body)
        }
    }

    fn parse_other(head: Head, body: &'a [u64]) -> Result<Self, Malformed> {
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
            kind::TASK => Self::Task(Task::of(&body.words_or_zeros(8)?)),
            kind::COOKIE => Self::Cookie(CookieRecord {
                cookie: Cookie(detail as u32),
                flags: body.word()?,
                device: body.word()?,
                inode: body.word()?,
                stamp: FileStamp {
                    size: body.word()?,
                    seconds: body.word()? as i64,
                    nanoseconds: body.word()? as u32,
                },
                path: body.text()?,
                opener: User::of(body.words_or_zeros::<1>(0)?[0]),
                owner: User::of(body.words_or_zeros::<1>(0)?[0]),
            }),
            kind::SYMBOL => Self::Symbol {
                address: RuntimeAddress(body.word()?),
                size: body.word()?,
                name: body.text()?,
                module: body.text()?,
            },
            kind::FORK => {
                let &[time, pids, start_time, parent_start_time, exec_count] = body.words()?;
                let parent = ProcessKey::new((pids >> 32) as u32, parent_start_time);
                Self::Fork {
                    time,
                    child: ProcessKey::new(pids as u32, start_time),
                    parent: parent.program(exec_count),
                }
            }
            kind::EXEC => {
                let &[time, pids, start_time, exec_count] = body.words()?;
                Self::Exec {
                    time,
                    program: ProcessKey::new(pids as u32, start_time).program(exec_count),
                    parent: (pids >> 32) as u32,
                    arguments: body.text()?,
                }
            }
            kind::CGROUP => Self::Cgroup {
                id: body.words::<2>()?[1],
                path: body.text()?,
            },
            kind::EXIT => Self::Exit {
                time: body.word()?,
                process: ProcessKey::new(body.word()? as u32, body.word()?),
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
            kind::OVER_QUOTA => Self::OverQuota {
                pid: body.word()? as u32,
                name: body.text()?,
            },
            _ => Self::Other(head),
        })
    }
}
