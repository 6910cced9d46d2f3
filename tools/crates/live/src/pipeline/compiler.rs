// SPDX-License-Identifier: MIT OR Apache-2.0

//! The thread that gives the producer its unwind tables, which it compiles or takes from the cache.

use crate::CookieFiles;
use oxprof_helper::{Job, Link, Pool, Rights, User};
use oxprof_profile::Cookie;
use oxprof_symbols::{Cache, Installed};
use oxprof_unwind::Rules;
use oxprof_unwind::rule::{Row, Rule, form};
use rustc_hash::FxHashSet;
use serde_bytes::{ByteBuf, Bytes};
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::Duration;

/// Keeps tables in the cache, and takes them from it. A request is the cache's directory, a file, and
/// the table to keep, if any. The reply is the cache's table if the request had none.
static TABLES: Job = Job {
    name: c"oxprof-cache",
    rights: Rights::OfUser,
    is_urgent: true,
    timeout: Duration::from_secs(5),
    serve: |link| {
        let mut cache = None;
        loop {
            let (root, file, table): (OsString, Installed, Option<ByteBuf>) = link.receive()?;
            let cache = cache.get_or_insert_with(|| Cache::at(root.as_ref()));
            let found = match table {
                Some(table) => cache.keep_table(&file, &table).and(None),
                None => cache.table(&file),
            };
            link.send(&found.map(ByteBuf::from))?;
        }
    },
};

/// Where the table of a cookie is to come from.
pub enum Order {
    /// The cache, if it has the table of this file.
    Recall(Installed),
    /// These rules. With a file, the table is also kept in the cache.
    Compile(Arc<Rules>, Option<Installed>),
    /// The cookie's file holds generated code.
    Generated,
    /// No table is wanted. The thread only does what its first orders would have to, and then replies.
    Prepare(Sender<()>),
}

/// The cache's directory and its owner.
pub type CachePlace = (PathBuf, User);

/// The channels to and from the thread, which ends with the run.
pub struct Compiler {
    orders: Sender<(Cookie, Order)>,
    failures: Receiver<io::Error>,
}

impl Compiler {
    /// The reference is weak so that a long compilation does not keep the producer busy after the run.
    pub fn start(producer: Weak<dyn CookieFiles>, cache: Option<CachePlace>) -> Self {
        let ((orders, queue), (errors, failures)) = (mpsc::channel(), mpsc::channel());
        let mut worker = Worker {
            producer,
            cache,
            helpers: Pool::new(&TABLES),
            recalled: FxHashSet::default(),
        };
        let thread = std::thread::Builder::new().name("oxprof-tables".into());
        // If the thread cannot be started, stacks simply go on being copied.
        let _ = thread.spawn(move || {
            for (cookie, order) in queue {
                if worker.producer.strong_count() == 0 {
                    return;
                }
                let _ = worker.serve(cookie, order).map_err(|it| errors.send(it));
            }
        });
        Self { orders, failures }
    }

    /// Gets the thread and its helper ready, and waits a moment for that.
    pub fn prepare(&self) {
        let (done, is_done) = mpsc::channel();
        self.order(Cookie::NONE, Order::Prepare(done));
        let _ = is_done.recv_timeout(Duration::from_millis(50));
    }

    pub fn order(&self, cookie: Cookie, order: Order) {
        let _ = self.orders.send((cookie, order));
    }

    /// Why a table could not be compiled or loaded, if that has happened.
    pub fn failure(&self) -> Option<io::Error> {
        self.failures.try_recv().ok()
    }
}

struct Worker {
    producer: Weak<dyn CookieFiles>,
    cache: Option<CachePlace>,
    helpers: Pool,
    /// The cookies whose tables have come from the cache.
    recalled: FxHashSet<Cookie>,
}

impl Worker {
    fn serve(&mut self, cookie: Cookie, order: Order) -> io::Result<()> {
        let (rows, file) = match order {
            _ if self.recalled.contains(&cookie) => return Ok(()),
            Order::Recall(file) => {
                // A table that the producer refuses is compiled afresh later.
                let table = self.ask_cache(&file, None);
                if table.is_some_and(|table| self.load(cookie, &table).is_ok()) {
                    self.recalled.insert(cookie);
                }
                return Ok(());
            }
            Order::Prepare(done) => {
                oxprof_unwind::prepare();
                self.ask_cache(&Installed::default(), None);
                let _ = done.send(());
                return Ok(());
            }
            Order::Compile(rules, file) => (rules.table(), file),
            Order::Generated => {
                let rule = Rule::bare(form::GENERATED);
                (Some(vec![Row { start: 0, rule }]), None)
            }
        };
        let rows = rows.ok_or(io::ErrorKind::FileTooLarge)?;
        let words = Vec::from_iter(rows.into_iter().map(|row| row.words()));
        let table = bytemuck::cast_slice(&words);
        self.load(cookie, table)?;
        file.map(|file| self.ask_cache(&file, Some(Bytes::new(table))));
        Ok(())
    }

    fn load(&self, cookie: Cookie, table: &[u8]) -> io::Result<()> {
        let producer = self.producer.upgrade();
        producer.map_or(Ok(()), |producer| producer.load_table(cookie, table))
    }

    /// Makes a request of [`TABLES`]. A cache whose helper fails or hangs is not used again.
    fn ask_cache(&mut self, file: &Installed, table: Option<&Bytes>) -> Option<ByteBuf> {
        let (root, owner) = self.cache.as_ref()?;
        let reply = self.helpers.ask(*owner, |link: &mut Link| {
            link.send(&(root.as_os_str(), file, table))?;
            link.receive()
        });
        reply.map_err(|_| self.cache = None).ok()?
    }
}
