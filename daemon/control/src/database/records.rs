//! What is recorded of a VM and of a snapshot. Each is also stored as JSON, so a new field needs a
//! default.

use std::collections::BTreeMap;

use ramet_protocol::agent::Entrypoint;
use ramet_protocol::api::{
    Labels, LastExit, Life, Name, Persistence, Policy, Port, Snapshot, SnapshotId, Traffic, Vm, VmId, VmState,
};
use ramet_protocol::cpu::CpuBaseline;
use serde::{Deserialize, Serialize};

use super::{CheckpointRecord, now, unix_millis};
use crate::life::Alarms;
use crate::ports::Published;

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
    /// Running from before the VM's process is started until after it has ended, so that recovery
    /// need look only at these.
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
