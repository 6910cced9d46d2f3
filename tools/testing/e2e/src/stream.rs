// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a version 2 stream by the numbers in `Documentation/streams.rst`.
//!
//! This parser shares no code with the driver or the tools, so that a mistake in the definitions
//! that those two share makes a test fail. It panics if the stream breaks a rule of the format.

use std::collections::{BTreeMap, HashMap};

/// A frame of a user stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A path, or `[vdso]`, and an offset.
    File(String, u64),
    /// An address in memory without a file.
    Anonymous(u64),
    /// An address whose mapping is not known.
    Unknown(u64),
}

/// A sample, with the CPU, the task and the names that earlier records gave for it.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Sample {
    pub time: u64,
    pub cpu: u64,
    pub event: u8,
    pub end: u8,
    pub pid: u32,
    pub tid: u32,
    pub thread_name: String,
    pub process_name: String,
    /// Addresses and names, innermost first. A function of a module is `name [module]`.
    pub kernel: Vec<(u64, String)>,
    pub user: Vec<Frame>,
    pub attachments: Vec<u64>,
}

/// A whole stream.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct Stream {
    pub samples: Vec<Sample>,
    /// The lost samples, by the code of their cause.
    pub lost: BTreeMap<u64, u64>,
    pub taken: u64,
    pub idle: u64,
    pub cookies: HashMap<u64, String>,
    /// The kind, detail and words of each record that is not a sample.
    pub others: Vec<(u8, u64, Vec<u64>)>,
}

/// The text at the start of `words`, and the words after it.
pub fn text(words: &[u64]) -> (String, &[u64]) {
    let len = words[0] as usize;
    let (text, rest) = words[1..].split_at(len.div_ceil(8));
    let bytes: Vec<u8> = text.iter().flat_map(|word| word.to_le_bytes()).collect();
    assert!(
        bytes[len..].iter().all(|&byte| byte == 0),
        "padding is not zero"
    );
    (String::from_utf8_lossy(&bytes[..len]).into_owned(), rest)
}

fn name(words: &[u64]) -> String {
    let bytes = words.iter().flat_map(|word| word.to_le_bytes());
    String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>()).into_owned()
}

/// Splits `bytes` into little-endian words.
pub fn words(bytes: &[u8]) -> Vec<u64> {
    assert_eq!(bytes.len() % 8, 0);
    bytes
        .chunks(8)
        .map(|word| u64::from_le_bytes(word.try_into().unwrap()))
        .collect()
}

impl Stream {
    /// Reads a stream up to its end record, and checks that taken = recorded + lost.
    pub fn parse(bytes: &[u8]) -> Self {
        let words = words(bytes.strip_prefix(b"OXSTRM\0\x02").expect("no magic"));
        let mut this = Self::default();
        let mut symbols = BTreeMap::<u64, (u64, String)>::new();
        let (mut cpu, mut task) = (None, None::<&[u64]>);
        let mut rest = &words[..];
        while let Some(&head) = rest.first() {
            let (kind, detail) = (head as u8, head >> 24);
            let record;
            (record, rest) = rest.split_at((head >> 8) as usize & 0xffff);
            let body = &record[1..];
            match kind {
                4 => (cpu, task) = (Some(detail), None),
                5 => task = Some(body),
                6 => {
                    let task = task.expect("a sample has no task");
                    let (kernel, user) = body[1..].split_at((detail >> 16) as usize & 0xfff);
                    let (user, attachments) = user.split_at((detail >> 28) as usize);
                    assert!(kernel.len() + user.len() > 0, "a sample has no frame");
                    let symbol = |&address: &u64| {
                        let symbol = symbols.range(..=address).next_back();
                        let (_, (_, name)) = symbol
                            .filter(|(_, (end, _))| address < *end)
                            .expect("no symbol");
                        (address, name.clone())
                    };
                    this.samples.push(Sample {
                        time: body[0],
                        cpu: cpu.expect("a sample has no CPU"),
                        event: detail as u8,
                        end: (detail >> 8) as u8,
                        pid: task[0] as u32,
                        tid: (task[0] >> 32) as u32,
                        thread_name: name(&task[4..6]),
                        process_name: name(&task[6..8]),
                        kernel: kernel.iter().map(symbol).collect(),
                        user: user.iter().map(|&word| this.frame(word)).collect(),
                        attachments: attachments.to_vec(),
                    });
                    continue;
                }
                7 => assert!(
                    this.cookies.insert(detail, text(&body[6..]).0).is_none(),
                    "cookie reused"
                ),
                8 => {
                    let (start, end) = (body[0], body[0] + body[1]);
                    while let Some((&old, _)) = symbols
                        .range(..end)
                        .next_back()
                        .filter(|(_, old)| old.0 > start)
                    {
                        symbols.remove(&old);
                    }
                    let (name, module) = text(&body[2..]);
                    let module = text(module).0;
                    symbols.insert(
                        start,
                        (
                            end,
                            if module.is_empty() {
                                name
                            } else {
                                format!("{name} [{module}]")
                            },
                        ),
                    );
                }
                13 => *this.lost.entry(detail).or_default() += body[1],
                15 => (this.taken, this.idle) = (body[1], body[2]),
                _ => {}
            }
            this.others.push((kind, detail, body.to_vec()));
        }
        assert_eq!(
            this.others.last().map(|record| record.0),
            Some(15),
            "no end"
        );
        let lost: u64 = this.lost.values().sum();
        assert_eq!(
            this.taken,
            this.samples.len() as u64 + lost,
            "lost: {:?}",
            this.lost
        );
        this
    }

    fn frame(&self, word: u64) -> Frame {
        let offset = word & ((1 << 40) - 1);
        match (word >> 62, (word >> 40) & 0x7f_ffff) {
            (0, _) => Frame::Anonymous(word),
            (1, _) => Frame::Unknown(word & !(1 << 62)),
            (_, 1 | 2) => Frame::File("[vdso]".into(), offset),
            (_, cookie) => Frame::File(
                self.cookies.get(&cookie).expect("undefined cookie").clone(),
                offset,
            ),
        }
    }

    /// Asserts that exactly one timer, with this `period`, sampled `process` on `cpu`.
    ///
    /// A timer expires once in each period, at any moment of it, and its interrupt may come in the
    /// next. So if four samples lie within one period, a second timer was running.
    #[track_caller]
    pub fn assert_one_timer(&self, process: &str, cpu: u64, period: u64) {
        let samples = self.samples.iter();
        let samples = samples.filter(|it| it.process_name == process && it.cpu == cpu);
        let times: Vec<_> = samples.map(|sample| sample.time).collect();
        assert!(times.len() >= 100, "{process} on CPU {cpu}: {times:?}");
        let crowded = times.windows(4).find(|it| it[3] - it[0] < period);
        assert_eq!(crowded, None, "{process} on CPU {cpu}");
    }

    /// The samples lost to the cause with this number.
    pub fn lost_to(&self, cause: u64) -> u64 {
        self.lost.get(&cause).copied().unwrap_or(0)
    }
}
