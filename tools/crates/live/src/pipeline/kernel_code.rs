// SPDX-License-Identifier: MIT OR Apache-2.0

//! Identifies the kernel and its modules, and copies the instructions of their costliest functions into the
//! profile, so that those can be annotated without any file.
//!
//! The instructions come from `/proc/kcore`, shortly after the samples. By then a module or a BPF program
//! may have gone, and its memory may hold other code. So a copy is kept only if its owner is found unchanged
//! after it has been read.

use oxprof_host::clock;
use oxprof_host::ending::Wait;
use oxprof_perfdata::each_kernel_symbol;
use oxprof_profile::{FileId, FileKind, Function, FunctionId, Profile, Sweep};
use oxprof_stream::Decoder;
use oxprof_symbols::{Elf, ElfAddress, loaded_build_id};
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::{self, Receiver};

/// A function is stored if it has this many samples of its own, and one in so many of the run's.
const LEAST_SAMPLES: u64 = 2;
const LEAST_SHARE: u64 = 1000;
/// A longer function is not copied.
const MAX_BYTES: u64 = 256 << 10;

/// What tells one loading of a module from the next.
struct Loading {
    /// The inode number of its directory in sysfs, or `None` once it is known to have been unloaded.
    inode: Option<u64>,
    /// When that was read.
    seen: u64,
}

#[derive(Default)]
struct Sampled {
    samples: u64,
    /// `None` until the function is read. It is empty if that has failed, or the code is in the profile.
    code: Option<Vec<u8>>,
}

/// The copies of BPF programs that are being checked, and the indices of those that pass.
struct Check(Vec<(FunctionId, Vec<u8>)>, Receiver<Vec<u64>>);

#[derive(Default)]
pub struct KernelCode {
    /// Whether instructions are copied at all.
    copies: bool,
    memory: OnceCell<Option<Elf>>,
    /// How many of the profile's functions have had their files identified.
    seen: usize,
    modules: FxHashMap<FileId, Loading>,
    functions: FxHashMap<FunctionId, Sampled>,
    checking: Option<Check>,
}

fn module_name(profile: &Profile, file: FileId) -> String {
    profile.files[file]
        .path
        .to_string()
        .trim_matches(['[', ']'])
        .into()
}

fn module_inode(name: &str) -> Option<u64> {
    Some(
        std::fs::metadata(format!("/sys/module/{name}/initstate"))
            .ok()?
            .ino(),
    )
}

impl KernelCode {
    pub fn new(copies: bool) -> Self {
        Self {
            copies,
            ..Self::default()
        }
    }

    /// Identifies the files that have new functions, and copies the functions that have enough samples.
    pub fn poll(&mut self, decoder: &mut Decoder) {
        let leaves = decoder.take_kernel_leaves();
        let profile = &mut decoder.profile;
        let first = std::mem::replace(&mut self.seen, profile.functions.len());
        let mut files = Vec::from_iter(profile.functions.rows()[first..].iter().map(|it| it.file));
        files.retain(|&file| profile.files[file].kind.is_kernel());
        files.sort_unstable();
        files.dedup();
        files
            .into_iter()
            .for_each(|file| self.identify(profile, file));

        let mut programs = Vec::new();
        for (id, count) in leaves.into_iter().filter(|_| self.copies) {
            let sampled = self.functions.entry(id).or_default();
            sampled.samples += count;
            let function = &profile.functions[id];
            let is_bpf = profile.files[function.file].path == "[bpf]";
            if sampled.samples < LEAST_SAMPLES
                || sampled.code.is_some()
                || (is_bpf && self.checking.is_some())
            {
                continue;
            }
            let mut code = read(&self.memory, function).unwrap_or_default();
            if is_bpf {
                programs.push((id, std::mem::take(&mut code)));
            } else if profile.files[function.file].kind == FileKind::Module {
                let inode = self.modules.get(&function.file).and_then(|it| it.inode);
                if inode.is_none() || inode != module_inode(&module_name(profile, function.file)) {
                    code.clear();
                }
            }
            sampled.code = Some(code);
        }
        self.collect_programs(None);
        if !programs.is_empty() {
            let functions = programs.iter().map(|it| profile.functions[it.0].clone());
            let passed = check_programs(functions.collect());
            self.checking = Some(Check(programs, passed));
        }
    }

