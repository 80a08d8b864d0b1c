//! A spec: what a VM is made of, and how it is kept. It is also the body of a create.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU16;
use std::path::PathBuf;

use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{
    ChangeCheckpoints, ChangePolicy, DockerCredentials, Labels, Name, Persistence, Publish, Service, Systemd,
    nullable,
};
use crate::cpu::CpuBaseline;
use crate::size::Size;

/// Where specs are nested, the inner one is built first, and an outer one's options win.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields, expecting = "a spec")]
pub struct Spec {
    /// The spec that this one is built on.
    #[cfg_attr(feature = "openapi", schema(no_recursion))]
    pub spec: Option<Box<Spec>>,
    /// `default`, `debian`, an imported image or an OCI reference.
    pub image: Option<String>,
    /// The id or name of a snapshot, which then decides the image, kernel and sizes.
    pub snapshot_id: Option<String>,
    pub base_image: Option<BaseImage>,
    /// For the image's registry, in place of those in Docker's file.
    pub docker_credentials: Option<DockerCredentials>,
    /// The absolute path of a vmlinux or bzImage on the daemon's host.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    pub kernel: Option<PathBuf>,
    /// Default 1.
    pub cpus: Option<u32>,
    /// Default: that of the daemon's configuration, which is `host` unless it is set.
    pub cpu_baseline: Option<CpuBaseline>,
    /// Default 512 MiB for the image `default`, and otherwise 2 GiB.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<super::SizeSchema>))]
    pub memory: Option<Size>,
    /// Default 8 GiB.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<super::SizeSchema>))]
    pub disk: Option<Size>,
    /// Whether the image's entry point is started. Default true.
    pub entrypoint: Option<bool>,
    /// Give the guest the host's package mirrors, proxies and certificates.
    pub host_settings: Option<bool>,

    /// Runtimes to install.
    pub with: Vec<Runtime>,
    /// Packages to install, each `NAME[:ARCH][=VERSION]`.
    pub apt: Vec<String>,
    pub groups: Vec<Group>,
    pub users: Vec<User>,
    pub repos: Vec<Repo>,
    pub git: Option<Git>,
    /// By path. A relative one starts at `workdir`.
    pub files: BTreeMap<String, SpecFile>,
    /// Shell commands to run while building, in order.
    pub setup: Vec<Setup>,
    pub services: Vec<Service>,
    pub systemd: Option<Systemd>,
    /// For set-up commands, services and every command, on top of the image's or snapshot's.
    pub env: BTreeMap<String, String>,
    /// Whom those run as unless they say: `USER[:GROUP]`.
    pub user: Option<String>,
    /// Where those run unless they say. It is made if it is missing.
    pub workdir: Option<String>,
    /// Any text. Specs that differ in it share no layers.
    pub discriminator: Option<String>,
    /// Build every layer again.
    pub skip_cache: bool,

    pub name: Option<Name>,
    #[cfg_attr(feature = "openapi", schema(value_type = BTreeMap<String, String>))]
    pub labels: Labels,
    /// The names of secrets that every command is given. No step of a build is.
    pub secrets: Vec<String>,
    pub publish: Vec<Publish>,
    /// Laid over the snapshot's policy, or else over `internet` with no rules or limits.
    pub network: ChangePolicy,
    /// Limits that the VM shares with its forks. A snapshot has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<super::ChangeBudget>,
    pub persistence: Option<Persistence>,
    /// Null for never.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u64>, minimum = 1))]
    pub idle_timeout_seconds: Option<Option<u64>>,
    pub activity_threshold_bytes: Option<u64>,
    #[serde(skip_serializing_if = "ChangeCheckpoints::is_empty")]
    pub checkpoints: ChangeCheckpoints,
    /// Build it again, under the same id, on its next use after it is deleted or evicted.
    pub recreate: Option<bool>,
    /// Reply only once the guest has finished starting up.
    pub wait_for_ready_signal: Option<bool>,
    /// Default 120.
    pub ready_signal_timeout_seconds: Option<u64>,

