//! The daemon's HTTP API.
//!
//! A request refuses fields that it does not know, so that no option is ever ignored. A reply
//! accepts them, so that an older client can read a newer daemon.

mod access;
mod bucket;
mod budget;
mod checkpoint;
mod create;
mod event;
mod failure;
mod guest;
mod image;
mod life;
mod names;
mod network;
mod race;
mod recovery;
mod secret;
mod service;
mod signal;
mod snapshot;
mod spec;
mod ssh;
mod terminal;
mod usage;
mod vm;
mod webhook;

use serde::{Deserialize, Serialize};

pub use access::{
    AddToken, CreateToken, Grant, GrantList, Identity, IdentityList, NewToken, PageTicket, SetGrant, Token,
    TokenList,
};
pub use bucket::{
    BucketAccess, BucketContents, BucketSnapshot, BucketStatus, BucketVm, DeleteFromBucket, Pruned,
    PullSnapshot, PullVm, PulledSnapshot, PushSnapshot, PushVm, Pushed, UseBucket,
};
pub use budget::{Budget, BudgetAmounts, BudgetKind, ChangeBudget};
#[cfg(feature = "openapi")]
pub use budget::{MoneySchema, SpanSchema};
pub use checkpoint::{
    ChangeCheckpoints, Checkpoint, CheckpointReason, CheckpointVm, Checkpoints, check_checkpoint_label,
};
pub use create::{CreateVm, LayerState, UPDATES_TYPE, Update};
pub use event::{CommandMode, Event, EventDetails, EventKind, EventList, History};
pub use failure::{Code, Failure};
pub use guest::{
    CommandList, CommandOutput, Encoding, ExecAwait, ExecResult, ExecStream, FileOrDirectory, MakeDirectory,
    STDERR, STDOUT, SignalCommand, StartCommand, StartedCommand, StreamEvent, USER_HEADER, WatchFiles,
    WatchLine, WriteFile,
};
pub use image::{
    DEBIAN_IMAGE, DEFAULT_IMAGE, DeletedImage, DockerCredentials, Image, ImageList, ImageOrigin, PullImage,
};
pub use life::{
    ChangeLife, DEFAULT_PRIORITY, DeleteEvent, Labels, Life, Persistence, check_labels, nullable,
};
pub use names::{BadName, Name, SnapshotId, VmId};
pub use network::{ChangePolicy, Policy, Port, PortList, Publish, Refusals, Traffic, listener_url};
pub use race::{RaceResult, RaceVm, RacerResult};
pub use recovery::{Recover, Recovered, Recovery, Unrecorded};
pub use secret::{DeletedSecret, Secret, SecretList, SetSecret};
pub use service::{
    AddedService, DeletedService, Restart, RestartPolicy, Service, ServiceId, ServiceIds, ServiceList,
    ServiceLogEntry, ServiceLogs, ServiceMode, ServiceResult, ServiceResults, ServiceStatus, Systemd,
};
pub use signal::{SignalVm, SignaledVm, VmProgress};
pub use snapshot::{DeletedSnapshot, ImportedSnapshot, Snapshot, SnapshotDetails, SnapshotList, SnapshotVm};
pub use spec::{
    BaseImage, ExposedPort, Git, GitConfig, GitUser, Group, Repo, Runtime, Setup, SetupCommand, Spec,
    SpecFile, User,
};
pub use ssh::{AddSshKey, SshKey, SshKeyList};
pub use terminal::{
    ClosedSession, Joined, Session, SessionList, Terminal, TerminalInput, TerminalLine, TerminalList,
    TerminalLogs, TerminalOutput, TerminalSignal,
};
pub use usage::{Usage, UsageList};
#[cfg(feature = "openapi")]
pub use vm::SizeSchema;
pub use vm::{
    AwaitVm, ChangeVm, DeletedVm, ExitReason, ExitedVm, ForkVm, Forks, LastExit, ResizeVm, RollbackVm,
    StartVm, StoppedVm, SuspendedVm, Vm, VmCounts, VmList, VmLogs, VmState,
};
pub use webhook::{CreateWebhook, NewWebhook, Webhook, WebhookList, WebhookTest};

/// A body with no fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Empty {}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Health {
    pub ok: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct DaemonStatus {
    pub version: String,
    /// Where the API listens on TCP.
    pub url: String,
    /// The bearer key that `url` needs.
    pub api_key: String,
    /// Null when no SSH gateway listens.
    pub ssh_port: Option<u16>,
    /// Where it listens. Null for loopback, unless that was asked for.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    pub ssh_address: Option<std::net::IpAddr>,
    /// As in `known_hosts`, after the host's name.
    pub ssh_host_key: Option<String>,
    /// Null when no HTTP gateway listens.
    pub gateway: Option<Gateway>,
    /// Whether the VMs run inside an emulated host.
    pub emulated: bool,
    /// What the data directory takes on disk, with each shared layer counted once, and without its reserve.
    pub data_bytes: u64,
    #[serde(default)]
    pub webhooks: Vec<Webhook>,
    /// Null when the daemon has no bucket of its own.
    pub bucket: Option<BucketStatus>,
    /// The folders of VMs and snapshots that have no record.
    #[serde(default)]
    pub unrecorded: Vec<Unrecorded>,
    #[serde(flatten)]
    pub vms: VmCounts,
}

/// The HTTP gateway, which leads to published ports, and with the API key or a token to any port.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Gateway {
    pub port: u16,
    pub suffix: String,
    /// With the words `PORT` and `VM` to fill in.
    pub url: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ShutDown {
    /// The VMs that were running.
    pub suspended: Vec<VmId>,
}