    /// Gives `file` its build ID. A module that has been loaded from two builds gets none.
    fn identify(&mut self, profile: &mut Profile, file: FileId) {
        if profile.files[file].path == "[kernel]" && profile.files[file].build_id.is_empty() {
            profile.files[file].build_id = loaded_build_id(None).unwrap_or_default();
        }
        if profile.files[file].kind != FileKind::Module {
            return;
        }
        let name = module_name(profile, file);
        let (inode, build_id) = (module_inode(&name), loaded_build_id(Some(&name)));
        match self.modules.get(&file) {
            None => {
                profile.files[file].build_id = build_id.unwrap_or_default();
                self.modules.insert(
                    file,
                    Loading {
                        inode,
                        seen: clock::now(),
                    },
                );
            }
            Some(_) if build_id.is_some_and(|it| it != profile.files[file].build_id) => {
                self.doubt(profile, file)
            }
            Some(_) => {}
        }
    }

    /// Forgets which build of a module was sampled, and the code that has been copied from it.
    fn doubt(&mut self, profile: &mut Profile, file: FileId) {
        profile.files[file].build_id.clear();
        self.modules.insert(
            file,
            Loading {
                inode: None,
                seen: 0,
            },
        );
        let functions = &profile.functions;
        self.functions.retain(|&id, _| functions[id].file != file);
        profile.code.retain(|&id, _| functions[id].file != file);
    }

    /// The module `name` was loaded or unloaded at `time`.
    pub fn changed(&mut self, decoder: &mut Decoder, name: &[u8], time: u64) {
        self.poll(decoder);
        let profile = &mut decoder.profile;
        let is_named = |&file: &FileId| module_name(profile, file).as_bytes() == name;
        match self.modules.keys().copied().find(is_named) {
            // What was identified may have been a later build than the one that was sampled.
            Some(file) if self.modules[&file].seen > time => self.doubt(profile, file),
            Some(file) => self.identify(profile, file),
            None => {}
        }
    }

    fn collect_programs(&mut self, wait: Option<&Wait>) {
        let Some(Check(_, passed)) = &self.checking else {
            return;
        };
        let Some(passed) = passed.try_recv().ok().or_else(|| wait?.receive(passed)) else {
            return;
        };
        let programs = self.checking.take().into_iter().flat_map(|it| it.0);
        for (_, (id, code)) in (0..).zip(programs).filter(|it| passed.contains(&it.0)) {
            self.functions.entry(id).or_default().code = Some(code);
        }
    }

    /// Moves the code of the functions that have enough samples into the profile. With `wait`, this waits for
    /// the check of BPF programs.
    pub fn store(&mut self, profile: &mut Profile, wait: Option<&Wait>) {
        self.collect_programs(wait);
        let least = profile.counts.recorded / LEAST_SHARE;
        for (&id, sampled) in self.functions.iter_mut().filter(|it| it.1.samples >= least) {
            if let Some(code) = sampled.code.as_mut().filter(|it| !it.is_empty()) {
                profile.code.insert(id, std::mem::take(code));
            }
        }
    }

    /// The profile has been swept, right after a [`Self::poll`].
    pub fn renumber(&mut self, profile: &Profile, sweep: &Sweep) {
        self.seen = profile.functions.len();
        self.checking = None;
        let modules = self
            .modules
            .drain()
            .filter_map(|(id, it)| Some((sweep.files.new_id(id)?, it)));
        self.modules = modules.collect();
        let functions = self
            .functions
            .drain()
            .filter_map(|(id, it)| Some((sweep.functions.new_id(id)?, it)));
        self.functions = functions.collect();
    }
}

/// The bytes that are at the addresses of `function` now.
fn read(memory: &OnceCell<Option<Elf>>, function: &Function) -> Option<Vec<u8>> {
    let memory = memory.get_or_init(|| Elf::open("/proc/kcore".as_ref()).ok());
    let size = Some(function.size).filter(|&size| size <= MAX_BYTES)?;
    let code = memory
        .as_ref()?
        .read_loaded(ElfAddress(function.start), size);
    // The kernel gives zeros for memory that is not there.
    Some(code.ok()?.bytes).filter(|code| code.iter().any(|&byte| byte != 0))
}

/// Finds out in the background which of `programs` are still loaded, and gives their indices. A BPF program's
/// name holds a hash of its instructions.
fn check_programs(programs: Vec<Function>) -> Receiver<Vec<u64>> {
    let (sender, receiver) = mpsc::channel();
    let check = move || {
        let mut passed = Vec::new();
        each_kernel_symbol("/proc/kallsyms".as_ref(), |symbol| {
            let is_same = |it: &Function| it.start == symbol.address && it.name == symbol.name;
            passed.extend(programs.iter().position(is_same).map(|index| index as u64));
            true
        });
        sender.send(passed)
    };
    let _ = std::thread::Builder::new()
        .name("oxprof-kallsyms".into())
        .spawn(check);
    receiver
}
