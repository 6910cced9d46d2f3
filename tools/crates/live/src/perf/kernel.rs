// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names kernel code from `/proc/kallsyms`.
//!
//! The kernel's own code never changes. Modules and BPF programs come and go, and perf events report
//! only the latter. So a list names such code only from the time that it was read, and only for as
//! long as nothing is known to have changed. Then another list is read.

use super::inbox::Inbox;
use super::output::{Output, Outputs};
use super::{Pending, Waited};
use oxprof_host::clock::{self, SECOND};
use oxprof_host::machine;
use oxprof_perfdata::each_kernel_symbol;
use oxprof_profile::ByteSlice;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::DirEntryExt;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

/// The least time between two readings of the list, each of which takes a tenth of a second.
const RELOAD_PAUSE: u64 = 2 * SECOND;

struct Symbol {
    address: u64,
    /// The places in [`List::texts`] of its name, which is empty unless it is code, and its module.
    name: Range<u32>,
    module: Range<u32>,
    is_sent: bool,
}

/// The symbols in the order of their addresses.
#[derive(Default)]
struct List {
    symbols: Vec<Symbol>,
    texts: Vec<u8>,
    /// The kernel's own code.
    core: Range<u64>,
}

impl List {
    fn read() -> Self {
        let mut list = Self::default();
        let mut module = 0..0;
        each_kernel_symbol("/proc/kallsyms".as_ref(), |symbol| {
            match symbol.name {
                b"_stext" => list.core.start = symbol.address,
                b"_etext" => list.core.end = symbol.address,
                _ => {}
            }
            let label = symbol.module.trim_with(|c| c == '[' || c == ']');
            if list.text(&module) != label {
                module = list.add(label);
            }
            let name = list.add(if symbol.is_code { symbol.name } else { b"" });
            list.symbols.push(Symbol {
                address: symbol.address,
                name,
                module: module.clone(),
                is_sent: false,
            });
            // All addresses are 0 if this user may not know them.
            list.symbols.len() < 1000 || symbol.address != 0
        });
        // Of several names for one address, the last that is code counts.
        list.symbols
            .sort_by_key(|it| (it.address, !it.name.is_empty()));
        list
    }

    fn add(&mut self, text: &[u8]) -> Range<u32> {
        let start = self.texts.len() as u32;
        self.texts.extend(text);
        start..self.texts.len() as u32
    }

    fn text(&self, place: &Range<u32>) -> &[u8] {
        &self.texts[place.start as usize..place.end as usize]
    }

    /// The index of the symbol that holds `address`, and the symbol's size.
    fn find(&self, address: u64) -> Option<(usize, u64)> {
        let next = self.symbols.partition_point(|it| it.address <= address);
        let (symbol, after) = (&self.symbols[next.checked_sub(1)?], self.symbols.get(next)?);
        // The last symbol of a module has no known end.
        let is_bounded = self.text(&symbol.module) == self.text(&after.module);
        let is_outside = symbol.module.is_empty() && !self.core.contains(&address);
        (is_bounded && !is_outside).then_some((next - 1, after.address - symbol.address))
    }
}

/// Tells whether a module has been loaded or unloaded.
struct Modules {
    /// The kernel's count of device events, which each such step advances.
    events: Option<u64>,
    /// The inode number of each module's directory, which is new each time that it is loaded.
    directories: Vec<u64>,
}

impl Modules {
    fn now() -> Self {
        let events = machine::number("/sys/kernel/uevent_seqnum");
        let entries = fs::read_dir("/sys/module").into_iter().flatten().flatten();
        let directories = entries.map(|entry| entry.ino()).collect();
        Self {
            events,
            directories,
        }
    }

    fn are_unchanged(&mut self) -> bool {
        if self.events.is_some() && self.events == machine::number("/sys/kernel/uevent_seqnum") {
            return true;
        }
        let now = Self::now();
        let is_same = now.directories == self.directories;
        self.events = now.events.filter(|_| is_same);
        is_same
    }
}

