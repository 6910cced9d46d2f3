// SPDX-License-Identifier: MIT OR Apache-2.0

//! The few JVMTI functions that the agent calls, behind safe wrappers that check each result.

use std::ffi::{CStr, c_char, c_void};
use std::{fmt, mem, ptr, slice};

const VERSION_1_0: i32 = 0x3001_0000;
/// The position of `GetEnv` in the invocation interface, counted from 1.
const GET_ENV: usize = 7;
/// `JVMTI_CMLR_INLINE_INFO`.
const INLINE_INFO: i32 = 2;

/// A `JavaVM *` or a `jvmtiEnv *`: it points to a pointer to a table of functions.
pub type Interface = *const *const *const c_void;

/// The name of a JVMTI function that failed, and its error code.
#[derive(Debug)]
pub struct Error(&'static str, i32);

impl Error {
    pub fn code(&self) -> i32 {
        self.1
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed with JVMTI error {}", self.0, self.1)
    }
}

impl std::error::Error for Error {}

/// Calls the function at `$position` in the table of `$this`, counted from 1 as in the
/// specification.
///
/// The caller's `unsafe` block must make sure that `$this` is valid, and that the position and the
/// argument types are those that the specification gives for `$name`.
macro_rules! call {
    ($this:expr, $name:literal = $position:expr $(, $argument:expr => $type:ty)*) => {{
        type Function = unsafe extern "C" fn(Interface $(, $type)*) -> i32;
        let function = mem::transmute::<*const c_void, Function>(*(*$this).add($position - 1));
        match function($this $(, $argument)*) {
            0 => Ok(()),
            code => Err(Error($name, code)),
        }
    }};
}

/// The events that the agent asks for.
#[derive(Clone, Copy)]
pub enum Event {
    VmInit = 50,
    MethodLoad = 68,
    MethodUnload = 69,
    DynamicCode = 70,
}

/// The bits of `jvmtiCapabilities` that the agent asks for.
#[derive(Clone, Copy)]
pub enum Capability {
    SourceFileName = 11,
    LineNumbers = 12,
    MethodLoadEvents = 27,
}

/// `jvmtiEventCallbacks`, as far as the last event in [`Event`].
#[repr(C)]
pub struct Callbacks {
    pub vm_init: extern "C" fn(Env, *const c_void, *const c_void),
    pub unused: [usize; 17],
    pub method_load:
        unsafe extern "C" fn(Env, Method, i32, *const u8, i32, *const MapEntry, *const CompileInfo),
    pub method_unload: extern "C" fn(Env, Method, *const u8),
    pub dynamic_code: unsafe extern "C" fn(Env, *const c_char, *const u8, i32),
}

const _: () = assert!(size_of::<Callbacks>() == (70 - 50 + 1) * size_of::<usize>());

/// A `jmethodID`. Only the JVM makes these, and it returns an error for one whose class has been
/// unloaded.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Method(*const c_void);

/// A `jclass`, valid until the callback returns.
#[derive(Clone, Copy)]
pub struct Class(*const c_void);

/// `jvmtiAddrLocationMap`.
#[repr(C)]
pub struct MapEntry {
    pub address: usize,
    pub bytecode: i64,
}

/// `jvmtiLineNumberEntry`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Line {
    pub bytecode: i64,
    pub number: i32,
}

/// The head of a record in HotSpot's list of further facts about a compiled method.
#[repr(C)]
pub struct CompileInfo {
    kind: i32,
    major_version: i32,
    minor_version: i32,
    next: *const CompileInfo,
}

#[repr(C)]
struct InlineRecord {
    head: CompileInfo,
    count: i32,
    stacks: *const InlineStack,
}

/// `PCStackInfo`: the methods that were active in the code that ends at `end`.
#[repr(C)]
pub struct InlineStack {
    pub end: usize,
    depth: i32,
    methods: *const Method,
    bytecodes: *const i32,
}

