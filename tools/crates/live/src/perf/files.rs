// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gives each version of each mapped file a cookie, as the driver does.
//!
//! The driver knows a file's version at the moment of a sample. Here it must be proved afterwards. A
//! mapping shows what its file holds at any time, so a sample was in the present contents if the file
//! is the one that was mapped, and was last changed before the sample.

use super::inbox::Inbox;
use super::locate::{Claim, Found, LOCATE, Lead, Version};
use super::output::{Output, Outputs};
use super::writers::Writers;
use super::{Pending, Waited};
use crate::CookieFiles;
use oxprof_abi::{Cookie, User, cookie};
use oxprof_helper::{Pool, Strand, Strands, lock};
use oxprof_host::clock::{self, SECOND};
use oxprof_host::{machine, path};
use oxprof_stream::CookieRecord;
use rustc_hash::FxHashMap;
use rustix::time::{ClockId, clock_getres, clock_gettime};
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::sync::{Arc, Mutex};

/// How many cookies the files that one user's processes have mapped may have at a time.
const MAX_COOKIES: u32 = 1 << 18;
/// How many files may be searched for at once for one user.
const MAX_SEARCHES: usize = 4096;
/// How many files are remembered before those that no process maps any more are forgotten.
const MAX_REMEMBERED: usize = 1 << 16;

/// The least of the mount IDs that the kernel never reuses.
const FIRST_UNIQUE_MOUNT: u64 = 1 << 31;

/// The process through which a file can be reached.
pub struct Mapper {
    pub pid: u32,
    pub user: User,
    pub range: Range<u64>,
}

enum State {
    /// Nothing has been sampled in a mapping that is older than the run.
    Unsought,
    Sought(Receiver<Option<(File, Found)>>),
    Missing(Option<Cookie>),
    Open {
        file: Arc<File>,
        found: Found,
        /// The times for which the file is known to have had the contents of `found`.
        valid: Range<u64>,
        cookie: Option<Cookie>,
    },
}

/// A file that some process has mapped. It stays open for as long as a mapping refers to it.
pub struct MappedFile {
    claim: Claim,
    state: RefCell<State>,
    /// What to try if the process that mapped the file has exited before it is found.
    pub second_lead: Cell<Option<Lead>>,
}

impl MappedFile {
    /// The file's device and inode number.
    pub fn identity(&self) -> (u64, u64) {
        (self.claim.device, self.claim.inode)
    }

    pub fn is_open(&self) -> bool {
        matches!(*self.state.borrow(), State::Open { .. })
    }
}

/// The files of the cookies that the pipeline has not released. One that was not found has none.
#[derive(Default)]
pub struct LiveCookies {
    files: Mutex<FxHashMap<Cookie, (Arc<File>, Found)>>,
    writers: Mutex<Writers>,
    /// The cookies that the pipeline has asked to be forgotten, until [`MappedFiles`] has done so.
    retired: Mutex<Vec<Cookie>>,
}

impl LiveCookies {
    /// The present version of `file`, which has been `found` before.
    fn version(&self, file: &File, found: &Found) -> Version {
        // Root cannot look at a file on a user's FUSE mount.
        let mut version = Found::of(file).unwrap_or(*found).version;
        if found.is_tmpfs {
            version.closed = lock(&self.writers).closed(file);
        }
        version
    }

    fn opened(&self, (file, mut found): (File, Found)) -> State {
        if found.is_tmpfs {
            found.version = self.version(&file, &found);
        }
        State::Open {
            file: Arc::new(file),
            valid: settled(&found.version)..0,
            found,
            cookie: None,
        }
    }

    fn get(&self, cookie: Cookie) -> io::Result<(Arc<File>, Found)> {
        const GONE: &str = "it had been replaced, or its process had exited, before it could be \
                            opened; the driver names such files too";
        lock(&self.files)
            .get(&cookie)
            .cloned()
            .ok_or_else(|| io::Error::other(GONE))
    }
}

impl CookieFiles for LiveCookies {
    fn locate(&self, cookie: Cookie) -> io::Result<File> {
        self.get(cookie)?.0.try_clone()
    }

    fn check(&self, cookie: Cookie) -> io::Result<()> {
        let (file, sampled) = self.get(cookie)?;
        if !(sampled.version).same_contents(&self.version(&file, &sampled)) {
            return Err(io::Error::from_raw_os_error(libc::ESTALE));
        }
        Ok(())
    }

    fn release(&self, cookie: Cookie) {
        lock(&self.files).remove(&cookie);
    }

    fn forget(&self, cookies: &[Cookie]) -> io::Result<()> {
        lock(&self.retired).extend(cookies);
        Ok(())
    }

    fn takes_tables(&self) -> bool {
        false
    }
}

