// SPDX-License-Identifier: MIT OR Apache-2.0

//! The instructions that read the cycle clock and the counter registers.

pub use arch::*;

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;

    /// What the user must do before [`register`] is allowed.
    pub const ALLOW_READS: &str = "write 1 to /sys/bus/event_source/devices/cpu/rdpmc as root";
    /// The `config1` of an event that user space will read.
    pub const USER_READS: u64 = 0;

    /// Whether the system forbids reading registers although an event's page allows it. On x86-64
    /// the page always tells the truth.
    pub fn reads_are_forbidden() -> bool {
        false
    }

    /// The cycle clock, which runs at a fixed rate and is the same on all CPUs.
    #[inline(always)]
    pub fn ticks() -> u64 {
        // SAFETY: Every x86-64 processor has `rdtsc`, which touches no memory.
        unsafe { std::arch::x86_64::_rdtsc() }
    }

    /// Reads a counter register.
    ///
    /// # Safety
    ///
    /// The page of a mapped event has offered `number`.
    #[inline(always)]
    pub unsafe fn register(number: u32) -> u64 {
        let (low, high): (u64, u64);
        // SAFETY: The caller promises a mapped event that offers this register, and the kernel
        // allows `rdpmc` while such an event is mapped.
        unsafe {
            asm!("rdpmc", in("ecx") number, out("rax") low, out("rdx") high, options(nostack))
        };
        (high << 32) | low
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use std::arch::asm;

    /// What the user must do before [`register`] is allowed.
    pub const ALLOW_READS: &str = "run `sysctl kernel.perf_user_access=1` as root";
    /// The `config1` of an event that user space will read.
    pub const USER_READS: u64 = 1 << 1;

    /// Whether the system forbids reading registers although an event's page allows it.
    ///
    /// The page then never names a register. That looks just like an event that is waiting for its
    /// turn on the hardware, so the setting has to be read.
    pub fn reads_are_forbidden() -> bool {
        use rustix::fs::{Mode, OFlags, open};
        let mut setting = [0];
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = open(c"/proc/sys/kernel/perf_user_access", flags, Mode::empty());
        file.and_then(|file| rustix::io::read(file, &mut setting))
            .is_ok()
            && setting == *b"0"
    }

    /// The cycle clock, which runs at a fixed rate and is the same on all CPUs.
    #[inline(always)]
    pub fn ticks() -> u64 {
        let ticks;
        // SAFETY: Linux always lets user space read the virtual counter.
        unsafe { asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nostack)) };
        ticks
    }

    /// Reads a counter register.
    ///
    /// # Safety
    ///
    /// The page of a mapped event has offered `number`.
    #[inline(always)]
    pub unsafe fn register(number: u32) -> u64 {
        let value;
        // A register's number is part of the instruction that reads it.
        macro_rules! read {
            ($($n:literal)*) => {
                match number {
                    $($n => asm!(concat!("mrs {}, pmevcntr", $n, "_el0"), out(reg) value),)*
                    31 => asm!("mrs {}, pmccntr_el0", out(reg) value),
                    // PMICNTR_EL0, which older assemblers do not know by name.
                    _ => asm!("mrs {}, s3_3_c9_c4_0", out(reg) value),
                }
            };
        }
        // SAFETY: The caller promises a mapped event that offers this register, and the kernel lets
        // a task with such an event read it.
        unsafe {
            read!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30);
        }
        value
    }
}
