// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decides whether a process is a HotSpot JVM that will take SIGQUIT as a request to attach.
//!
//! Any other process may exit on that signal, and a JVM whose attach mechanism is off prints all its
//! threads among the program's output. `/proc` shows that a signal has a handler, but not whose. So
//! the signal is sent only if the JDK's own launcher runs the JVM: a program that embeds a JVM may
//! have installed a handler of its own.

use anyhow::{Result, ensure};
use oxprof_host::maps;
use oxprof_host::path::{locate_inside, path_of};
use oxprof_host::process::ProcDir;
use oxprof_profile::ByteSlice;
use std::fs::{self, File};
use std::io::Read;

const DISABLED: &str = "-XX:+DisableAttachMechanism";
/// The marks, in a command line or an environment, of options that may be read from a file.
const OPTION_FILES: [&str; 4] = [
    "\0@",
    "JDK_JAVA_OPTIONS=",
    "-XX:Flags=",
    "-XX:VMOptionsFile=",
];
/// HotSpot limits its file of counters to this size.
const MAX_COUNTER_BYTES: u64 = 2 << 20;

/// Returns whether `process` has a thread called `name`. The kernel keeps 15 bytes of a name.
pub fn has_thread(process: &ProcDir, name: &str) -> bool {
    let threads = process
        .locate("task")
        .and_then(|it| fs::read_dir(path_of(&it)));
    threads.into_iter().flatten().flatten().any(|thread| {
        let comm = process.read(&format!(
            "task/{}/comm",
            thread.file_name().to_string_lossy()
        ));
        comm.trim_ascii_end() == name.as_bytes()
    })
}

/// Returns whether the program is one of a JDK's launchers, such as `java`. A launcher lies in
/// `bin`, and maps `libjli.so` from at most two folders down in the `lib` beside that.
pub fn is_launcher(process: &ProcDir, maps: &[u8]) -> bool {
    let program = process
        .locate("exe")
        .and_then(|it| fs::read_link(path_of(&it)));
    let lib = program
        .ok()
        .and_then(|it| Some(it.parent()?.with_file_name("lib")));
    maps::parse(maps)
        .filter_map(|it| it.path.to_path().ok()?.strip_prefix(lib.as_ref()?).ok())
        .any(|path| path.ends_with("libjli.so") && path.iter().count() <= 3)
}

/// Refuses a JVM whose `maps` or `options` show at once that it cannot be attached to.
pub fn check(maps: &[u8], options: &[u8]) -> Result<()> {
    ensure!(!maps.contains_str("/libj9vm"), "it is not HotSpot");
    ensure!(!options.contains_str(DISABLED), "it runs with {DISABLED}");
    Ok(())
}

/// Returns whether SIGQUIT may be sent now, or an error if it never may.
///
/// HotSpot's handler passes the signal to the thread `Signal Dispatcher`. A JVM that is starting
/// does not have that thread yet, and one that runs with `-Xrs` never has.
pub fn takes_signal(process: &ProcDir) -> Result<bool> {
    let maps = process.read("maps");
    ensure!(
        is_launcher(process, &maps),
        "it is embedded in a program that SIGQUIT might end"
    );
    if !has_thread(process, "Signal Dispatch") {
        return Ok(false);
    }
    if let Some(is_enabled) = is_attach_enabled(process) {
        ensure!(is_enabled, "it runs with {DISABLED}");
    } else {
        let options = [process.read("environ"), process.read("cmdline")].concat();
        let has_file = OPTION_FILES.iter().any(|it| options.contains_str(it));
        ensure!(!has_file, "a file of its options may hold {DISABLED}");
    }
    Ok(true)
}

/// Reads the JVM's own statement of whether it can be attached to, from the counters that it shares
/// for `jstat`. Returns `None` if it shares none, as with `-XX:-UsePerfData`.
fn is_attach_enabled(process: &ProcDir) -> Option<bool> {
    let maps = process.read("maps");
    let mapping = maps::parse(&maps).find(|it| it.path.contains_str("/hsperfdata_"))?;
    let file = locate_inside(process.locate("root").ok()?, mapping.path.to_path().ok()?).ok()?;
    file.metadata().ok().filter(|it| it.is_file())?;
    let mut counters = Vec::new();
    let file = File::open(path_of(&file)).ok()?;
    file.take(MAX_COUNTER_BYTES)
        .read_to_end(&mut counters)
        .ok()?;
    // The value is a string of digits, of which the first stands for the attach mechanism.
    let (_, value) = counters.split_once_str("sun.rt.jvmCapabilities\0")?;
    Some(*value.iter().find(|&&byte| byte != 0)? == b'1')
}
