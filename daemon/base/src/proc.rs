//! What `/proc` says of the host's memory, and of a process's memory and CPU time.

use std::fs;
use std::path::Path;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostMemory {
    pub total: u64,
    pub available: u64,
    /// In files in RAM.
    pub shared: u64,
}

impl HostMemory {
    /// The least that the host and each cgroup around the daemon allow.
    pub fn read() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    pub fn in_use(self) -> u64 {
        self.total.saturating_sub(self.available)
    }

    fn under(root: &Path) -> Option<Self> {
        let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
        let info = read(&root.join("proc/meminfo"));
        let mut memory = Self {
            total: field(&info, "MemTotal:")? << 10,
            available: field(&info, "MemAvailable:")? << 10,
            shared: field(&info, "Shmem:")? << 10,
        };
        let groups = read(&root.join("proc/self/cgroup"));
        let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
        for group in Path::new(own).ancestors().map(|group| root.join("sys/fs/cgroup").join(group)) {
            let number = |file| read(&group.join(file)).trim().parse::<u64>().ok();
            let Some(limit) = number("memory.max") else { continue };
            let stat = read(&group.join("memory.stat"));
            let cache: u64 =
                ["active_file", "inactive_file"].iter().filter_map(|name| field(&stat, name)).sum();
            let used = number("memory.current").unwrap_or(0).saturating_sub(cache);
            memory.total = memory.total.min(limit);
            memory.available = memory.available.min(limit.saturating_sub(used));
        }
        Some(memory)
    }
}

/// The memory that the host cannot reclaim from a process.
#[derive(Clone, Copy, Default)]
pub struct ProcessMemory {
    pub private: u64,
    /// What it has mapped of files in RAM.
    pub shared: u64,
}

impl ProcessMemory {
    pub fn total(self) -> u64 {
        self.private + self.shared
    }

    pub fn of(pid: u32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        Some(Self { private: field(&status, "RssAnon:")? << 10, shared: field(&status, "RssShmem:")? << 10 })
    }
}

/// The memory that a process has mapped, with each shared page divided among those that map it.
pub fn proportional_bytes(pid: u32) -> Option<u64> {
    Some(field(&fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?, "Pss:")? << 10)
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// Of all the threads that a process has had, in its guest and out of it: fields 14 and 15 in proc_pid_stat(5).
pub fn cpu_millis(pid: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let ticks: u64 = fields.map(|field| field.parse::<u64>().ok()).sum::<Option<_>>()?;
    Some(ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second())
}

/// The time that a process's threads with this prefix to their names have run or been ready to.
/// Every kernel with KVM keeps these figures.
pub fn demanded_time(pid: u32, prefix: &str) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let read = |thread: &fs::DirEntry, file| fs::read_to_string(thread.path().join(file)).unwrap_or_default();
    let nanos = threads.filter(|thread| read(thread, "comm").starts_with(prefix)).map(|thread| {
        read(&thread, "schedstat").split(' ').take(2).filter_map(|word| word.parse::<u64>().ok()).sum::<u64>()
    });
    Duration::from_nanos(nanos.sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_counts_and_its_cache_is_available() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("proc/meminfo", "MemTotal:  1000 kB\nMemFree:  1 kB\nMemAvailable:  600 kB\nShmem:  2 kB\n");
        assert_eq!(
            HostMemory::under(root.path()),
            Some(HostMemory { total: 1_024_000, available: 614_400, shared: 2048 })
        );
        write("proc/self/cgroup", "0::/a/b\n");
        write("sys/fs/cgroup/a/b/memory.max", "max\n");
        write("sys/fs/cgroup/a/memory.max", "5000\n");
        write("sys/fs/cgroup/a/memory.current", "4000\n");
        write("sys/fs/cgroup/a/memory.stat", "shmem 2000\ninactive_file 300\nactive_file 200\n");
        assert_eq!(
            HostMemory::under(root.path()),
            Some(HostMemory { total: 5000, available: 1500, shared: 2048 })
        );
    }
}
