// SPDX-License-Identifier: MIT OR Apache-2.0

//! `liboxprof_jvmti.so`: a JVMTI agent that tells profilers where the JVM's compiled code is.
//!
//! The JVM loads the agent at its start ([`Agent_OnLoad`]) or when oxprof attaches to it later
//! ([`Agent_OnAttach`]). The JVM then calls the agent whenever it places or frees compiled code.
//! The agent appends each such event to a jitdump file, with the method's name, lines and inlined
//! calls. The crate `oxprof-jit` reads that file, and so can perf. Deleting the file stops the
//! agent.
//!
//! `AGENT` is the only lock. It is held for one write and never across a call into the JVM, so it
//! cannot deadlock with the JVM's own locks or hold up a safepoint.

mod backlog;
#[allow(dead_code, reason = "the reader knows more kinds of record")]
#[path = "../../crates/jit/src/format.rs"]
mod format;
mod jvmti;
mod lines;
mod names;
mod options;
mod output;
mod records;

use backlog::Timing;
use jvmti::{Callbacks, Capability, CompileInfo, Env, Event, Interface, MapEntry, Method};
use lines::LineTable;
use options::Options;
use output::Output;
use records::Records;
use rustix::time::{ClockId, clock_gettime};
use std::error::Error;
use std::ffi::{c_char, c_void};
use std::io::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

const JNI_OK: i32 = 0;
const JNI_ERR: i32 = -1;
const JNI_EDETACHED: i32 = -2;
const CODE_EVENTS: [Event; 3] = [Event::MethodUnload, Event::DynamicCode, Event::MethodLoad];

/// One run of the agent, which lasts from a start until the jitdump file is deleted.
///
/// oxprof may attach to the same JVM again later. Each run has its own JVMTI environment, so a
/// callback that is left over from one run can be told apart and cannot disturb the next.
struct Agent {
    /// The [`Env::id`] of the run's environment.
    env: usize,
    output: Output,
    debug: bool,
}

static AGENT: Mutex<Option<Agent>> = Mutex::new(None);
/// How many loads have been written, which gives each its unique index.
static LOADS: AtomicU64 = AtomicU64::new(0);

fn agent() -> MutexGuard<'static, Option<Agent>> {
    AGENT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The time on `CLOCK_MONOTONIC` in nanoseconds, which is the clock of the samples.
fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Writes one line to the JVM's standard error.
fn tell(message: impl std::fmt::Display) {
    let line = format!("oxprof-jvmti: {message}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Runs `work` for a call from the JVM, prints any error, and returns a JNI status. Panics are
/// caught, because unwinding into the JVM would abort it.
fn guarded(work: impl FnOnce() -> Result<(), Box<dyn Error>>) -> i32 {
    let work = AssertUnwindSafe(|| work().inspect_err(|error| tell(error)).is_ok());
    match panic::catch_unwind(work) {
        Ok(true) => JNI_OK,
        _ => JNI_ERR,
    }
}

/// Called for `-agentpath`. Only a mistake in the options keeps the JVM from starting.
///
/// # Safety
///
/// The arguments are as the JVMTI specification says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn Agent_OnLoad(vm: Interface, text: *const c_char, _: *mut c_void) -> i32 {
    guarded(|| {
        // SAFETY: The JVM passes the options as null or as a string that ends with a NUL.
        let text = unsafe { jvmti::copy_text(text) };
        // oxprof asks in this way whether a JVM can load the agent, and wants no more of that JVM.
        if text == "probe" {
            tell("loaded");
            // SAFETY: The call takes no pointer, and the JVM has begun nothing that needs cleaning up.
            unsafe { libc::_exit(0) };
        }
        let options = Options::parse(&text)?;
        guarded(|| {
            // SAFETY: The JVM passes its `JavaVM *` as the first argument of `Agent_OnLoad`.
            match start(unsafe { Env::new(vm) }?, &options)? {
                Some(env) => Ok(env.notify(Event::VmInit, true)?),
                None => Ok(()),
            }
        });
        Ok(())
    })
}

/// Called when the agent is loaded into a running JVM. Reports the code that exists already.
///
/// # Safety
///
/// The arguments are as the JVMTI specification says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn Agent_OnAttach(vm: Interface, text: *const c_char, _: *mut c_void) -> i32 {
    // SAFETY: The JVM passes its `JavaVM *` as the first argument of `Agent_OnAttach`.
    let env = unsafe { Env::new(vm) };
    // A JVM accepts an attach before it has finished starting. oxprof tries again when it gets this
    // status.
    if matches!(&env, Err(error) if error.code() == JNI_EDETACHED) {
        return JNI_EDETACHED;
    }
    guarded(|| {
        // SAFETY: The JVM passes the options as null or as a string that ends with a NUL.
        let options = Options::parse(&unsafe { jvmti::copy_text(text) })?;
        if let Some(env) = start(env?, &options)? {
            env.replay(Event::DynamicCode)?;
            env.replay(Event::MethodLoad)?;
        }
        Ok(())
    })
}

