// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The numbers that locate code or stand for a user. Each has a type of its own, so that one cannot
//! be passed for another.

/// The number by which a stream refers to one version of one file.
///
/// The driver hands cookies out in rising order, and never reuses one while the stream is open. A
/// file that is rewritten or replaced gets a new cookie, so a cookie and a [`FileOffset`] identify
/// an instruction even after the process has exited. A cookie is not a kernel address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cookie(pub u32);

impl Cookie {
    /// Stands for no file.
    pub const NONE: Self = Self(0);
    /// The vDSO. No record defines this cookie.
    pub const VDSO: Self = Self(1);
    /// The vDSO of a 32-bit task. No record defines this cookie.
    pub const VDSO32: Self = Self(2);
    /// The first cookie that stands for a file.
    pub const FIRST: Self = Self(16);
    /// The last cookie that stands for a file. The driver uses the numbers above it internally.
    pub const LAST: Self = Self(Self::MAX.0 - 48);
    /// The greatest cookie that a [`Frame`](super::Frame) has room for.
    pub const MAX: Self = Self((1 << 23) - 1);
}

/// A position in a file, in bytes from its start.
///
/// Unlike a [`RuntimeAddress`], it is the same in every process that maps the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileOffset(pub u64);

/// A virtual address in a running process or in the kernel.
///
/// It identifies code only together with a process and a time, because mappings come and go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuntimeAddress(pub u64);

impl RuntimeAddress {
    /// The kernel frame that stands for all code of a virtual machine's guest. No kernel has code there.
    pub const GUEST: Self = Self(0xffff_ffff_ffff_f000);
}

/// A user and a group, by their IDs in the initial user namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct User {
    /// The user's ID.
    pub uid: u32,
    /// The group's ID.
    pub gid: u32,
}

impl User {
    /// The word `uid:gid`.
    pub const fn word(self) -> u64 {
        super::pair(self.uid, self.gid)
    }

    /// The inverse of [`Self::word`].
    pub const fn of(word: u64) -> Self {
        Self {
            uid: word as u32,
            gid: (word >> 32) as u32,
        }
    }
}
