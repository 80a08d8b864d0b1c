//! What is recorded of a VM and of a snapshot. Each is also stored as JSON, so a new field needs a
//! default.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU16;

use ramet_base::clock::{now, unix_millis};
use ramet_base::error::{Error, Result};
use ramet_protocol::agent::Entrypoint;
use ramet_protocol::api::{
    Checkpoint, Labels, LastExit, Life, Name, Persistence, Policy, Port, Publish, Snapshot, SnapshotId,
    Traffic, Vm, VmId, VmState,
};
use ramet_protocol::cpu::CpuBaseline;
use ramet_protocol::limits::MAX_VM_SECRETS;
use serde::{Deserialize, Serialize};

use crate::alarms::Alarms;

/// What a fork or a snapshot inherits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Settings {
    pub cpus: u32,
    #[serde(skip_serializing_if = "CpuBaseline::is_host")]
    pub cpu_baseline: CpuBaseline,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub image: String,
    pub env: BTreeMap<String, String>,
    pub policy: Policy,
    /// Their names.
    pub secrets: Vec<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub entrypoint: Option<Entrypoint>,
    pub life: Life,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VmRecord {
    pub id: VmId,
    pub name: Option<Name>,
    pub folder: String,
    /// It is `Running` from before the VM's process starts until after it has ended, so recovery need only
    /// examine VMs in that state.
    pub state: VmState,
    pub settings: Settings,
    pub created_at: String,
    pub parent_id: Option<VmId>,
    pub snapshot_id: Option<SnapshotId>,
    /// A VM that starts keeps it until the event of its start is stored.
    pub last_exit: Option<LastExit>,
    pub ports: Vec<Published>,
    /// Of the VM's processes that have ended.
    pub traffic: Traffic,
    /// What rebuilds it, if that was asked for.
    pub recipe: Option<String>,
    /// Whether it only builds layers, and is shown to nobody.
    pub hidden: bool,
    /// When it last ran or was copied, in Unix milliseconds.
    pub used_at: u64,
    pub alarms: Alarms,
    /// Whether it is stopped only because the host went down under it.
    pub interrupted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotRecord {
    pub id: SnapshotId,
    pub name: Option<Name>,
    pub source_vm_id: VmId,
    pub has_memory: bool,
    pub settings: Settings,
    pub created_at: String,
    /// What rebuilds it, if that was asked for.
    pub recipe: Option<String>,
    /// The hash of all that built it.
    pub cache_key: Option<String>,
    /// Whether only the cache of specs wants it.
    pub is_layer: bool,
    #[serde(default)]
    pub checkpoint: Option<CheckpointRecord>,
}

/// Stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckpointRecord {
    #[serde(flatten)]
    pub shown: Checkpoint,
    /// The VM's folder, which a rollback replaces.
    pub instance: String,
    /// In Unix milliseconds, and no later than its seal.
    pub taken_at: u64,
    /// If it holds a failed try of a guarded command: the checkpoint that each of its tries began at.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<SnapshotId>,
}

impl VmRecord {
    pub fn new(id: VmId, name: Option<Name>, settings: Settings) -> Self {
        Self {
            folder: id.to_string(),
            id,
            name,
            state: VmState::Running,
            settings,
            created_at: now(),
            parent_id: None,
            snapshot_id: None,
            last_exit: None,
            ports: Vec::new(),
            traffic: Traffic::default(),
            recipe: None,
            hidden: false,
            used_at: unix_millis(),
            alarms: Alarms::default(),
            interrupted: false,
        }
    }

    /// Whether it has crashed, and its next start is to go back to its last checkpoint.
    pub fn is_due_to_recover(&self) -> bool {
        self.interrupted && self.settings.life.checkpoints.recover
    }

    /// What messages call the VM, and its host name.
    pub fn label(&self) -> &str {
        self.name.as_ref().map_or(self.id.as_str(), Name::as_str)
    }

    /// Whether a request or an alarm starts it.
    pub fn is_asleep(&self) -> bool {
        self.state == VmState::Suspended || self.interrupted
    }