/// Begins a run in `env` and returns `env`, unless an earlier run is still under way.
fn start(env: Env, options: &Options) -> Result<Option<Env>, Box<dyn Error>> {
    if agent().as_ref().is_some_and(|old| old.output.is_wanted()) {
        return Ok(None);
    }
    env.add_capability(Capability::MethodLoadEvents)?;
    for capability in [Capability::SourceFileName, Capability::LineNumbers] {
        if let Err(error) = env.add_capability(capability) {
            tell(format_args!("{error}; there will be no source lines"));
        }
    }
    env.set_callbacks(&Callbacks {
        vm_init,
        unused: [0; 17],
        method_load,
        method_unload,
        dynamic_code,
    })?;
    let output = Output::create(options)
        .map_err(|error| format!("{error}; choose a writable directory with dir=PATH"))?;
    *agent() = Some(Agent {
        env: env.id(),
        output,
        debug: options.debug,
    });
    for event in CODE_EVENTS {
        env.notify(event, true)?;
    }
    Ok(Some(env))
}

/// Writes the records of one event, and returns whether the run of `env` goes on.
///
/// `code` is the name and the size of loaded code, or `None` for an unload.
fn report(
    env: Env,
    records: &Records,
    time: u64,
    address: u64,
    code: Option<(&str, usize)>,
) -> bool {
    let mut guard = agent();
    let Some(agent) = guard.as_mut().filter(|agent| agent.env == env.id()) else {
        return false;
    };
    if !agent.output.write(records) {
        *guard = None;
        return false;
    }
    if let Some((name, size)) = code {
        agent.output.write_map(address, size, name);
    }
    let debug = agent.debug;
    drop(guard);
    match code {
        _ if !debug => {}
        Some((name, size)) => tell(format_args!("{time} load {address:#x} {size} {name:?}")),
        None => tell(format_args!("{time} unload {address:#x}")),
    }
    true
}

/// Writes the records of newly placed `code`, and returns whether the run of `env` goes on.
fn report_load(
    env: Env,
    timing: &Timing,
    name: &str,
    code: &[u8],
    source: Option<&LineTable>,
) -> bool {
    let (time, address) = (timing.reported, code.as_ptr().addr() as u64);
    let mut records = Records::default();
    records.earliest(time, address, timing.earliest);
    if let Some(source) = source.filter(|source| !source.rows.is_empty()) {
        records.source(time, address, source);
    }
    let index = LOADS.fetch_add(1, Ordering::Relaxed);
    records.load(time, index, address, name, code);
    report(env, &records, time, address, Some((name, code.len())))
}

/// Called when the JVM has started. No load event is sent for a method that was compiled before
/// then, so this asks for those events.
extern "C" fn vm_init(env: Env, _: *const c_void, _: *const c_void) {
    guarded(|| Ok(env.replay(Event::MethodLoad)?));
}

/// Called when a method has been compiled. The JVM reports moved code as an unload and a load.
unsafe extern "C" fn method_load(
    env: Env,
    method: Method,
    size: i32,
    address: *const u8,
    map_length: i32,
    map: *const MapEntry,
    info: *const CompileInfo,
) {
    guarded(|| {
        let timing = Timing::begin();
        // SAFETY: The JVM keeps the code, the map and the compile information until the callback
        // returns. It may patch the code meanwhile, but those bytes are only copied, and nothing
        // depends on their values.
        let (code, map, stacks) = unsafe {
            (
                jvmti::array(address, size),
                jvmti::array(map, map_length),
                jvmti::inline_stacks(info),
            )
        };
        let range = address.addr()..address.addr() + code.len();
        // A method whose class is gone cannot be described. Its load is still reported, so that the
        // name of the code that was at this address before is not used for it.
        let source = LineTable::new(env, method, range, stacks, map).ok();
        let name = source.as_ref().map_or("", |source| &source.methods[0].name);
        let name = if name.is_empty() { "[unknown]" } else { name };
        if !report_load(env, &timing, name, code, source.as_ref()) {
            // The run is over. Events are switched off from this callback because the JVM holds
            // none of its locks here, whereas it may in `dynamic_code`.
            for event in CODE_EVENTS {
                env.notify(event, false)?;
            }
        }
        Ok(())
    });
}

/// Called when the compiled code at `address` has been freed.
extern "C" fn method_unload(env: Env, _: Method, address: *const u8) {
    guarded(|| {
        let timing = Timing::begin();
        let (time, address) = (timing.reported, address.addr() as u64);
        let mut records = Records::default();
        report(env, records.unload(time, address), time, address, None);
        Ok(())
    });
}

/// Called for code that is no method: the interpreter, stubs and adapters.
unsafe extern "C" fn dynamic_code(env: Env, name: *const c_char, address: *const u8, size: i32) {
    guarded(|| {
        let timing = Timing::begin();
        // SAFETY: The name ends with a NUL, and the JVM keeps the name and the `size` bytes of code
        // until the callback returns. The code may be patched meanwhile, but it is only copied.
        let (name, code) = unsafe { (jvmti::copy_text(name), jvmti::array(address, size)) };
        if !code.is_empty() {
            report_load(env, &timing, &name, code, None);
        }
        Ok(())
    });
}
