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

/// A call that failed.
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

/// Calls the function that the specification gives this position, with these argument types.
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

/// A `jmethodID`. Only the JVM makes these, and it refuses one whose class is gone.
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
        // SAFETY: Only the JVM makes these, with two arrays of `depth` that live as long as it.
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
            // SAFETY: Its kind and version say that it has this layout.
            return unsafe {
                let record = &*info.cast::<InlineRecord>();
                array(record.stacks, record.count)
            };
        }
        info = head.next;
    }
    &[]
}

/// An array of the JVM's.
///
/// # Safety
///
/// `first` is null, or points to `count` items that outlive `'a`.
pub unsafe fn array<'a, T>(first: *const T, count: i32) -> &'a [T] {
    match usize::try_from(count) {
        // SAFETY: The caller's promise.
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
    // SAFETY: The caller's promise.
    let bytes = unsafe { CStr::from_ptr(text) }.to_bytes();
    let text = cesu8::from_java_cesu8(bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes));
    text.replace('\0', "\\0")
}

/// A JVMTI environment.
///
/// # Invariants
///
/// The pointer came from the JVM. The agent never disposes of one, so it stays valid.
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
        // SAFETY: The caller's promise, and the signature in the JNI specification.
        unsafe { call!(vm, "GetEnv" = GET_ENV, &mut env => *mut Interface, VERSION_1_0 => i32) }?;
        // INVARIANT: The call succeeded.
        Ok(Self(env))
    }

    /// Tells environments apart.
    pub fn id(self) -> usize {
        self.0.addr()
    }

    pub fn add_capability(self, capability: Capability) -> Result<(), Error> {
        let bits = 1u128 << capability as u32;
        // SAFETY: The invariant. The structure is 128 bit fields, the first of them lowest.
        unsafe { call!(self.0, "AddCapabilities" = 142, &bits => *const u128) }
    }

    pub fn set_callbacks(self, callbacks: &Callbacks) -> Result<(), Error> {
        let size = size_of::<Callbacks>() as i32;
        // SAFETY: The invariant. The JVM copies `size` bytes.
        unsafe {
            call!(self.0, "SetEventCallbacks" = 122, callbacks => *const Callbacks, size => i32)
        }
    }

    pub fn notify(self, event: Event, enable: bool) -> Result<(), Error> {
        type Variadic = unsafe extern "C" fn(Interface, i32, i32, *const c_void, ...) -> i32;
        // SAFETY: The invariant; this is function 2. A null thread means every thread.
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
        // SAFETY: The invariant.
        unsafe { call!(self.0, "GenerateEvents" = 123, event as i32 => i32) }
    }

    /// A method's name and descriptor.
    pub fn method_name(self, method: Method) -> Result<(String, String), Error> {
        let (mut name, mut descriptor) = (ptr::null(), ptr::null());
        // SAFETY: The invariant. On success both strings are ours to free.
        unsafe {
            call!(self.0, "GetMethodName" = 64, method => Method, &mut name => *mut *const c_char,
                &mut descriptor => *mut *const c_char, ptr::null_mut() => *mut *const c_char)?;
            Ok((self.take_text(name)?, self.take_text(descriptor)?))
        }
    }

    pub fn class_of(self, method: Method) -> Result<Class, Error> {
        let mut class = ptr::null();
        // SAFETY: The invariant.
        unsafe {
            call!(self.0, "GetMethodDeclaringClass" = 65, method => Method,
                &mut class => *mut *const c_void)
        }?;
        Ok(Class(class))
    }

    pub fn class_signature(self, class: Class) -> Result<String, Error> {
        let mut signature = ptr::null();
        // SAFETY: The invariant. On success the string is ours to free.
        unsafe {
            call!(self.0, "GetClassSignature" = 48, class.0 => *const c_void,
                &mut signature => *mut *const c_char, ptr::null_mut() => *mut *const c_char)?;
            self.take_text(signature)
        }
    }

    pub fn source_file(self, class: Class) -> Result<String, Error> {
        let mut name = ptr::null();
        // SAFETY: The invariant. On success the string is ours to free.
        unsafe {
            call!(self.0, "GetSourceFileName" = 50, class.0 => *const c_void,
                &mut name => *mut *const c_char)?;
            self.take_text(name)
        }
    }

    /// A method's lines, in no particular order.
    pub fn lines(self, method: Method) -> Result<Vec<Line>, Error> {
        let (mut count, mut table) = (0, ptr::null());
        // SAFETY: The invariant. On success the table has `count` entries and is ours to free.
        unsafe {
            call!(self.0, "GetLineNumberTable" = 70, method => Method, &mut count => *mut i32,
                &mut table => *mut *const Line)?;
            let lines = array(table, count).to_vec();
            self.free(table.cast()).map(|()| lines)
        }
    }

    /// # Safety
    ///
    /// `text` is a string that this environment allocated, and is not used again.
    unsafe fn take_text(self, text: *const c_char) -> Result<String, Error> {
        // SAFETY: The caller's promise.
        unsafe {
            let copy = copy_text(text);
            self.free(text.cast()).map(|()| copy)
        }
    }

    /// # Safety
    ///
    /// This environment allocated `memory`, which is not used again.
    unsafe fn free(self, memory: *const c_void) -> Result<(), Error> {
        // SAFETY: The invariant and the caller's promise.
        unsafe { call!(self.0, "Deallocate" = 47, memory => *const c_void) }
    }
}
