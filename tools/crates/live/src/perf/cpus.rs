// SPDX-License-Identifier: MIT OR Apache-2.0

//! The machine's CPUs, and the PMU that counts on each.

use oxprof_host::cpus::CpuList;
use std::fs;
use std::path::Path;

/// The CPUs that are `present` or `online`, as `state` says.
pub fn listed(state: &str) -> Vec<u32> {
    CpuList::that_are(state).0.into_iter().collect()
}

/// The PMUs of a processor that has several kinds of core. Each counts only on its own CPUs.
pub struct HybridPmus(Vec<(u32, CpuList)>);

impl HybridPmus {
    /// Reads a directory like `/sys/bus/event_source/devices`. Only the PMUs of cores have a file
    /// `cpus`.
    pub fn read(devices: &Path) -> Self {
        let entries = fs::read_dir(devices).into_iter().flatten().flatten();
        let pmus = entries.filter_map(|entry| {
            let cpus =
                Some(CpuList::read(&entry.path().join("cpus"))).filter(|it| !it.0.is_empty())?;
            let kind = fs::read_to_string(entry.path().join("type")).ok()?;
            Some((kind.trim().parse().ok()?, cpus))
        });
        Self(pmus.collect())
    }

    /// The type of the PMU of `cpu`, or `None` if all cores are alike.
    pub fn of(&self, cpu: u32) -> Option<u32> {
        let pmu = self.0.iter().find(|pmu| pmu.1.0.contains(&cpu))?;
        (self.0.len() > 1).then_some(pmu.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_core_has_its_pmu() {
        let devices = tempfile::tempdir().unwrap();
        let add = |name: &str, file, kind, cpus| {
            let pmu = devices.path().join(name);
            fs::create_dir(&pmu).unwrap();
            fs::write(pmu.join("type"), kind).unwrap();
            fs::write(pmu.join(file), cpus).unwrap();
            let pmus = HybridPmus::read(devices.path());
            [0, 9, 12].map(|cpu| pmus.of(cpu))
        };
        add("uncore_imc", "cpumask", "20\n", "0\n");
        assert_eq!(add("cpu_core", "cpus", "4\n", "0-7,9\n"), [None; 3]);
        let hybrid = add("cpu_atom", "cpus", "10\n", "8,10-15\n");
        assert_eq!(hybrid, [Some(4), Some(4), Some(10)]);
    }
}
