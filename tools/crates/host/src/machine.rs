// SPDX-License-Identifier: MIT OR Apache-2.0

//! What `/proc` and `/sys` say about the machine as a whole.

use bstr::ByteSlice;
use oxprof_abi::RuntimeAddress;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;

/// The inode number of the initial PID namespace, which is part of the kernel's interface.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// The first processor's entry in `/proc/cpuinfo`.
pub struct Processor(Vec<String>);

impl Processor {
    /// Reads the first entry alone, because the whole file is slow to read on a large machine.
    pub fn first() -> Self {
        let file = File::open("/proc/cpuinfo").into_iter();
        let lines = file.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
        Self(lines.take_while(|line| !line.is_empty()).collect())
    }

    fn field(&self, name: &str) -> Option<&str> {
        let mut fields = self.0.iter().filter_map(|line| line.split_once(':'));
        Some(fields.find(|(key, _)| key.trim() == name)?.1.trim())
    }

    /// The processor as `vendor,family,model`. It is empty on an architecture without these fields.
    pub fn identity(&self) -> String {
        let parts = ["vendor_id", "cpu family", "model"].map(|name| self.field(name));
        let parts: Option<Vec<_>> = parts.into_iter().collect();
        parts.unwrap_or_default().join(",")
    }

    /// The processor's greatest clock rate, or 2 GHz if the machine does not say.
    pub fn hertz(&self) -> u64 {
        let kilohertz = number("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq");
        let megahertz = || self.field("cpu MHz")?.parse::<f64>().ok();
        let hertz = kilohertz.map(|rate| rate.saturating_mul(1000));
        let hertz = hertz.or_else(|| Some((megahertz()? * 1e6) as u64));
        hertz.filter(|&rate| rate > 0).unwrap_or(2_000_000_000)
    }
}

/// Reads a file that holds one decimal number, as many in `/sys` do.
pub fn number(path: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// How many CPUs are online.
pub fn cpus() -> u64 {
    // SAFETY: `sysconf` takes a number and has no preconditions.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as u64
}

/// The bytes of memory that the kernel manages.
pub fn memory() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram.saturating_mul(info.mem_unit.into())
}

/// The kernel's limits on the interrupts of hardware counters.
#[derive(Clone, Copy)]
pub struct SampleLimit {
    /// How many a CPU may take in a second.
    pub hertz: u64,
    /// The nanoseconds that they may take on average. Beyond that, the kernel lowers `hertz`. It is `None`
    /// if that has been turned off.
    pub time: Option<u64>,
}

impl SampleLimit {
    /// Reads the limits, which are those of a default kernel if they cannot be read.
    pub fn now() -> Self {
        let hertz = number("/proc/sys/kernel/perf_event_max_sample_rate").unwrap_or(100_000);
        let percent = number("/proc/sys/kernel/perf_cpu_time_max_percent").unwrap_or(25);
        let time = (1..100)
            .contains(&percent)
            .then(|| 10_000_000 * percent / hertz.max(1));
        Self { hertz, time }
    }
}

/// Whether KVM lends the hardware counters to its guests. It cannot start such a guest while an event counts
/// in guests, nor can such an event be opened while it has one.
pub fn has_mediated_pmu() -> bool {
    ["intel", "amd"].iter().any(|vendor| {
        let value = fs::read(format!(
            "/sys/module/kvm_{vendor}/parameters/enable_mediated_pmu"
        ));
        value.is_ok_and(|value| value.starts_with(b"Y"))
    })
}

/// Whether a CPU that this process may use would be idle, were it not for the caller. That is judged by
/// the tasks that want to run at this moment on the whole machine.
pub fn has_spare_cpu() -> bool {
    let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let running = load.split([' ', '/']).nth(3).and_then(|it| it.parse().ok());
    let allowed = rustix::thread::sched_getaffinity(None).map_or(1, |it| it.count());
    running.is_none_or(|running: u32| running <= allowed)
}

/// A file system in this process's namespace.
struct Mount {
    device: u64,
    point: Vec<u8>,
    is_tmpfs: bool,
}

fn mounts() -> Vec<Mount> {
    let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let mount = |line: &[u8]| {
        let mut fields = line.split_str(" ");
        let (major, minor) = fields.nth(2)?.to_str().ok()?.split_once(':')?;
        Some(Mount {
            device: rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
            point: fields.nth(1)?.to_vec(),
            is_tmpfs: line.contains_str(" - tmpfs "),
        })
    };
    ByteSlice::lines(&table[..]).filter_map(mount).collect()
}

/// The devices of the file systems that are mounted in this process's namespace.
pub fn mounted_devices() -> Vec<u64> {
    mounts().iter().map(|mount| mount.device).collect()
}

/// Those of [`mounted_devices`] that have a tmpfs.
pub fn tmpfs_devices() -> Vec<u64> {
    let mounts = mounts().into_iter().filter(|mount| mount.is_tmpfs);
    mounts.map(|mount| mount.device).collect()
}

/// The device of the file system that holds `/usr`.
pub fn system_device() -> Option<u64> {
    let mounts = mounts();
    let at = |path: &[u8]| mounts.iter().rfind(|mount| mount.point == path);
    at(b"/usr").or(at(b"/")).map(|mount| mount.device)
}

/// The machine's name.
pub fn host_name() -> Vec<u8> {
    rustix::system::uname().nodename().to_bytes().to_vec()
}

/// Where the kernel module `name` is loaded, by `/proc/modules`. The kernel shows the address as 0
/// to a user who may not know it.
pub fn module_address(name: &str) -> Option<RuntimeAddress> {
    let modules = fs::read_to_string("/proc/modules").ok()?;
    let mut lines = modules.lines();
    let line = lines.find(|line| line.split(' ').next() == Some(name))?;
    let digits = line.split(' ').nth(5)?.strip_prefix("0x")?;
    u64::from_str_radix(digits, 16).ok().map(RuntimeAddress)
}

/// Whether this process is in the initial PID namespace, whose process IDs the driver uses.
pub fn in_initial_pid_namespace() -> bool {
    fs::metadata("/proc/self/ns/pid").map_or(true, |it| it.ino() == INITIAL_PID_NAMESPACE)
}

/// Whether the kernel's lockdown is in this mode. In `integrity` the kernel loads only signed
/// modules, and in `confidentiality` it forbids profiling as well.
pub fn is_locked_down(mode: &str) -> bool {
    let modes = fs::read_to_string("/sys/kernel/security/lockdown");
    modes.is_ok_and(|modes| modes.contains(&format!("[{mode}]")))
}