impl InlineStack {
    /// Each method with its bytecode index, from the outermost inwards.
    pub fn frames(&self) -> impl Iterator<Item = (Method, i64)> {
        // SAFETY: Only the JVM makes an `InlineStack`. It gives each two arrays of `depth` items,
        // which live as long as the stack does.
        let (methods, bytecodes) = unsafe {
            (
                array(self.methods, self.depth),
                array(self.bytecodes, self.depth),
            )
        };
        let frames = methods.iter().zip(bytecodes).rev();
        frames.map(|(&method, &bytecode)| (method, bytecode.into()))
    }
}

/// The inline stacks in a list, in the order of their addresses.
///
/// # Safety
///
/// `info` is the `compile_info` of a callback that outlives `'a`.
pub unsafe fn inline_stacks<'a>(mut info: *const CompileInfo) -> &'a [InlineStack] {
    // SAFETY: Each link is null or points to a record that begins with a `CompileInfo`.
    while let Some(head) = unsafe { info.as_ref() } {
        if head.kind == INLINE_INFO && head.major_version == 1 {
            // SAFETY: The kind and version say that the record is an `InlineRecord`, whose `count`
            // stacks live as long as the callback.
            return unsafe {
                let record = &*info.cast::<InlineRecord>();
                array(record.stacks, record.count)
            };
        }
        info = head.next;
    }
    &[]
}

/// A slice of one of the JVM's arrays. A null pointer or a negative count gives an empty slice.
///
/// # Safety
///
/// `first` is null, or points to `count` items that outlive `'a`.
pub unsafe fn array<'a, T>(first: *const T, count: i32) -> &'a [T] {
    match usize::try_from(count) {
        // SAFETY: `first` is not null, so the caller promises `count` items that outlive `'a`.
        Ok(count) if !first.is_null() => unsafe { slice::from_raw_parts(first, count) },
        _ => &[],
    }
}

/// A copy of a string in the JVM's modified UTF-8.
///
/// # Safety
///
/// `text` is null or ends with a NUL.
pub unsafe fn copy_text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: `text` is not null, so the caller promises that it ends with a NUL.
    let bytes = unsafe { CStr::from_ptr(text) }.to_bytes();
    let text = cesu8::from_java_cesu8(bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes));
    text.replace('\0', "\\0")
}

/// A JVMTI environment: one connection to the JVM, with its own capabilities and callbacks.
///
/// # Invariants
///
/// The pointer came from the JVM. The agent never disposes of an environment, so the pointer stays
/// valid.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Env(Interface);

impl Env {
    /// Makes a new environment.
    ///
    /// # Safety
    ///
    /// `vm` is a `JavaVM *`.
    pub unsafe fn new(vm: Interface) -> Result<Self, Error> {
        let mut env = ptr::null();
        // SAFETY: The caller promises a valid `vm`. `GetEnv` has this signature in the JNI
        // specification, and writes one pointer to `env`.
        unsafe { call!(vm, "GetEnv" = GET_ENV, &mut env => *mut Interface, VERSION_1_0 => i32) }?;
        // INVARIANT: The call succeeded.
        Ok(Self(env))
    }

    /// A number that no other environment has.
    pub fn id(self) -> usize {
        self.0.addr()
    }

    pub fn add_capability(self, capability: Capability) -> Result<(), Error> {
        let bits = 1u128 << capability as u32;
        // SAFETY: The environment is valid by the invariant. `jvmtiCapabilities` is 128 one-bit
        // fields with the first of them lowest, just as in `bits`.
        unsafe { call!(self.0, "AddCapabilities" = 142, &bits => *const u128) }
    }

    pub fn set_callbacks(self, callbacks: &Callbacks) -> Result<(), Error> {
        let size = size_of::<Callbacks>() as i32;
        // SAFETY: The environment is valid by the invariant. The JVM copies `size` bytes, which is
        // the whole of `callbacks`.
        unsafe {
            call!(self.0, "SetEventCallbacks" = 122, callbacks => *const Callbacks, size => i32)
        }
    }

