//! The table `[bucket]`.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use ramet_bucket::{Key, Location, s3};
use ramet_protocol::api::BucketAccess;
use ramet_protocol::limits::MAX_BUCKET_KEY_BYTES;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::error::{Context, Error, Result};
use crate::home::Home;

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct BucketConfig {
    #[serde(deserialize_with = "url")]
    pub url: Option<Location>,
    #[serde(deserialize_with = "endpoint")]
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
    /// Whether, with no other credentials, those of the pod's, task's or machine's role are used.
    pub instance_role: bool,
    /// Relative to the data directory.
    pub key_file: Option<PathBuf>,
    /// Whether what comes from `url` keeps all its settings. By default, if there is a key.
    pub trusted: Option<bool>,
    pub replicate: bool,
    pub hand_over: HandOver,
    pub host_name: Option<String>,
    /// What the key file holds.
    #[serde(skip)]
    pub key: Option<String>,
}

/// When a VM that has been replicated at rest has its lease given up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HandOver {
    /// After a suspend, stop, kill or shutdown that somebody asked for.
    #[default]
    Asked,
    Always,
    /// Only by `vm push`.
    Never,
}

impl BucketConfig {
    /// Adds what is not in the file itself.
    pub fn complete(&mut self, home: &Home) -> Result<()> {
        if self.replicate && self.url.is_none() {
            return Err(Error::bad_request("config.toml: bucket.replicate needs bucket.url"));
        }
        if let (Some(path), None) = (&self.key_file, &self.key) {
            self.key = Some(read_key(&home.path().join(path))?);
        }
        self.host_name
            .get_or_insert_with(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
        Ok(())
    }

    /// Without the key.
    pub fn access(&self) -> BucketAccess {
        let Self { endpoint, region, access_key_id, secret_access_key, .. } = self.clone();
        BucketAccess { endpoint, region, access_key_id, secret_access_key, ..BucketAccess::default() }
    }
}

impl fmt::Debug for BucketConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BucketConfig").field("url", &self.url).finish_non_exhaustive()
    }
}

/// A file that is not text stands for its bytes in hexadecimal.
pub fn read_key(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_BUCKET_KEY_BYTES + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_BUCKET_KEY_BYTES {
            return Err(Error::bad_request(format!("it is over {MAX_BUCKET_KEY_BYTES} bytes")));
        }
        let key = match str::from_utf8(&bytes) {
            Ok(text) if !text.contains('\0') => text.to_owned(),
            _ => {
                Key::new(&"0".repeat(bytes.len()))?;
                bytes.iter().map(|byte| format!("{byte:02x}")).collect()
            }
        };
        Key::new(&key)?;
        Ok(key)
    };
    read().context(format!("cannot use the key in {}", path.display()))
}

fn url<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Location>, D::Error> {
    String::deserialize(from)?.parse().map(Some).map_err(D::Error::custom)
}

fn endpoint<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    s3::checked_endpoint(&String::deserialize(from)?).map(Some).map_err(D::Error::custom)
}
