//! What the daemon and `ramet-fetch` say to each other.
//!
//! `ramet-fetch` brings in what lies outside the data directory: images, git repositories and the
//! host's package settings. It is a process of its own, so that it runs on the real host even when
//! the daemon is emulated, and so that a stranger's archive is never parsed in the daemon.
//!
//! It reads one [`Order`] as a line of JSON, and writes [`Report`]s, a line each. All but
//! [`Report::Progress`] are the last. It gives up when its standard input ends.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::api::Failure;
use crate::net::Rule;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    pub job: Job,
    /// An empty directory for the job's files, which the caller removes.
    pub directory: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", tag = "type")]
pub enum Job {
    /// The built-in image, from the user's cache unless `refresh` is set. Gives [`Report::Image`].
    Debian { mirror: Option<String>, refresh: bool },
    /// Gives [`Report::Image`], or [`Report::Unchanged`] if the image's id is `known`.
    Pull {
        reference: String,
        /// In place of those in Docker's file.
        credentials: Option<Credentials>,
        /// Registries, besides those on loopback, that speak plain HTTP.
        insecure: Vec<String>,
        known: Option<String>,
    },
    /// A `docker save` or OCI archive. Gives [`Report::Image`].
    Import { archive: PathBuf },
    /// Gives [`Report::Revision`]. With no revision, of the repository's default branch.
    Resolve { url: String, revision: Option<String>, credentials: Option<Credentials> },
    /// Gives [`Report::Tree`].
    Checkout { url: String, revision: Revision, credentials: Option<Credentials> },
    /// Gives [`Report::HostSettings`].
    HostSettings,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "type")]
pub enum Report {
    Progress(Progress),
    Image(Image),
    Unchanged,
    Revision(Revision),
    /// A tar archive of a clone, whose one top entry is `.`. It holds no credentials.
    Tree {
        path: PathBuf,
    },
    HostSettings(HostSettings),
    Failed(Failure),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Progress {
    /// What is being done.
    pub message: String,
    /// How much of `total`, in any one unit.
    pub done: u64,
    /// Zero if it is not known.
    pub total: u64,
}

/// An ext4 file system that a guest can grow.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    /// `sha256:` and the digest of its configuration, which covers its content.
    pub id: String,
    /// Of the manifest or index that a pull began at, with which it can be pulled again.
    #[serde(default)]
    pub digest: Option<String>,
    /// The references that an archive gave it.
    pub names: Vec<String>,
    /// A sparse file, in the order's directory or in the user's cache.
    pub path: PathBuf,
    /// Where that file has data, for a reader that is not shown its holes.
    pub extents: Vec<Range<u64>>,
    pub config: ImageConfig,
}

/// The daemon stores this as JSON, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ImageConfig {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// The entry point and its arguments. Empty if there is none, or if it is the image's init.
    pub entrypoint: Vec<String>,
    pub stop_signal: Option<i32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// In full.
    pub commit: String,
    /// The branch that was at that commit, if a branch was asked for.
    pub branch: Option<String>,
}

/// The host's package mirrors, proxies and certificates, as a guest must be given them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostSettings {
    pub env: BTreeMap<String, String>,
    /// Texts by their absolute paths.
    pub files: BTreeMap<String, String>,
    /// A shell script to run as root once those are written. It succeeds in any image with a shell.
    pub script: Option<String>,
    /// What lets the guest reach those servers.
    pub allow: Vec<Rule>,
}
