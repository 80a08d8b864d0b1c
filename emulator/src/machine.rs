//! What the emulated machine takes from the real one: its size and the rate of its clock.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ramet_protocol::limits::{
    MAX_DEFAULT_EMULATOR_CPUS, MAX_DEFAULT_EMULATOR_MEMORY, MAX_EMULATOR_CPUS, MAX_EMULATOR_MEMORY,
    MIN_EMULATOR_MEMORY,
};
use ramet_protocol::size::{MIB, Size};

use crate::daemon::may_hold_old_kernels;
use crate::error::{Context, Error, Result};

const MEMORY_VARIABLE: &str = "RAMET_EMULATOR_MEMORY";
const CPUS_VARIABLE: &str = "RAMET_EMULATOR_CPUS";

/// How many of the emulated host's CPUs run guests. A daemon's host has a data directory.
pub fn cpus(home: Option<&Path>) -> Result<usize> {
    let wanted = env::var_os(CPUS_VARIABLE).filter(|value| !value.is_empty());
    let real = thread::available_parallelism().map_or(1, usize::from);
    let usable = if home.is_some_and(may_hold_old_kernels) { 1 } else { real };
    choose_cpus(wanted.as_ref().map(|value| value.to_string_lossy()).as_deref(), usable)
}

fn choose_cpus(wanted: Option<&str>, real: usize) -> Result<usize> {
    let Some(text) = wanted else { return Ok(real.min(MAX_DEFAULT_EMULATOR_CPUS)) };
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_EMULATOR_CPUS).contains(count));
    count.ok_or_else(|| {
        Error(format!("{CPUS_VARIABLE} is {text:?}, but an emulated host has 1 to {MAX_EMULATOR_CPUS} CPUs"))
    })
}

/// The emulated host's memory. The real host pays only for the part that is in use.
pub fn memory() -> Result<Size> {
    let wanted = env::var_os(MEMORY_VARIABLE).filter(|value| !value.is_empty());
    let system = rustix::system::sysinfo();
    let real = (system.totalram * u64::from(system.mem_unit)).min(cgroup_limit().unwrap_or(u64::MAX));
    choose_memory(wanted.as_ref().map(|value| value.to_string_lossy()).as_deref(), real)
}

fn choose_memory(wanted: Option<&str>, real: u64) -> Result<Size> {
    let size = match wanted {
        Some(text) => text.parse().cannot(format_args!("use {MEMORY_VARIABLE}"))?,
        None => Size(real / 4 * 3).clamp(MIN_EMULATOR_MEMORY, MAX_DEFAULT_EMULATOR_MEMORY),
    };
    if !(MIN_EMULATOR_MEMORY..=MAX_EMULATOR_MEMORY).contains(&size) {
        let range = format!("{MIN_EMULATOR_MEMORY} to {MAX_EMULATOR_MEMORY}");
        return Err(Error(format!("{MEMORY_VARIABLE} is {size}, but an emulated host has {range}")));
    }
    Ok(Size(size.0 / MIB * MIB))
}

/// The tightest `memory.max` from this process's cgroup up.
fn cgroup_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limit = |group| fs::read_to_string(Path::new("/sys/fs/cgroup").join(group).join("memory.max"));
    Path::new(group).ancestors().filter_map(|group| limit(group).ok()?.trim().parse().ok()).min()
}

/// The rate of the time-stamp counter, which QEMU passes through. A kernel that measures it against
/// emulated timers on a busy machine gets it wrong, and a saved guest needs the same rate again.
pub fn tsc_khz() -> u64 {
    let (first_ticks, first_time) = sample_tsc();
    thread::sleep(Duration::from_millis(30));
    let (ticks, time) = sample_tsc();
    (u128::from(ticks.wrapping_sub(first_ticks)) * 1_000_000 / (time - first_time).as_nanos()) as u64
}

/// The counter and the time at one moment: of several tries, the one least interrupted.
#[allow(unsafe_code)]
fn sample_tsc() -> (u64, Instant) {
    let sample = || {
        let before = Instant::now();
        // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
        let ticks = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), ticks, before)
    };
    let (_, ticks, time) = (0..32).fold(sample(), |best, _| best.min(sample()));
    (ticks, time)
}

#[cfg(test)]
mod tests {
    use ramet_protocol::size::GIB;

    use super::*;

    #[test]
    fn memory_follows_the_real_host_within_limits() {
        assert_eq!(choose_memory(None, 8 * GIB).unwrap(), Size(6 * GIB));
        assert_eq!(choose_memory(None, 512 * GIB).unwrap(), MAX_DEFAULT_EMULATOR_MEMORY);
        assert_eq!(choose_memory(None, MIB).unwrap(), MIN_EMULATOR_MEMORY);
        assert_eq!(choose_memory(Some("40G"), 8 * GIB).unwrap(), Size(40 * GIB));
    }

    #[test]
    fn the_cpus_follow_the_real_host_within_limits() {
        assert_eq!([1, 4, 96].map(|real| choose_cpus(None, real).unwrap()), [1, 4, 8]);
        assert_eq!(choose_cpus(Some(" 12\r"), 2).unwrap(), 12);
        for text in ["0", "32", "-1", "two", "1.5"] {
            assert!(choose_cpus(Some(text), 2).unwrap_err().to_string().contains(CPUS_VARIABLE), "{text}");
        }
    }

    #[test]
    fn an_impossible_size_is_refused_by_the_variables_name() {
        for text in ["lots", "1M", "900T"] {
            let error = choose_memory(Some(text), 8 * GIB).unwrap_err().to_string();
            assert!(error.contains(MEMORY_VARIABLE), "{error}");
        }
    }
}
