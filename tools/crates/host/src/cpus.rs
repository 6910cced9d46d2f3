// SPDX-License-Identifier: MIT OR Apache-2.0

//! Lists of CPUs, such as `0-3,8`, as the kernel writes them and users type them.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

/// Linux supports no more CPUs than this.
const MAX_CPUS: u32 = 8192;

/// A set of CPUs, which is not empty if it has been parsed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuList(pub BTreeSet<u32>);

impl CpuList {
    /// The list in a file of sysfs. It is empty if there is none.
    pub fn read(path: &Path) -> Self {
        let text = std::fs::read_to_string(path).unwrap_or_default();
        text.parse().unwrap_or_default()
    }

    /// The CPUs that are `possible`, `present` or `online`, as `state` says.
    pub fn that_are(state: &str) -> Self {
        let listed = Self::read(&Path::new("/sys/devices/system/cpu").join(state));
        if listed.0.is_empty() {
            return Self((0..crate::machine::cpus() as u32).collect());
        }
        listed
    }
}

impl FromStr for CpuList {
    type Err = &'static str;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| {
            text.trim()
                .parse::<u32>()
                .ok()
                .filter(|&cpu| cpu < MAX_CPUS)
        };
        let mut cpus = BTreeSet::new();
        for part in list.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = number(first).zip(number(last)).filter(|it| it.0 <= it.1);
            let (first, last) = range.ok_or("give the numbers of CPUs, such as 0,2 or 4-7")?;
            cpus.extend(first..=last);
        }
        Ok(Self(cpus))
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus = Vec::from_iter(self.0.iter().copied());
        let ranges = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&Vec::from_iter(ranges).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_people_type_them_and_written_as_the_kernel_does() {
        let again = |text: &str| text.parse().map(|it: CpuList| it.to_string());
        assert_eq!(again("8, 0-2,3 ,5\n").unwrap(), "0-3,5,8");
        for wrong in ["", "1,", "3-1", "-1", "all", "0-4000000000"] {
            assert!(again(wrong).is_err(), "{wrong}");
        }
    }
}
