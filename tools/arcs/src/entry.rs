// SPDX-License-Identifier: MIT OR Apache-2.0

//! Every way into the library: the exported names, its constructor and its destructor.

use crate::arch::Arguments;
use crate::thread::Local;
use crate::{arch, gate, intercept, lifecycle, sandbox, sys, unloading};
use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A function of libc or libgcc that this library hides by exporting the same name.
///
/// The first field is the name, which ends with a NUL. The second is the function's address, or 0
/// until that has been looked up.
struct Real(&'static str, AtomicUsize);

impl Real {
    /// The address of the hidden function.
    ///
    /// `dlsym` is not safe in a signal handler, so the constructor looks up every function early.
    #[inline(always)]
    fn address(&self) -> usize {
        match self.1.load(Relaxed) {
            0 => self.look_up(),
            address => address,
        }
    }

    #[cold]
    fn look_up(&self) -> usize {
        // SAFETY: Every `Real` is made in this file, with a name that ends with a NUL.
        let find = || unsafe { libc::dlsym(libc::RTLD_NEXT, self.0.as_ptr().cast()) } as usize;
        let found = gate::pass().and_then(|_pass| Local::uncounted(find));
        let address = found.unwrap_or_else(find);
        self.1.store(address, Relaxed);
        address
    }
}

/// An intercepted function, and the action from [`intercept`] that runs before it.
struct Interception {
    real: Real,
    action: unsafe fn(&Arguments, usize),
}

/// Runs the action of an intercepted function, and returns the address of the real function.
///
/// The entry point in assembly calls this with the program's arguments and its stack
/// pointer, and then jumps to the result.
///
/// # Safety
///
/// `arguments` are valid for the real function.
unsafe extern "C-unwind" fn run_action(
    arguments: &Arguments,
    sp: usize,
    interception: &Interception,
) -> usize {
    // SAFETY: `exports.rs` pairs each function with an action that requires no more of the
    // arguments than the function does, and the caller promises that much.
    unsafe { (interception.action)(arguments, sp) };
    interception.real.address()
}

/// Defines the entry point of one line of `exports.rs`, and `REAL`, the function that it hides.
macro_rules! export {
    (hook, $name:ident, $action:path) => {
        pub(super) const REAL: Option<&Real> = None;
        arch::entry!(hook, $name, $action);
    };
    (intercept, $name:ident, $action:path) => {
        pub(super) static REAL: Option<&Real> = Some(&INTERCEPTION.real);
        static INTERCEPTION: Interception = Interception {
            real: Real(concat!(stringify!($name), "\0"), AtomicUsize::new(0)),
            action: $action,
        };
        arch::entry!(intercept, $name, INTERCEPTION, run_action);
    };
}

/// Expands the list in `exports.rs` into a module for each name, and `find_real_functions`.
macro_rules! exports {
    ($($name:ident: $kind:ident($action:path),)*) => {
        $(
            #[allow(non_snake_case)]
            mod $name {
                use super::*;

                export!($kind, $name, $action);

                /// Makes rustc export the name. `build.rs` points the name at the assembly.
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

static DLCLOSE: Real = Real("dlclose\0", AtomicUsize::new(0));

/// Wraps libc's `dlclose`. Unlike an interception, this has work to do after the real function too.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dlclose(handle: *mut c_void) -> c_int {
    type Dlclose = unsafe extern "C-unwind" fn(*mut c_void) -> c_int;
    // SAFETY: `DLCLOSE` finds libc's `dlclose`, which has this type. The program vouches for
    // `handle`.
    unloading::during(|| unsafe {
        std::mem::transmute::<usize, Dlclose>(DLCLOSE.address())(handle)
    })
}

/// The personality routine, which the unwinder calls for each of this library's stack frames.
///
/// A thread can be cancelled, and a signal handler can throw, at any instruction of a hook. Rust's
/// own routine aborts unless the frame is left at a call, so `build.rs` substitutes this one, which
/// lets the unwinder pass. No destructor runs, so [`intercept`] frees the lane that the hook held.
#[unsafe(no_mangle)]
extern "C" fn __wrap_rust_eh_personality() -> c_int {
    const URC_CONTINUE_UNWIND: c_int = 8;
    URC_CONTINUE_UNWIND
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, usize, *const *mut c_char) = construct;

/// The constructor, to which glibc passes the same arguments as to `main`.
unsafe extern "C" fn construct(_: c_int, _: usize, environment: *const *mut c_char) {
    // SAFETY: This is the constructor's own argument.
    unsafe { sandbox::find_preload_entry(environment) };
    find_real_functions();
    lifecycle::prepare();
}

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = destruct;

extern "C" fn destruct() {
    intercept::program_ends(&[0; 6], sys::stack_pointer());
}
