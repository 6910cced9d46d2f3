// SPDX-License-Identifier: MIT OR Apache-2.0

//! Every way into the library: the exported names, its constructor and its destructor.

use crate::thread::Local;
use crate::{arch, notices, process, thread, unloading};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The first two arguments of a noticed call, and its caller's stack pointer.
pub struct Noticed {
    pub arguments: [usize; 2],
    pub sp: usize,
}

/// A function that we stand in front of.
pub struct Real {
    /// Ended by a NUL.
    name: &'static str,
    address: AtomicUsize,
}

impl Real {
    const fn new(name: &'static str) -> Self {
        Self {
            name,
            address: AtomicUsize::new(0),
        }
    }

    /// The constructor asks first, because `dlsym` is not safe in a signal handler.
    fn address(&self) -> usize {
        if self.address.load(Relaxed) == 0 {
            let name = self.name.as_ptr().cast();
            // SAFETY: The name ends with a NUL.
            let address = Local::unobserved(|| unsafe { libc::dlsym(libc::RTLD_NEXT, name) });
            self.address.store(address as usize, Relaxed);
        }
        self.address.load(Relaxed)
    }
}

/// What to do before a real function runs.
pub struct Notice {
    real: Real,
    action: unsafe fn(Noticed),
}

/// Runs a notice's action, and returns the address of its real function.
///
/// # Safety
///
/// The arguments are valid for that function.
pub unsafe extern "C-unwind" fn notice(
    first: usize,
    second: usize,
    sp: usize,
    notice: &Notice,
) -> usize {
    // SAFETY: `exports.rs` pairs each function with an action that needs no more than it does.
    unsafe {
        (notice.action)(Noticed {
            arguments: [first, second],
            sp,
        })
    };
    notice.real.address()
}

macro_rules! export {
    (hook, $name:ident, $action:path) => {
        pub const REAL: Option<&Real> = None;
        arch::entry!(hook, $name, $action);
    };
    (notice, $name:ident, $action:path) => {
        pub static REAL: Option<&Real> = Some(&NOTICE.real);
        static NOTICE: Notice = Notice {
            real: Real::new(concat!(stringify!($name), "\0")),
            action: $action,
        };
        arch::entry!(notice, $name, NOTICE);
    };
}

macro_rules! exports {
    ($($name:ident: $kind:ident($action:path),)*) => {
        $(
            #[allow(non_snake_case)]
            mod $name {
                use super::*;

                export!($kind, $name, $action);

                /// The placeholder whose name `build.rs` moves.
                #[unsafe(no_mangle)]
                extern "C" fn $name() {}
            }
        )*

        fn find_real_functions() {
            for real in [$($name::REAL,)* Some(&DLCLOSE)].into_iter().flatten() {
                real.address();
            }
        }
    };
}

include!("exports.rs");

static DLCLOSE: Real = Real::new("dlclose\0");

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dlclose(handle: *mut c_void) -> c_int {
    type Dlclose = unsafe extern "C-unwind" fn(*mut c_void) -> c_int;
    // SAFETY: It is libc's `dlclose`, given what we were given.
    unloading::during(|| unsafe {
        std::mem::transmute::<usize, Dlclose>(DLCLOSE.address())(handle)
    })
}

/// What the unwinder calls for each of our frames; `build.rs` puts it in the place of Rust's own,
/// which aborts unless the frame is left at a call. No destructor runs: `notices.rs` frees the lanes.
#[unsafe(no_mangle)]
extern "C" fn __wrap_rust_eh_personality() -> c_int {
    const URC_CONTINUE_UNWIND: c_int = 8;
    URC_CONTINUE_UNWIND
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        find_real_functions();
        thread::exit_key();
        Local::unobserved(process::prepare);
    }
    construct
};

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn destruct() {
        notices::program_ends(Noticed {
            arguments: [0; 2],
            sp: crate::sys::stack_pointer(),
        });
    }
    destruct
};
