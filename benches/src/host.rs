//! The machine that the benchmarks run on.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use ramet_emulator::Throttle;
use ramet_protocol::cpu::CpuBaseline;
pub use ramet_protocol::environment::is_emulated;
use ramet_protocol::size::{GIB, KIB, MIB};

use crate::wait;

/// The emulated host's slow disk, which is like a basic cloud volume.
pub const THROTTLE: Throttle = Throttle { bytes_per_second: 125 * MIB, operations_per_second: 3000 };

/// Available memory has settled when it stays within a band for three of a guest's reporting passes.
const STEADY_BAND: u64 = 8 * MIB;
const STEADY_SAMPLES: usize = 7;

/// What Ramet's guests boot with here, for its peers'.
pub fn kernel_args() -> String {
    ramet_protocol::vmm::kernel_args(is_emulated(), CpuBaseline::Host)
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
    let (mut samples, mut steady) = (Vec::new(), 0);
    wait::until("the host's available memory to settle", Duration::from_secs(1), || {
        samples.push(memory("MemAvailable")?);
        let Some(mut last) = samples.last_chunk::<STEADY_SAMPLES>().copied() else { return Ok(false) };
        last.sort_unstable();
        steady = last[STEADY_SAMPLES / 2];
        Ok(last[STEADY_SAMPLES - 1] - last[0] <= STEADY_BAND)
    })?;
    Ok(steady)
}

fn memory(name: &str) -> Result<u64> {
    Ok(field("/proc/meminfo", name)?.trim_end_matches(" kB").parse::<u64>()? * KIB)
}

fn field(file: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(file)?;
    let found = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name);
    Ok(found.with_context(|| format!("{file} has no {name}"))?.1.trim().to_owned())
}
