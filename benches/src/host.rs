//! The machine that the benchmarks run on.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use ramet_emulator::Throttle;
use ramet_protocol::cpu::CpuBaseline;
pub use ramet_protocol::environment::is_emulated;
use ramet_protocol::size::{GIB, KIB, MIB};
use rustix::param::clock_ticks_per_second;

use crate::wait;

/// The emulated host's slow disk, which is like a basic cloud volume.
pub const THROTTLE: Throttle = Throttle { bytes_per_second: 125 * MIB, operations_per_second: 3000 };

/// Available memory has settled when it stays within a band for three of a guest's reporting passes.
const STEADY_BAND: u64 = 8 * MIB;
const STEADY_SAMPLES: usize = 7;

/// A rest is this long at least. It ends with a window in which the CPUs together were busy for at most
/// `IDLE_BUSY_TIME`.
const REST: Duration = Duration::from_secs(1);
const IDLE_WINDOW: Duration = Duration::from_millis(400);
const IDLE_BUSY_TIME: Duration = Duration::from_millis(80);

/// What Ramet's guests boot with here, for its peers'.
pub fn kernel_args() -> String {
    ramet_protocol::vmm::kernel_args(is_emulated(), CpuBaseline::Host)
}

/// How many times more work hardware gets than an emulated host, so that a run is not over at once.
pub fn scale() -> u64 {
    if is_emulated() { 1 } else { 8 }
}

pub fn cpu_model() -> String {
    field("/proc/cpuinfo", "model name").unwrap_or_else(|_| "an unknown CPU".to_owned())
}

pub fn describe() -> Result<String> {
    let cpus = thread::available_parallelism()?;
    let memory = memory("MemTotal")? as f64 / GIB as f64;
    let system = rustix::system::uname();
    Ok(format!("{cpus} × {}, {memory:.0} GiB, Linux {}", cpu_model(), system.release().to_string_lossy()))
}

/// `MemAvailable`, once it has settled.
pub fn steady_available_memory() -> Result<u64> {
    let mut samples = Vec::new();
    let mut steady = 0;
    wait::until("the host's available memory to settle", Duration::from_secs(1), || {
        samples.push(memory("MemAvailable")?);
        let Some(mut last) = samples.last_chunk::<STEADY_SAMPLES>().copied() else { return Ok(false) };
        last.sort_unstable();
        steady = last[STEADY_SAMPLES / 2];
        Ok(last[STEADY_SAMPLES - 1] - last[0] <= STEADY_BAND)
    })?;
    Ok(steady)
}

/// Rests until the host is idle. Returns false if it has given up on that.
pub fn await_idle() -> Result<bool> {
    let start = Instant::now();
    thread::sleep(REST - IDLE_WINDOW);
    while start.elapsed() < wait::timeout() / 6 {
        wait::check_interrupt()?;
        let before = busy_time()?;
        thread::sleep(IDLE_WINDOW);
        if busy_time()?.saturating_sub(before) <= IDLE_BUSY_TIME {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Of all CPUs since the boot. Waiting for a disk counts as busy.
fn busy_time() -> Result<Duration> {
    let text = fs::read_to_string("/proc/stat")?;
    let fields = text.split_whitespace().skip(1).take(7).map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    let idle = fields.get(3).context("/proc/stat is too short")?;
    Ok(ticks(fields.iter().sum::<u64>() - idle))
}

/// Converts a time from /proc, which counts clock ticks.
pub fn ticks(count: u64) -> Duration {
    Duration::from_millis(count * 1000 / clock_ticks_per_second())
}

fn memory(name: &str) -> Result<u64> {
    Ok(kibibytes("/proc/meminfo", name)? * KIB)
}

pub fn kibibytes(file: &str, name: &str) -> Result<u64> {
    Ok(field(file, name)?.trim_end_matches(" kB").parse()?)
}

fn field(file: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(file)?;
    let found = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name);
    Ok(found.with_context(|| format!("{file} has no {name}"))?.1.trim().to_owned())
}