    pub fn into_api(self, pid: Option<u32>, ports: Vec<Port>) -> Vm {
        let settings = self.settings;
        Vm {
            id: self.id,
            name: self.name,
            state: self.state,
            ports,
            domains: Vec::new(),
            cpus: settings.cpus,
            cpu_baseline: settings.cpu_baseline,
            memory_bytes: settings.memory_bytes,
            disk_bytes: settings.disk_bytes,
            image: settings.image,
            env: settings.env,
            secrets: settings.secrets,
            user: settings.user,
            workdir: settings.workdir,
            life: settings.life,
            labels: settings.labels,
            recreate: self.recipe.is_some(),
            wake_at: self.alarms.describe(self.state),
            network: settings.policy,
            traffic: self.traffic,
            budget: None,
            created_at: self.created_at,
            parent_id: self.parent_id,
            snapshot_id: self.snapshot_id,
            vm_instance_id: self.folder,
            pid,
            progress: None,
            waiting_for: Vec::new(),
            notices: Vec::new(),
            last_exit: self.last_exit,
        }
    }
}

impl SnapshotRecord {
    /// No build's key starts with this, so no build finds a foreign snapshot.
    pub const FOREIGN_KEY_PREFIX: &str = "foreign:";

    pub fn new(id: SnapshotId, source: &VmRecord) -> Self {
        let mut settings = source.settings.clone();
        if settings.life.persistence.delete_event().is_some() {
            settings.life.persistence = Persistence::default();
        }
        Self {
            id,
            name: None,
            source_vm_id: source.id.clone(),
            has_memory: source.state != VmState::Stopped,
            settings,
            created_at: now(),
            recipe: None,
            cache_key: None,
            is_layer: false,
            checkpoint: None,
        }
    }

    pub fn label(&self) -> &str {
        self.name.as_ref().map_or(self.id.as_str(), Name::as_str)
    }

    /// Whether it came from another host. Its cache key is then a hash of its content, made here.
    pub fn is_foreign(&self) -> bool {
        self.cache_key.as_ref().is_some_and(|key| key.starts_with(Self::FOREIGN_KEY_PREFIX))
    }

    pub fn into_api(self) -> Snapshot {
        Snapshot {
            snapshot_id: self.id.clone(),
            id: self.id,
            name: self.name,
            source_vm_id: self.source_vm_id,
            has_memory: self.has_memory,
            cpus: self.settings.cpus,
            cpu_baseline: self.settings.cpu_baseline,
            memory_bytes: self.settings.memory_bytes,
            disk_bytes: self.settings.disk_bytes,
            image: self.settings.image,
            persistence: self.settings.life.persistence,
            labels: self.settings.labels,
            is_layer: self.is_layer,
            checkpoint: self.checkpoint.map(|checkpoint| checkpoint.shown),
            recreate: self.recipe.is_some(),
            created_at: self.created_at,
        }
    }
}

/// A published port, as the database holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Published {
    pub port: NonZeroU16,
    pub host_port: NonZeroU16,
    pub host_address: Option<IpAddr>,
}

impl Published {
    /// What a fork publishes: the same guest port, on a host port of its own.
    pub fn for_fork(&self) -> Publish {
        Publish { port: self.port, host_port: None, host_address: self.host_address }
    }

    pub fn satisfies(&self, request: &Publish) -> bool {
        (self.port, self.host_address) == (request.port, request.host_address)
            && request.host_port.is_none_or(|host_port| host_port == self.host_port)
    }
}

/// Why Ramet suspended a VM that nobody asked it to. The text is stored as the message of its `lastExit`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SuspendCause {
    Idle,
    WaitsForSignal,
    /// Such a VM was not idle, and is never evicted.
    MemoryShort,
    /// Likewise.
    Shutdown,
    Pushed,
    TakenOver,
    /// With which limit was reached.
    Budget(String),
}

impl SuspendCause {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Idle => "it was idle",
            Self::WaitsForSignal => "it waits for a signal",
            Self::MemoryShort => "the host was short of memory",
            Self::Shutdown => "the daemon shut down",
            Self::Pushed => "it is being pushed",
            Self::TakenOver => "another daemon has taken it over",
            Self::Budget(reason) => reason,
        }
    }
}

impl Settings {
    /// Adds to the names of a VM's secrets.
    pub fn add_secrets(&mut self, names: &[String]) -> Result<()> {
        for name in names {
            if !self.secrets.contains(name) {
                self.secrets.push(name.clone());
            }
            if self.secrets.len() > MAX_VM_SECRETS {
                return Err(Error::bad_request(format!("a VM has at most {MAX_VM_SECRETS} secrets")));
            }
        }
        Ok(())
    }
}
