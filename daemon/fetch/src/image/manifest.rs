//! The parts that we use of an image's JSON, in OCI's and Docker's formats alike.
//!
//! Go writes an empty list or map as null, hence the options.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use ramet_protocol::fetch::ImageConfig;
use serde::Deserialize;

const PLATFORM: &str = "linux/amd64";
/// Entry points that are dropped, because the guest boots systemd by itself.
const INITS: [&str; 4] = ["/sbin/init", "/usr/sbin/init", "/lib/systemd/systemd", "/usr/lib/systemd/systemd"];
/// The names of the signals, in order from number 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT \
                       STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const REAL_TIME_SIGNALS: [(&str, i32); 2] = [("RTMIN", 34), ("RTMAX", 64)];

/// An index or an image's manifest.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Manifest {
    pub schema_version: u32,
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Default, Deserialize)]
pub struct Descriptor {
    /// Empty only for a member of an archive in Docker's old format.
    #[serde(deserialize_with = "digest")]
    pub digest: String,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
    /// Its path in an archive, if that does not follow from its digest.
    #[serde(skip)]
    pub member: Option<String>,
}

fn digest<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = String::deserialize(deserializer)?;
    crate::stream::Hasher::like(&text).map_err(serde::de::Error::custom)?;
    Ok(text)
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn name(&self) -> String {
        let or = |text: &str, default: &str| if text.is_empty() { default } else { text }.to_owned();
        format!("{}/{}", or(&self.os, "linux"), or(&self.architecture, "amd64").replace("x86_64", "amd64"))
    }
}

impl Descriptor {
    pub fn may_run_here(&self) -> bool {
        self.platform.as_ref().is_none_or(|platform| platform.name() == PLATFORM)
    }
}

impl Manifest {
    /// Of several variants, the one that asks least of the CPU.
    pub fn for_this_platform(&self) -> Result<&Descriptor> {
        let all = self.manifests.as_deref().unwrap_or_default();
        ensure!(!all.is_empty(), "it is neither an image nor an index of images");
        let fitting = all.iter().filter(|entry| entry.may_run_here());
        let best = fitting
            .min_by_key(|entry| (entry.platform.is_none(), entry.platform.as_ref().map(|p| &p.variant)));
        best.with_context(|| {
            let names = all.iter().flat_map(|entry| &entry.platform).map(Platform::name);
            let names: BTreeSet<_> = names.filter(|name| name != "unknown/unknown").collect();
            format!("it has no image for {PLATFORM}, only for {}", Vec::from_iter(names).join(", "))
        })
    }
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
    rootfs: Option<RootFs>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    stop_signal: Option<String>,
}

impl Configuration {
    /// The digests of the uncompressed OCI layers, and how to run the image.
    pub fn into_parts(self) -> Result<(Vec<String>, ImageConfig)> {
        let layers = self.rootfs.context("it is an artifact of some other kind, not a container image")?;
        let platform = self.platform.name();
        ensure!(platform == PLATFORM, "it is for {platform}, and guests are {PLATFORM}");
        let process = self.config.unwrap_or_default();
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());

        // `[""]` is how a Dockerfile drops the entry point of its base.
        let first = process.entrypoint.filter(|words| words != &[""]);
        let mut entrypoint: Vec<String> = first.into_iter().chain(process.cmd).flatten().collect();
        if entrypoint.first().is_some_and(|program| INITS.contains(&&program[..])) {
            entrypoint.clear();
        }
        let variables = process.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let stop_signal = given(process.stop_signal)
            .map(|name| signal(&name).with_context(|| format!("its stop signal {name:?} is not a signal")));
        let config = ImageConfig {
            env: variables.filter(|(name, _)| !name.is_empty()).map(|(k, v)| (k.into(), v.into())).collect(),
            user: given(process.user),
            workdir: given(process.working_dir).map(|path| format!("/{}", path.trim_start_matches('/'))),
            entrypoint,
            stop_signal: stop_signal.transpose()?,
        };
        Ok((layers.diff_ids.unwrap_or_default(), config))
    }
}

fn signal(name: &str) -> Option<i32> {
    let name = name.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let named = || (1..).zip(SIGNALS.split(' ')).find(|(_, known)| *known == name).map(|(number, _)| number);
    let real_time = |(prefix, base): &(&str, i32)| match name.strip_prefix(prefix)? {
        "" => Some(*base),
        offset => base.checked_add(offset.parse().ok()?),
    };
    let number = name.parse().ok().or_else(named).or_else(|| REAL_TIME_SIGNALS.iter().find_map(real_time));
    number.filter(|number| (1..=64).contains(number))
}

#[cfg(test)]
mod tests {
    #[test]
    fn signals_are_read_as_docker_reads_them() {
        let numbers =
            ["SIGINT", "quit", "9", "SIGRTMIN+3", "RTMAX-1", "SIGSYS", "0", "SIGNOPE"].map(super::signal);
        assert_eq!(numbers, [Some(2), Some(3), Some(9), Some(37), Some(63), Some(31), None, None]);
    }
}