    /// Switches the callbacks for `event` on or off, in all threads.
    pub fn notify(self, event: Event, enable: bool) -> Result<(), Error> {
        type Variadic = unsafe extern "C" fn(Interface, i32, i32, *const c_void, ...) -> i32;
        // SAFETY: The environment is valid by the invariant, and its second function is
        // `SetEventNotificationMode`, which has this type. A null thread means every thread.
        let code = unsafe {
            let function = mem::transmute::<*const c_void, Variadic>(*(*self.0).add(1));
            function(self.0, enable.into(), event as i32, ptr::null())
        };
        match code {
            0 => Ok(()),
            code => Err(Error("SetEventNotificationMode", code)),
        }
    }

    /// Sends `event` for all the code that exists already.
    pub fn replay(self, event: Event) -> Result<(), Error> {
        // SAFETY: The environment is valid by the invariant, and the call takes no pointer.
        unsafe { call!(self.0, "GenerateEvents" = 123, event as i32 => i32) }
    }

    /// A method's name and descriptor.
    pub fn method_name(self, method: Method) -> Result<(String, String), Error> {
        let (mut name, mut descriptor) = (ptr::null(), ptr::null());
        // SAFETY: The environment is valid by the invariant. On success the JVM has allocated both
        // strings for the caller to free. The generic signature may be null.
        unsafe {
            call!(self.0, "GetMethodName" = 64, method => Method, &mut name => *mut *const c_char,
                &mut descriptor => *mut *const c_char, ptr::null_mut() => *mut *const c_char)?;
            Ok((self.take_text(name)?, self.take_text(descriptor)?))
        }
    }

    pub fn class_of(self, method: Method) -> Result<Class, Error> {
        let mut class = ptr::null();
        // SAFETY: The environment is valid by the invariant, the JVM checks `method`, and the call
        // writes one pointer to `class`.
        unsafe {
            call!(self.0, "GetMethodDeclaringClass" = 65, method => Method,
                &mut class => *mut *const c_void)
        }?;
        Ok(Class(class))
    }

    pub fn class_signature(self, class: Class) -> Result<String, Error> {
        let mut signature = ptr::null();
        // SAFETY: The environment is valid by the invariant, and `class` is valid during the
        // callback. On success the JVM has allocated the signature for the caller to free.
        unsafe {
            call!(self.0, "GetClassSignature" = 48, class.0 => *const c_void,
                &mut signature => *mut *const c_char, ptr::null_mut() => *mut *const c_char)?;
            self.take_text(signature)
        }
    }

    pub fn source_file(self, class: Class) -> Result<String, Error> {
        let mut name = ptr::null();
        // SAFETY: The environment is valid by the invariant, and `class` is valid during the
        // callback. On success the JVM has allocated the name for the caller to free.
        unsafe {
            call!(self.0, "GetSourceFileName" = 50, class.0 => *const c_void,
                &mut name => *mut *const c_char)?;
            self.take_text(name)
        }
    }

    /// A method's lines, in no particular order.
    pub fn lines(self, method: Method) -> Result<Vec<Line>, Error> {
        let (mut count, mut table) = (0, ptr::null());
        // SAFETY: The environment is valid by the invariant. On success the JVM has allocated a
        // table of `count` entries, which is copied before it is freed.
        unsafe {
            call!(self.0, "GetLineNumberTable" = 70, method => Method, &mut count => *mut i32,
                &mut table => *mut *const Line)?;
            let lines = array(table, count).to_vec();
            self.free(table.cast()).map(|()| lines)
        }
    }

    /// Copies a string that the JVM has returned, and frees the original.
    ///
    /// # Safety
    ///
    /// `text` is a string that this environment allocated, and is not used again.
    unsafe fn take_text(self, text: *const c_char) -> Result<String, Error> {
        // SAFETY: The caller promises a string from this environment, which ends with a NUL. It is
        // copied before it is freed.
        unsafe {
            let copy = copy_text(text);
            self.free(text.cast()).map(|()| copy)
        }
    }

    /// Gives memory back to the JVM.
    ///
    /// # Safety
    ///
    /// This environment allocated `memory`, which is not used again.
    unsafe fn free(self, memory: *const c_void) -> Result<(), Error> {
        // SAFETY: The environment is valid by the invariant, and the caller promises that it
        // allocated `memory` and that nothing uses that again.
        unsafe { call!(self.0, "Deallocate" = 47, memory => *const c_void) }
    }
}
