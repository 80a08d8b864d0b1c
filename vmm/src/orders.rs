//! What a launcher asks of its runner. Both are one build, so none of this is versioned.

use std::collections::BTreeMap;

use ramet_protocol::net::RateLimits;
use ramet_protocol::vmm::{Phase, SealReport};
use ramet_snapshot::{Change, LayerId, Manifest, StackRecord};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The first message, which has no answer. Descriptor: `/dev/kvm`.
#[derive(Serialize, Deserialize)]
pub struct Prepare;

/// The second message; the answer is [`Started`]. A manifest with memory is restored, one without
/// is booted.
///
/// Descriptors: the console, the vsock listener, the event that calls for the launcher's attention, the
/// freezer's pipe, the TAP device or else the log of refusals, each layer, the disk's top if it is named
/// here, and the memory's.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub manifest: Manifest,
    pub top: Option<LayerId>,
    pub memory_top: LayerId,
    pub conditions: StartConditions,
    /// If so, the runner answers before it restores the vCPUs, and so before the guest's clocks start. The third
    /// message then is the [`StartConditions`] that counts, and has the same answer.
    pub is_standby: bool,
    /// A test mode: compare all memory with its stack inside the pause of each seal.
    pub check_seals: bool,
    pub is_emulated: bool,
    /// Whether KVM may be asked to fill a restored guest's page tables ahead.
    pub may_pre_fault: bool,
}

/// The conditions under which a guest starts to run.
#[derive(Clone, Serialize, Deserialize)]
pub struct StartConditions {
    pub wiring: Wiring,
    /// Whether the network waits for an [`Order::Allow`].
    pub has_allowance: bool,
    pub paused: bool,
}

/// A VM's network settings, as they apply on this host.
#[derive(Clone, Serialize, Deserialize)]
pub struct Wiring {
    /// Absent for a TAP device.
    pub nat: Option<ramet_net::Config>,
    pub needs_device: bool,
    pub limits: RateLimits,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    /// Where the guest's memory is in the runner's address space.
    pub memory_address: u64,
    /// The version of Landlock that is in force.
    pub landlock: Option<u32>,
    pub phases: Vec<Phase>,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Pause,
    Resume,
    /// Descriptors: the memory's next top for a fork, or else a file for its changes; and the disk's next top if
    /// it is named here. The answer is [`Sealed`].
    Seal {
        memory: LayerId,
        top: Option<LayerId>,
        purpose: Purpose,
    },
    /// Seals the disk alone, and tells the guest that it now has `pages`. Descriptor: the next top.
    /// The answer is the disk's [`Change`].
    GrowDisk {
        top: LayerId,
        pages: u64,
    },
    /// The folder names the present top, durably, so the guest's flushes may complete.
    Settled,
    /// The answer lists the pages that the guest has freed, which both sides take out of the stack.
    Trim,
    /// Other layers with the same content. Descriptors: the disk's layers, then the memory's.
    Rebase {
        disk: Option<StackRecord>,
        memory: StackRecord,
    },
    /// Frees all private memory that the layers have a copy of, in one pause, however busy the guest is.
    RemapAll,
    /// Another policy and other limits, on the same back end.
    Rewire(Wiring),
    /// The network's allowance, in bytes since this runner started.
    Allow(Option<u64>),
    /// The answer is [`Counters`].
    Count,
}

/// What a seal is for, which decides where the changed memory goes.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// Into the memory's top, which is in RAM and has much of it already.
    Share,
    /// Straight into a file, which takes next to no memory.
    Save,
    /// The same, and the guest stays paused.
    Suspend,
}

pub type Counters = BTreeMap<String, u64>;

#[derive(Serialize, Deserialize)]
pub struct Sealed {
    pub memory: Change,
    pub disk: Change,
    pub state: ByteBuf,
    pub report: SealReport,
    pub phases: Vec<Phase>,
}

/// How a guest ended itself, as the runner's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    PoweredOff = 10,
    Rebooted = 11,
    Panicked = 12,
}

impl Ending {
    pub fn from_status(status: i32) -> Option<Self> {
        [Self::PoweredOff, Self::Rebooted, Self::Panicked].into_iter().find(|ending| *ending as i32 == status)
    }
}