pub struct MappedFiles {
    pub live: Arc<LiveCookies>,
    mapped: FxHashMap<Claim, Weak<MappedFile>>,
    /// The cookie of each version of each file, by its mount. It outlasts the file's mappings, so that
    /// a program that runs many times is read once.
    cookies: FxHashMap<(Claim, u64, Version), Cookie>,
    next: Cookie,
    /// The cookies that are in use, each with the user who is charged for it.
    current: FxHashMap<Cookie, u32>,
    /// For each user, the cookies that are in use, and a count of the searches under way.
    used: FxHashMap<u32, (u32, Arc<()>)>,
    old_devices: Vec<u64>,
    old_tmpfs: Vec<u64>,
    root: File,
    strands: Strands,
    helpers: Arc<Pool>,
    inbox: Inbox,
}

impl MappedFiles {
    pub fn new(inbox: Inbox) -> io::Result<Self> {
        Ok(Self {
            live: Arc::default(),
            mapped: FxHashMap::default(),
            cookies: FxHashMap::default(),
            next: Cookie::FIRST,
            current: FxHashMap::default(),
            used: FxHashMap::default(),
            old_devices: machine::mounted_devices(),
            old_tmpfs: machine::tmpfs_devices(),
            root: path::locate(rustix::fs::CWD, "/")?,
            strands: Strands::default(),
            helpers: Arc::new(Pool::new(&LOCATE)),
            inbox,
        })
    }

    /// Stops using the cookies that the pipeline has retired, and frees what is known of files that are gone.
    pub fn forget_retired(&mut self) {
        let retired = std::mem::take(&mut *lock(&self.live.retired));
        if retired.is_empty() {
            return;
        }
        for user in retired.iter().filter_map(|it| self.current.remove(it)) {
            self.used.entry(user).and_modify(|used| used.0 -= 1);
        }
        self.cookies.retain(|_, it| self.current.contains_key(it));
        self.mapped.retain(|_, file| file.strong_count() > 0);
    }

    /// The file that a mapping names.
    pub fn get(&mut self, device: u64, inode: u64, path: &[u8]) -> Rc<MappedFile> {
        let claim = Claim {
            device,
            inode,
            path: path.strip_suffix(b" (deleted)").unwrap_or(path).into(),
            is_on_old_device: self.old_devices.contains(&device),
        };
        let known = self.mapped.get(&claim).and_then(Weak::upgrade);
        // Only a file that is open keeps its inode number from being given to another.
        let known = known.filter(|it| match &*it.state.borrow() {
            State::Open { file, found, .. } => found.version == self.live.version(file, found),
            _ => false,
        });
        known.unwrap_or_else(|| {
            if self.mapped.len() >= MAX_REMEMBERED {
                self.mapped.retain(|_, file| file.strong_count() > 0);
            }
            let file = Rc::new(MappedFile {
                claim,
                state: RefCell::new(State::Unsought),
                second_lead: Cell::new(None),
            });
            self.mapped.insert(file.claim.clone(), Rc::downgrade(&file));
            file
        })
    }

    /// Opens `file` if that needs no helper. Returns false if it has yet to be looked for.
    pub fn find_at_once(&self, file: &MappedFile) -> bool {
        let state = &mut *file.state.borrow_mut();
        if matches!(state, State::Unsought) {
            let Some((file, mut found)) = file.claim.find_at_once(&self.root) else {
                return false;
            };
            found.is_tmpfs = self.old_tmpfs.contains(&found.device);
            *state = self.live.opened((file, found));
        }
        true
    }

    /// Begins to look for `file`, unless that has been done.
    pub fn seek(&mut self, file: &MappedFile, mapper: &Mapper) {
        if !self.find_at_once(file) {
            let (pid, range) = (mapper.pid, mapper.range.clone());
            *file.state.borrow_mut() =
                self.search(&file.claim, Lead::Mapper { pid, range }, mapper.user);
        }
    }

    /// Has a helper of `user` follow `lead`.
    fn search(&mut self, claim: &Claim, lead: Lead, user: User) -> State {
        let search = Arc::clone(&self.used.entry(user.uid).or_default().1);
        if Arc::strong_count(&search) > MAX_SEARCHES {
            return State::Missing(None);
        }
        let (sender, receiver) = mpsc::channel();
        let (helpers, inbox) = (Arc::clone(&self.helpers), self.inbox.clone());
        let request = (claim.clone(), lead);
        let (account, resource) = (user.uid, claim.device);
        self.strands.run(Strand { account, resource }, move || {
            let reply = helpers.ask(user, |link| {
                link.send(&request)?;
                link.receive_with::<Option<Found>>()
            });
            let found = reply
                .ok()
                .and_then(|(found, file)| Some((File::from(file?), found?)));
            // A mount that is new may be unmounted as soon as the program has exited.
            let found = found.map(|(mut file, found)| {
                if !request.0.is_on_old_device {
                    file = path::on_private_mount(&file).unwrap_or(file);
                }
                (file, found)
            });
            drop((sender.send(found), search));
            inbox.ring();
        });
        State::Sought(receiver)
    }

