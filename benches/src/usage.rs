//! What processes have used, by the kernel's count.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use ramet_protocol::size::KIB;

use crate::host::{self, ticks};

/// Of some processes together, with all their threads. It includes the time that a guest ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessUsage {
    pub cpu: Duration,
    pub minor_faults: u64,
    pub major_faults: u64,
}

impl ProcessUsage {
    pub fn of(pids: &[u32]) -> Result<Self> {
        let mut total = Self::default();
        for pid in pids {
            let path = format!("/proc/{pid}/stat");
            let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
            total.add(&text).with_context(|| format!("cannot parse {path}"))?;
        }
        Ok(total)
    }

    /// The fields are numbered as in proc_pid_stat(5). The second is a name, which may hold anything.
    fn add(&mut self, stat: &str) -> Option<()> {
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        self.minor_faults += field(10)?;
        self.major_faults += field(12)?;
        self.cpu += ticks(field(14)? + field(15)?);
        Some(())
    }
}

/// The resident memory of a process and its descendants, without the files that they map.
pub fn memory_of_tree(pid: u32) -> Result<u64> {
    let status = format!("/proc/{pid}/status");
    // A process that has ended but was not reaped has neither.
    let kibibytes = ["RssAnon", "RssShmem"].iter().filter_map(|name| host::kibibytes(&status, name).ok());
    let mut total = kibibytes.sum::<u64>() * KIB;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        // The thread may have ended meanwhile.
        let children = fs::read_to_string(thread?.path().join("children")).unwrap_or_default();
        for child in children.split_whitespace() {
            total += memory_of_tree(child.parse()?)?;
        }
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_are_found_after_a_name_with_spaces_and_brackets() {
        let mut usage = ProcessUsage::default();
        usage.add("7 (a) b) S 1 7 7 0 -1 4194304 120 5 3 6 200 100 9 9 20 0").unwrap();
        assert_eq!(usage, ProcessUsage { cpu: ticks(300), minor_faults: 120, major_faults: 3 });
        assert_eq!(usage.add("7 (a) S 1"), None);
    }
}
