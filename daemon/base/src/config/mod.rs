//! The daemon's settings, from `config.toml` in the data directory.

pub mod bucket;
mod suffix;
#[cfg(test)]
mod tests;
mod values;

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::net::SocketAddr;
use std::path::PathBuf;

use ramet_protocol::amount::Money;
use ramet_protocol::cpu::CpuBaseline;
use ramet_protocol::limits::{MAX_CONFIG_BYTES, VMM_TIMEOUT_SECONDS};
use ramet_protocol::size::Size;
use ramet_protocol::text::{self, NotText};
use serde::Deserialize;

use crate::error::{Context, Error, Result};
use crate::home::Home;
use crate::logging::Format;

pub use suffix::Suffix;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "values::address")]
    pub listen: Option<SocketAddr>,
    /// By default, on beyond loopback or with a certificate.
    pub tls: Option<bool>,
    /// Relative to the data directory.
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// Each as a browser sends it in `Origin`.
    #[serde(deserialize_with = "values::origins")]
    pub cors_origins: Vec<String>,
    #[serde(deserialize_with = "values::address")]
    pub gateway_listen: Option<SocketAddr>,
    #[serde(deserialize_with = "values::suffix")]
    pub gateway_suffix: Suffix,
    #[serde(deserialize_with = "values::address")]
    pub ssh_listen: Option<SocketAddr>,
    pub emulate: bool,
    pub log_format: Format,
    /// The default for a VM that names none.
    pub cpu_baseline: CpuBaseline,
    /// Whether boots are cached, and standbys kept.
    pub start_ahead: bool,
    pub bucket: bucket::BucketConfig,
    /// The storage limit. Without one, no VM or snapshot of a user is evicted.
    #[serde(deserialize_with = "values::storage_limit")]
    pub storage_budget: Option<StorageLimit>,
    #[serde(deserialize_with = "values::size")]
    pub memory_budget: Option<Size>,
    #[serde(deserialize_with = "values::size")]
    pub memory_reserve: Option<Size>,
    /// The default for a VM that names none. `None` means that it never idles.
    #[serde(deserialize_with = "values::idle_timeout")]
    pub idle_timeout_seconds: Option<u64>,
    #[serde(deserialize_with = "values::timeout")]
    pub vmm_timeout_seconds: u64,
    /// What a spec's `owner/name` is relative to.
    #[serde(deserialize_with = "values::git_base")]
    pub git_base: String,
    #[serde(deserialize_with = "values::seconds")]
    pub revision_cache_seconds: u64,
    /// Each is `HOST[:PORT]`.
    #[serde(deserialize_with = "values::registries")]
    pub insecure_registries: Vec<String>,
    #[serde(deserialize_with = "values::mirror")]
    pub debian_mirror: Option<String>,
    /// What use costs, for budgets.
    pub rates: Rates,
}

/// When eviction starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageLimit {
    /// The share of the disk that is in use, by any program.
    Percent(u8),
    /// The size of Ramet's own data.
    Bytes(Size),
}

/// The operator's prices.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields, expecting = "a table of rates")]
pub struct Rates {
    /// For each vCPU of a running VM, busy or not.
    pub vcpu_hour: Money,
    pub memory_gib_hour: Money,
    /// For CPU time that is taken.
    pub cpu_hour: Money,
    pub network_gib: Money,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: None,
            tls: None,
            tls_certificate: None,
            tls_key: None,
            cors_origins: Vec::new(),
            gateway_listen: None,
            gateway_suffix: Suffix::default(),
            ssh_listen: None,
            emulate: false,
            log_format: Default::default(),
            cpu_baseline: CpuBaseline::Host,
            start_ahead: true,
            bucket: bucket::BucketConfig::default(),
            storage_budget: None,
            memory_budget: None,
            memory_reserve: None,
            idle_timeout_seconds: Some(300),
            vmm_timeout_seconds: VMM_TIMEOUT_SECONDS,
            git_base: "https://github.com".into(),
            revision_cache_seconds: 0,
            insecure_registries: Vec::new(),
            debian_mirror: None,
            rates: Default::default(),
        }
    }
}

impl Config {
    /// Also returns the file's text, which is empty if there is no file.
    pub fn load(home: &Home) -> Result<(Self, String)> {
        let path = home.path().join("config.toml");
        let load = || {
            let mut bytes = Vec::new();
            match File::open(&path) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
                file => drop(file?.take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes)?),
            }
            let text = decode(bytes)?;
            Ok::<_, Error>((Self::parse(&text)?, text))
        };
        load().context(path.display())
    }

    pub fn parse(text: &str) -> Result<Self> {
        let fault = |key: &str, error: &toml::de::Error| {
            let line = line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
            let cause = match error.message() {
                cause if cause.starts_with("unknown field") => cause.replacen("field", "key", 1),
                cause if key.is_empty() => format!("this is not valid TOML: {cause}"),
                cause => format!("{key}: {cause}"),
            };
            Error::bad_request(format!("line {line}: {}", cause.replace(char::is_control, " ")))
        };
        let document = toml::Deserializer::parse(text).map_err(|error| fault("", &error))?;
        serde_path_to_error::deserialize(document)
            .map_err(|error| fault(&error.path().to_string(), error.inner()))
    }
}

fn decode(bytes: Vec<u8>) -> Result<String> {
    if bytes.len() as u64 > MAX_CONFIG_BYTES {
        return Err(Error::bad_request(format!("it is over the limit of {}", Size(MAX_CONFIG_BYTES))));
    }
    text::decode_utf8(&bytes).map(str::to_owned).map_err(|error| match error {
        NotText::Utf8 { line } => {
            Error::bad_request(format!("line {line}: this is not UTF-8; save the file as UTF-8"))
        }
        other => Error::bad_request(other),
    })
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}