    /// The cookie for a sample in `file` at `time`, or `None` if it is not known what the file held
    /// then. A new cookie is defined in `out`.
    pub fn cookie(
        &mut self,
        file: &MappedFile,
        mapper: &Mapper,
        time: u64,
        out: &mut Outputs,
    ) -> Waited<Option<Cookie>> {
        self.seek(file, mapper);
        let state = &mut *file.state.borrow_mut();
        while let State::Sought(reply) = state {
            *state = match reply.try_recv() {
                Err(TryRecvError::Empty) => return Err(Pending),
                Ok(Some(found)) => self.live.opened(found),
                _ => match file.second_lead.take() {
                    Some(lead) => self.search(&file.claim, lead, mapper.user),
                    None => State::Missing(None),
                },
            };
        }
        if let State::Open { cookie, .. } | State::Missing(cookie) = state {
            cookie.take_if(|it| !self.current.contains_key(it));
        }
        let claim = &file.claim;
        let (file, found, valid, cookie) = match state {
            State::Open {
                file,
                found,
                valid,
                cookie,
            } => (file, found, valid, cookie),
            State::Missing(cookie) => {
                *cookie = cookie.or_else(|| self.define(claim, None, mapper.user, out));
                return Ok(*cookie);
            }
            _ => return Ok(None),
        };
        if time >= valid.end {
            let checked = std::mem::replace(&mut valid.end, clock::now());
            let now = self.live.version(file, found);
            if !found.version.same_contents(&now) {
                // A time from before the previous check cannot be that of this change.
                let start = Some(settled(&now)).filter(|&it| it > checked);
                (valid.start, *cookie) = (start.unwrap_or_else(clock::now), None);
            }
            found.version = now;
        }
        if time < valid.start {
            return Ok(None);
        }
        if cookie.is_none() {
            let key = (claim.clone(), found.mount, found.version);
            *cookie = self.cookies.get(&key).copied().or_else(|| {
                let cookie = self.define(claim, Some(found), mapper.user, out)?;
                lock(&self.live.files).insert(cookie, (Arc::clone(file), *found));
                if self.cookies.len() >= MAX_REMEMBERED {
                    self.cookies.clear();
                }
                // The ID of a mount that was made during the run may be given to another.
                let is_lasting = claim.is_on_old_device || found.mount >= FIRST_UNIQUE_MOUNT;
                let is_watched = !found.is_tmpfs || found.version.closed.is_some();
                self.cookies
                    .extend((is_lasting && is_watched).then_some((key, cookie)));
                Some(cookie)
            });
        }
        Ok(*cookie)
    }

    fn define(
        &mut self,
        claim: &Claim,
        found: Option<&Found>,
        opener: User,
        out: &mut Outputs,
    ) -> Option<Cookie> {
        let used = &mut self.used.entry(opener.uid).or_default().0;
        if *used == MAX_COOKIES || self.next > Cookie::LAST {
            out.warn(
                "some frames are unknown, because their user has run code from too many files",
            );
            return None;
        }
        let cookie = self.next;
        (*used, self.next.0) = (*used + 1, cookie.0 + 1);
        self.current.insert(cookie, opener.uid);
        let is_deleted = found.is_none_or(|it| it.version.links == 0);
        let is_fuse = found.is_some_and(|it| it.is_fuse);
        let record = CookieRecord {
            cookie,
            flags: (u64::from(is_deleted) * cookie::DELETED) | (u64::from(is_fuse) * cookie::FUSE),
            device: claim.device,
            inode: claim.inode,
            stamp: found.map(|it| it.version.stamp).unwrap_or_default(),
            path: Default::default(),
            opener,
            owner: found.map_or(
                opener,
                |&Found {
                     owner: (uid, gid), ..
                 }| User { uid, gid },
            ),
        };
        out.push(Output::Cookie(record, claim.path.clone()));
        Some(cookie)
    }
}

/// A time by which the last write to a file was over, on the clock of the samples.
fn settled(version: &Version) -> u64 {
    let stamp = version.stamp;
    // Deleting a file advances its change time, and does not change its contents.
    let (seconds, nanoseconds) = match version.links {
        0 => (stamp.seconds, stamp.nanoseconds),
        _ => version.changed,
    };
    let count = |seconds: i64, nanoseconds: i64| {
        i128::from(seconds) * i128::from(SECOND) + i128::from(nanoseconds)
    };
    let (wall, now) = (clock_gettime(ClockId::Realtime), clock::now());
    let age = count(wall.tv_sec, wall.tv_nsec) - count(seconds, nanoseconds.into());
    // A file's times advance with the tick, and some file systems round them to two seconds.
    let error = match nanoseconds {
        0 => 2 * SECOND,
        _ => clock_getres(ClockId::RealtimeCoarse).tv_nsec as u64,
    };
    // A time in the future comes from another machine's clock, and says nothing.
    let stamped = u64::try_from(age).map_or(0, |age| (now + error).saturating_sub(age));
    stamped.max(version.closed.unwrap_or(0))
}
