// SPDX-License-Identifier: MIT OR Apache-2.0

//! A JVMTI agent that writes the JVM's compiled code, and the end of it, to a jitdump file.
//!
//! `SESSION` is the only lock. It is held for one write, and never across a call into the JVM, so
//! it cannot take part in a deadlock with the JVM's own locks or hold up a safepoint.

mod backlog;
#[allow(dead_code, reason = "the reader knows more kinds of record")]
#[path = "../../crates/jit/src/format.rs"]
mod format;
mod jvmti;
mod names;
mod options;
mod output;
mod records;
mod source;

use backlog::Timing;
use jvmti::{Callbacks, Capability, CompileInfo, Env, Event, Interface, MapEntry, Method};
use options::Options;
use output::Output;
use records::Records;
use rustix::time::{ClockId, clock_gettime};
use source::Source;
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

/// From a start until the file is deleted. Each has its own environment, so that a callback left
/// over from one session cannot disturb the next.
struct Session {
    env: usize,
    output: Output,
    debug: bool,
}

static SESSION: Mutex<Option<Session>> = Mutex::new(None);
static LOADS: AtomicU64 = AtomicU64::new(0);

fn session() -> MutexGuard<'static, Option<Session>> {
    SESSION.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn tell(message: impl std::fmt::Display) {
    let line = format!("oxprof-jvmti: {message}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Runs what the JVM called, and tells the user of a failure. A panic must not reach the JVM.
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
        // SAFETY: The caller's promise.
        let options = Options::parse(&unsafe { jvmti::copy_text(text) })?;
        guarded(|| {
            // SAFETY: The caller's promise.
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
    // SAFETY: The caller's promise.
    let env = unsafe { Env::new(vm) };
    // The JVM listens before it has finished starting. oxprof asks again on seeing this code.
    if env
        .as_ref()
        .is_err_and(|error| error.code() == JNI_EDETACHED)
    {
        return JNI_EDETACHED;
    }
    guarded(|| {
        // SAFETY: The caller's promise.
        let options = Options::parse(&unsafe { jvmti::copy_text(text) })?;
        if let Some(env) = start(env?, &options)? {
            env.replay(Event::DynamicCode)?;
            env.replay(Event::MethodLoad)?;
        }
        Ok(())
    })
}

/// Begins a session in `env`, unless one is under way.
fn start(env: Env, options: &Options) -> Result<Option<Env>, Box<dyn Error>> {
    if session().as_ref().is_some_and(|old| old.output.is_wanted()) {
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
    *session() = Some(Session {
        env: env.id(),
        output,
        debug: options.debug,
    });
    for event in CODE_EVENTS {
        env.notify(event, true)?;
    }
    Ok(Some(env))
}

/// Writes one event, and returns whether `env`'s session goes on. `code` is a load's name and size.
fn report(
    env: Env,
    records: &Records,
    time: u64,
    address: u64,
    code: Option<(&str, usize)>,
) -> bool {
    let mut guard = session();
    let Some(session) = guard.as_mut().filter(|session| session.env == env.id()) else {
        return false;
    };
    if !session.output.write(records) {
        *guard = None;
        return false;
    }
    if let Some((name, size)) = code {
        session.output.write_map(address, size, name);
    }
    let debug = session.debug;
    drop(guard);
    match code {
        _ if !debug => {}
        Some((name, size)) => tell(format_args!("{time} load {address:#x} {size} {name:?}")),
        None => tell(format_args!("{time} unload {address:#x}")),
    }
    true
}

fn report_load(
    env: Env,
    timing: &Timing,
    name: &str,
    code: &[u8],
    source: Option<&Source>,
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

/// No load event is sent for a method that was compiled while the JVM started.
extern "C" fn vm_init(env: Env, _: *const c_void, _: *const c_void) {
    guarded(|| Ok(env.replay(Event::MethodLoad)?));
}

/// A move comes as an unload and a load.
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
        // SAFETY: The JVM keeps all three until the callback returns. It may patch the code
        // meanwhile; those bytes are only copied, and nothing depends on their values.
        let (code, map, stacks) = unsafe {
            (
                jvmti::array(address, size),
                jvmti::array(map, map_length),
                jvmti::inline_stacks(info),
            )
        };
        let range = address.addr()..address.addr() + code.len();
        // A method that can no longer be described still displaces what was at its address.
        let source = Source::new(env, method, range, stacks, map).ok();
        let name = source.as_ref().map_or("", |source| &source.methods[0].name);
        let name = if name.is_empty() { "[unknown]" } else { name };
        if !report_load(env, &timing, name, code, source.as_ref()) {
            // Here the JVM holds none of its locks, which is not so for dynamic code.
            for event in CODE_EVENTS {
                env.notify(event, false)?;
            }
        }
        Ok(())
    });
}

extern "C" fn method_unload(env: Env, _: Method, address: *const u8) {
    guarded(|| {
        let timing = Timing::begin();
        let (time, address) = (timing.reported, address.addr() as u64);
        let mut records = Records::default();
        report(env, records.unload(time, address), time, address, None);
        Ok(())
    });
}

/// The interpreter, stubs and adapters.
unsafe extern "C" fn dynamic_code(env: Env, name: *const c_char, address: *const u8, size: i32) {
    guarded(|| {
        let timing = Timing::begin();
        // SAFETY: As in `method_load`; the name ends with a NUL.
        let (name, code) = unsafe { (jvmti::copy_text(name), jvmti::array(address, size)) };
        if !code.is_empty() {
            report_load(env, &timing, &name, code, None);
        }
        Ok(())
    });
}