    /// Freestyle's name for `spec`.
    #[cfg_attr(feature = "openapi", schema(no_recursion))]
    pub snapshot: Option<Box<Spec>>,
    /// Freestyle's name for `spec`.
    #[cfg_attr(feature = "openapi", schema(no_recursion))]
    pub template: Option<Box<Spec>>,
    /// Freestyle's name for `cpus`.
    pub vcpu_count: Option<u32>,
    /// Freestyle's name for `memory`, in GiB.
    pub mem_size_gb: Option<f64>,
    /// Freestyle's name for `disk`, in GiB.
    pub rootfs_size_gb: Option<f64>,
    /// Freestyle's name for `apt`.
    pub apt_deps: Vec<String>,
    /// Freestyle's name for `repos`.
    pub git_repos: Vec<Repo>,
    /// Freestyle's name for `files`.
    pub additional_files: BTreeMap<String, SpecFile>,
    /// Freestyle's form of `publish`.
    pub ports: Vec<ExposedPort>,
    /// Freestyle's, and not supported unless empty.
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<Object>, max_items = 0))]
    pub domains: Vec<serde_json::Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a table with `dockerfileContent`")]
pub struct BaseImage {
    /// One `FROM`, and then any of `RUN`, `ENV`, `ARG`, `WORKDIR` and `USER`.
    pub dockerfile_content: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub enum Runtime {
    /// With npm.
    Node,
    /// With pip and venv.
    Python,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields, expecting = "a group: a table with `name`")]
pub struct Group {
    pub name: String,
    pub gid: Option<u32>,
    #[serde(default)]
    pub system: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields, expecting = "a user: a table with `name`")]
pub struct User {
    pub name: String,
    pub uid: Option<u32>,
    /// The full name.
    pub gecos: Option<String>,
    /// Besides the user's own. Those that are missing are made.
    #[serde(default)]
    pub groups: Vec<String>,
    /// Default `/home/NAME`, or `/` for a system user.
    pub home: Option<String>,
    /// Default `/bin/bash`, or `/usr/sbin/nologin` for a system user.
    pub shell: Option<String>,
    #[serde(default)]
    pub system: bool,
    /// Whether the user may run anything with `sudo`, without a password.
    #[serde(default)]
    pub sudo: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields, expecting = "a repository: a table with `repo` and `path`")]
pub struct Repo {
    /// A URL, or `owner/name` under the daemon's `gitBase`.
    pub repo: String,
    /// A relative one starts at `workdir`.
    pub path: String,
    /// A branch, tag or commit. Default: the repository's default branch.
    pub rev: Option<String>,
    /// `USER[:GROUP]`. Default: the spec's `user`.
    pub owner: Option<String>,
    /// The name of the secret that holds the password or token.
    pub secret: Option<String>,
    /// Goes with `secret`. Default: the URL's, or `x-access-token`.
    pub username: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table with `config` or `repos`")]
pub struct Git {
    pub config: GitConfig,
    /// Freestyle's place for the spec's `repos`.
    pub repos: Vec<Repo>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table with `user`")]
pub struct GitConfig {
    pub user: GitUser,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table with `name`, `email` or `signingkey`")]
pub struct GitUser {
    pub name: Option<String>,
    pub email: Option<String>,
    pub signingkey: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields, expecting = "a file: a table with `content`")]
pub struct SpecFile {
    pub content: String,
    /// `utf-8`, the default, or `base64`.
    pub encoding: Option<String>,
    /// In octal, such as `600`. Default: that of the file it replaces, or `644`.
    pub mode: Option<String>,
    /// Short for the mode `755`.
    #[serde(default)]
    pub executable: bool,
    /// `USER[:GROUP]`. Default: that of the file it replaces, or root.
    pub owner: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(untagged)]
pub enum Setup {
    Text(String),
    Command(SetupCommand),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SetupCommand {
    pub run: String,
    pub user: Option<String>,
    pub workdir: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Default 3600.
    pub timeout_seconds: Option<u32>,
}

/// By hand, since the derived form cannot name the field that is wrong.
impl<'de> Deserialize<'de> for Setup {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Setup;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a shell command, or a table with `run`")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Setup, E> {
                Ok(Setup::Text(text.to_owned()))
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Setup, A::Error> {
                SetupCommand::deserialize(MapAccessDeserializer::new(map)).map(Setup::Command)
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}

/// `targetPort` is published at a free port of the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a table with `port` and `targetPort`")]
pub struct ExposedPort {
    /// 443 or 8081, which stand for "reachable from outside".
    pub port: u16,
    #[cfg_attr(feature = "openapi", schema(value_type = u16, minimum = 1))]
    pub target_port: NonZeroU16,
    /// Only `tcp`.
    pub protocol: Option<String>,
}
