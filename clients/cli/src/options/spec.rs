//! The options that `ramet vm create` and `ramet snapshot create` share, and the spec that they make.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use ramet_protocol::api::Spec;
use ramet_protocol::cpu::CpuBaseline;
use ramet_protocol::limits::MAX_SPEC_BYTES;
use ramet_protocol::size::Size;

use super::life::LifeOptions;
use super::network::PolicyOptions;
use super::values::parse_variable;
use crate::input;

#[derive(Args)]
pub struct SpecOptions {
    /// How many vCPUs [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// [default: 512M for the image default, and otherwise 2G]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// [default: 8G, or more for a large image]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// Show the guest only x86-64-v2, x86-64-v3 or x86-64-v4, so that its snapshots resume on other CPU
    /// models [default: host]
    #[arg(long, value_name = "LEVEL")]
    cpu_baseline: Option<CpuBaseline>,
    /// A vmlinux or bzImage to boot instead of Ramet's kernel
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// A variable for every command in the VM; may be repeated
    #[arg(long, value_name = "K=V", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// A stored secret that every command gets as a variable; may be repeated
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,
    /// Boot afresh, build every layer again, and look up every branch
    #[arg(long)]
    no_cache: bool,
    /// Do not start the image's entry point
    #[arg(long)]
    no_entrypoint: bool,
    /// Give the guest this host's package mirrors, proxies and certificates, and let it reach them
    #[arg(long)]
    host_settings: bool,
    /// Build it again, under the same id, on its next use after it is deleted or evicted
    #[arg(long)]
    recreate: bool,
    /// Finish only once the guest has started up and run `ramet-guest ready`
    #[arg(long)]
    wait_ready: bool,
    /// How long to wait for that; implies --wait-ready [default: 120]
    #[arg(long, value_name = "SECONDS")]
    ready_timeout: Option<u64>,
    #[command(flatten)]
    life: LifeOptions,
    #[command(flatten)]
    policy: PolicyOptions,
}

impl SpecOptions {
    pub fn request(self, name: Option<String>, file: Option<&Path>) -> Result<Spec> {
        let life = self.life.change()?;
        Ok(Spec {
            spec: file.map(read_spec).transpose()?,
            name: name.map(TryInto::try_into).transpose()?,
            cpus: self.cpus,
            memory: self.memory,
            disk: self.disk,
            cpu_baseline: self.cpu_baseline,
            // The daemon has another working directory.
            kernel: self.kernel.map(std::path::absolute).transpose()?,
            env: self.env.into_iter().collect(),
            secrets: self.secret,
            skip_cache: self.no_cache,
            entrypoint: self.no_entrypoint.then_some(false),
            host_settings: self.host_settings.then_some(true),
            recreate: self.recreate.then_some(true),
            wait_for_ready_signal: (self.wait_ready || self.ready_timeout.is_some()).then_some(true),
            ready_signal_timeout_seconds: self.ready_timeout,
            idle_timeout_seconds: life.idle_timeout_seconds,
            activity_threshold_bytes: life.activity_threshold_bytes,
            persistence: life.persistence,
            checkpoints: life.checkpoints,
            labels: self.life.labels.into_iter().collect(),
            network: self.policy.into(),
            ..Spec::default()
        })
    }
}

fn read_spec(path: &Path) -> Result<Box<Spec>> {
    // With one byte over the limit, the parser can tell that the file is too long.
    let bytes = input::read_bytes(path, MAX_SPEC_BYTES as u64 + 1)?;
    Ok(Box::new(ramet_spec::parse(&bytes, &path.to_string_lossy())?))
}