pub struct KernelSymbols {
    list: Option<List>,
    /// The list that is being read.
    next: Option<Receiver<List>>,
    /// When the newest reading began, and the modules at that time.
    read_at: u64,
    modules: Modules,
    /// The modules are known to have been the same up to this time.
    checked: u64,
    /// Code has been loaded since `read_at`.
    is_stale: bool,
    /// Whether the loading of every BPF program is reported.
    sees_bpf: bool,
    inbox: Inbox,
}

impl KernelSymbols {
    /// Begins to read the list in the background. Call this before sampling begins.
    pub fn new(inbox: Inbox, sees_bpf: bool) -> Self {
        let mut this = Self {
            list: None,
            next: None,
            read_at: 0,
            modules: Modules::now(),
            checked: 0,
            is_stale: false,
            sees_bpf,
            inbox,
        };
        this.read();
        this
    }

    fn read(&mut self) {
        let (inbox, (sender, receiver)) = (self.inbox.clone(), mpsc::channel());
        (self.read_at, self.is_stale) = (clock::now(), false);
        let read = move || sender.send(List::read()).map(|()| inbox.ring());
        let thread = std::thread::Builder::new().name("oxprof-kallsyms".into());
        self.next = thread.spawn(read).ok().map(|_| receiver);
    }

    /// Waits for the first list. All samples wait behind one that needs it, and their files could be
    /// rewritten meanwhile.
    pub fn wait(&mut self, timeout: Duration) {
        self.list = self
            .next
            .as_ref()
            .and_then(|it| it.recv_timeout(timeout).ok());
        self.next.take_if(|_| self.list.is_some());
    }

    /// Notes that the kernel may have generated code at `time`.
    pub fn invalidate(&mut self, time: u64) {
        self.is_stale |= time >= self.read_at;
    }

    /// Whether the list is true of modules and generated code at `time`.
    fn is_current(&mut self, time: u64) -> bool {
        if time > self.checked {
            self.checked = clock::now();
            self.is_stale |= !self.modules.are_unchanged();
        }
        if self.is_stale && self.next.is_none() && time > self.read_at + RELOAD_PAUSE {
            self.modules = Modules::now();
            self.read();
        }
        !self.is_stale && time >= self.read_at
    }

    /// Defines in `out` the symbol that held `address` at `time`, or says that none is known. Returns
    /// whether that is a function that loads a new program.
    pub fn define(&mut self, address: u64, time: u64, out: &mut Outputs) -> Waited<bool> {
        if let Some(list) = self.next.as_ref().and_then(|next| next.try_recv().ok()) {
            (self.list, self.next) = (Some(list), None);
        }
        let is_core = self.list.as_ref().ok_or(Pending)?.core.contains(&address);
        let is_known = is_core || self.is_current(time);
        if is_known && !is_core && self.next.is_some() {
            return Err(Pending);
        }
        let list = self.list.as_mut().ok_or(Pending)?;
        let found = list.find(address).filter(|&(index, _)| {
            is_known && (self.sees_bpf || list.text(&list.symbols[index].module) != b"bpf")
        });
        let Some((index, size)) = found else {
            if list.core.is_empty() {
                out.warn("the kernel has no names, because its addresses are hidden; use sudo");
            }
            Self::undefine(address, out);
            return Ok(list.core.is_empty());
        };
        // Other code can be replaced in the reader's table meanwhile, and so is defined each time.
        let is_sent = std::mem::replace(&mut list.symbols[index].is_sent, is_core);
        let symbol = &list.symbols[index];
        let (name, module) = (list.text(&symbol.name), list.text(&symbol.module));
        if !is_sent {
            out.push(Output::Symbol(
                symbol.address,
                size,
                name.into(),
                module.into(),
            ));
        }
        Ok(name.contains_str("execve"))
    }

    /// Says in `out` that `address` has no name.
    pub fn undefine(address: u64, out: &mut Outputs) {
        out.push(Output::Symbol(address, 1, Vec::new(), Vec::new()));
    }
}
