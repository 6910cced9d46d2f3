// SPDX-License-Identifier: MIT OR Apache-2.0

//! Words the note on broken stacks, with the remedy that suits the cause and the language.

use crate::View;
use oxprof_profile::{CallGraph, FileId, FileKind, Origin, Profile, Runtime, StackEnd};
use oxprof_profile::{StackId, ThreadId};

/// What is said of stacks if there is nothing more exact to say.
pub const BROKEN: &str = "are broken";

/// Why some stacks are broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Breakage {
    end: StackEnd,
    /// The file of the outermost frame, if the remedy concerns that file.
    file: Option<FileId>,
    /// Whether the process is a JVM, or Node.
    is_java: bool,
    is_node: bool,
}

impl Breakage {
    /// The breakage of a `stack` of `thread`, whose walk gave `end`.
    pub fn of(profile: &Profile, thread: ThreadId, stack: StackId, end: StackEnd) -> Self {
        let process = &profile.processes[profile.threads[thread].process];
        let root = || profile.stacks.frames(stack).last();
        let root = (is_about_code(end) && end != StackEnd::Guessed).then(root);
        let runtime = is_about_code(end).then(|| Runtime::of_process(process));
        Self {
            end,
            file: root.flatten().map(|root| profile.locations[root].file),
            is_java: runtime == Some(Runtime::Java),
            is_node: runtime == Some(Runtime::Node),
        }
    }

    /// Returns the words that complete "N% of stacks ...", and the remedy.
    pub fn explain(&self, view: &View<'_>) -> (String, &'static str) {
        let (profile, about) = (view.profile, &view.profile.about);
        let kind = self.file.map(|file| profile.files[file].kind);
        let is_generated = matches!(kind, None | Some(FileKind::Anonymous | FileKind::Jit));
        let is_perf = about.origin == Origin::Perf;
        let lacks_driver = about.origin == Origin::PerfEvents;
        let what = match (self.end, self.file) {
            (StackEnd::DepthLimit, _) if about.call_graph == CallGraph::Branches => {
                "may lack their outer callers".into()
            }
            (StackEnd::DepthLimit, _) => "reach the depth limit".into(),
            (StackEnd::KernelUnwinder, _) => "break in the kernel".into(),
            (StackEnd::NoUserState, _) => "have no user part".into(),
            (StackEnd::Guessed, _) => "may skip callers".into(),
            (_, Some(file)) if about.call_graph == CallGraph::Table => {
                format!("break in {}", view.code.file_name(file))
            }
            _ if about.call_graph == CallGraph::Table => "are cut short".into(),
            _ => BROKEN.into(),
        };
        let remedy = match self.end {
            StackEnd::DepthLimit if about.call_graph == CallGraph::Branches => {
                "the processor keeps only the latest calls, so record with `oxprof record`"
            }
            StackEnd::DepthLimit if is_perf => "--bottom-up is still right",
            StackEnd::DepthLimit => "raise record's --depth; --bottom-up is still right",
            StackEnd::KernelUnwinder => "--bottom-up is still right",
            StackEnd::NoUserState if is_perf => {
                "their tasks were in exec or exit, or the kernel did not report that part"
            }
            StackEnd::NoUserState => "their tasks were in exec or exit",
            _ if about.call_graph != CallGraph::Table && is_perf => {
                "record with `oxprof record`, which needs no frame pointers"
            }
            _ if about.call_graph != CallGraph::Table => {
                "record with `oxprof record` and no --call-graph, which needs no frame pointers"
            }
            StackEnd::CopyExhausted if is_perf => {
                "perf copied too little of them, so give it --call-graph dwarf,65528"
            }
            StackEnd::Unreadable if is_perf => {
                "they go on in memory that perf could not copy, such as another stack"
            }
            StackEnd::CopyExhausted | StackEnd::Unreadable if lacks_driver => {
                "perf events copy at most 64 KiB of one stack; the driver has no such limit, and \
                 --bottom-up is still right"
            }
            StackEnd::CopyExhausted => {
                "that ends once the driver has its tables, so record for longer, or raise --buffer-size"
            }
            StackEnd::Unreadable => "their pages were swapped out",
            StackEnd::UnknownMapping => "their code was being mapped or unmapped",
            _ if is_perf && is_generated => "record with `oxprof record`, which knows JITs' frames",
            StackEnd::Guessed if lacks_driver && (self.is_java || self.is_node) => {
                "perf events do not show whether a JIT's function has its frame yet, and the driver does"
            }
            _ if self.is_node && (is_generated || self.end == StackEnd::NoRule) => {
                "V8 was entering or leaving a function, and no option changes that"
            }
            _ if self.is_java && is_generated => "run java with -XX:+PreserveFramePointer",
            _ if is_generated => {
                "have the JIT keep frame pointers, or write unwind records in a jitdump"
            }
            _ => self.file.map_or("", |file| file_remedy(profile, file)),
        };
        (what, remedy)
    }
}

/// Whether a walk that ends in this way has been stopped by the code that it was in.
fn is_about_code(end: StackEnd) -> bool {
    use StackEnd::{BadPointer, Guessed, Loop, NoRule, NotCode};
    matches!(end, NoRule | BadPointer | Loop | NotCode | Guessed)
}

/// The remedy for stacks that end in `file`, whose language the names of its functions show.
fn file_remedy(profile: &Profile, file: FileId) -> &'static str {
    let functions = profile.functions.rows().iter().filter(|it| it.file == file);
    let has = |test: fn(&[u8]) -> bool| functions.clone().any(|it| test(&it.name));
    let is_rust = |name: &[u8]| {
        // The older of Rust's manglings ends in `17h`, 16 digits of a hash and `E`.
        let hash = name.len().checked_sub(20).map(|at| &name[at..]);
        name.starts_with(b"_R") || hash.is_some_and(|it| it.starts_with(b"17h"))
    };
    if profile.files[file].kind != FileKind::Elf {
        "its code has no unwind rules there"
    } else if profile.files[file].deleted && profile.about.origin == Origin::Perf {
        "the file that ran cannot be identified, so give perf record --buildid-mmap"
    } else if functions.clone().next().is_none() && profile.about.origin == Origin::Perf {
        "its unwind rules are in the file that ran, so give --symbol-dir a directory that holds it"
    } else if functions.clone().next().is_none() && profile.files[file].build_id.is_empty() {
        "keep the file readable while it is recorded, and build it with unwind tables"
    } else if has(|name| name.starts_with(b"runtime.") || name.starts_with(b"main.")) {
        "Go's runtime was switching stacks or preempting there, and no option changes that"
    } else if has(is_rust) {
        "build it with -C force-unwind-tables=yes"
    } else {
        "build it with -fasynchronous-unwind-tables, and give its assembly .cfi directives"
    }
}
