//! The socket of `ramet-vmm --socket PATH [--dir DIR] [--pool DIR]`: HTTP/1.1 with JSON.
//!
//! Once it listens, the process prints one line on standard output. It holds at most one VM, keeps
//! that VM's files in `--dir`, and exits when the VM ends, leaving [`EXIT_FILE`] there. A failed
//! request leaves the VM, or the lack of one, as it was.
//!
//! | route | body | reply |
//! |---|---|---|
//! | `GET /vm` | | [`Status`] |
//! | `GET /console` | | the console log, as text |
//! | `POST /boot` | [`Boot`] | [`Status`] |
//! | `POST /restore` | [`Restore`] | [`Status`] |
//! | `POST /pause`, `/resume` | | [`Status`] |
//! | `POST /freeze`, `/thaw` | | [`Status`], at once, even during another request |
//! | `POST /page-out` | | [`Saved`], once the host can reclaim the guest's memory |
//! | `POST /snapshot` | [`Snapshot`] | [`Saved`], once it is safe on disk |
//! | `POST /suspend` | | [`Saved`], once the VM is safe in `--dir`; the process then exits |
//! | `POST /fork` | [`Fork`] | [`Forked`], once all children run |
//! | `PUT /network` | [`Network`], with the same back end | [`Status`], once it is in force and safe on disk |
//! | `PUT /allowance` | [`Allowance`] | [`Status`], once it is in force |
//! | `PUT /disk` | [`ResizeDisk`] | [`Status`], once the guest has been told and the size is safe on disk |
//! | `POST /sync` | | [`Status`], once `--dir` would survive a power cut |
//! | `POST /kill` | | `{}`; the process then exits |
//!
//! An error is a [`Failure`]. A request whose client hangs up is given up, unless it is all but done.

pub mod client;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::cpu::CpuBaseline;
use crate::net::{Network, Settings};
use crate::size::Size;

/// In a VM's directory: its console output.
pub const CONSOLE_FILE: &str = "console.log";
/// In a VM's directory: one [`crate::net::Refusal`] a line, oldest first. Absent until the first.
pub const REFUSALS_FILE: &str = "refusals.log";
/// In a VM's directory: an [`End`] as JSON. Absent while the VM runs, and if its process was killed.
pub const EXIT_FILE: &str = "exit.json";
/// A runner's cgroup has each of its limits in an extended attribute too, named by this and the limit's
/// file. Those outlast the controllers, which are turned off for systemd to start the daemon again.
pub const CGROUP_LIMIT_ATTRIBUTE: &str = "user.ramet.";

/// A counter that is 1 while a write of the guest's waits for room on the host's disk.
pub const WAITS_FOR_SPACE: &str = "block.waitsForSpace";
/// A counter of what the guest has written to its disk.
pub const WRITTEN_BYTES: &str = "block.writtenBytes";
/// A counter: how much of the guest's memory is in layers in RAM, which its forks may share.
pub const RAM_LAYER_BYTES: &str = "memory.ramLayerBytes";
/// A counter: how much memory is in pieces too small to map, and so was copied in.
pub const COPIED_IN_BYTES: &str = "memory.copiedInBytes";
/// A counter: how much of the guest's changed memory has been copied for its next fork.
pub const COPIED_AHEAD_BYTES: &str = "memory.copiedAheadBytes";
/// A counter: what the guest sent and received in this process before its last reboot, while it had an
/// [`Allowance`]. The device's own counters start again from zero.
pub const EARLIER_NETWORK_BYTES: &str = "earlierNetworkBytes";

/// What every guest's kernel command line starts with. A warm reset tells a panic from a reboot,
/// and no device needs a bounce buffer, which would take 64 MiB in a guest of over 3 GiB. A guest has
/// no PCI, performance counters or AMD-V, and to look for them would only put errors in its log or the host's.
/// A restore sets the TSC and kvm-clock a moment apart, which the clock's watchdog would call a broken TSC.
const KERNEL_ARGS: &str = "console=ttyS0 quiet panic=-1 reboot=acpi,panic_warm pci=off swiotlb=noforce \
                           tsc=nowatchdog initcall_blacklist=pci_arch_init,init_hw_perf_events,svm_init";

/// The start of a guest's kernel command line. An emulated CPU does not speculate, so its guests are
/// spared the mitigations, except those at a baseline: their memory may move to hardware.
pub fn kernel_args(is_emulated: bool, baseline: CpuBaseline) -> String {
    let mitigations = if is_emulated && baseline.is_host() { " mitigations=off" } else { "" };
    format!("{KERNEL_ARGS}{mitigations}")
}

/// The socket that reaches the guest's vsock ports, beside the VMM's own. A client sends
/// `CONNECT <port>\n`, and reads `OK <number>\n` or, if nothing listens there, the end of the stream.
pub fn vsock_path(socket: &Path) -> PathBuf {
    let mut path = socket.as_os_str().to_owned();
    path.push(".vsock");
    path.into()
}

/// Boots a kernel. If the directory already holds a VM, this boots that VM's disk, discards its
/// saved memory, and takes each absent field from its last boot.
///
/// The VMM never writes to the files named here. It links those that have no write permission into
/// the directory, and copies the others.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Boot {
    /// A vmlinux or a bzImage.
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    /// Appended to [`kernel_args`].
    pub args: Option<String>,
    /// Default 1.
    pub cpus: Option<u32>,
    /// Default `host`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_baseline: Option<CpuBaseline>,
    /// Default 512 MiB.
    pub memory: Option<Size>,
    /// A raw image: the first content of `/dev/vda`. Refused if the directory holds a VM.
    pub disk: Option<PathBuf>,
    /// At least the present size, which is the default.
    pub disk_size: Option<Size>,
    /// Laid over the settings of the last boot, or the defaults.
    #[serde(default)]
    pub network: Network,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Restore {
    /// A snapshot's directory; the VMM's own must then hold no VM. When absent, the VM that is
    /// suspended in the VMM's own directory resumes.
    pub snapshot: Option<PathBuf>,
    #[serde(default)]
    pub paused: bool,
    /// Laid over the saved settings before the guest runs.
    #[serde(default)]
    pub network: Network,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Snapshot {
    /// A directory to create.
    pub path: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Fork {
    /// All start, or none.
    pub children: Vec<Child>,
    /// Write the memory that the parent has changed to its directory, and not to a copy in RAM.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub to_disk: bool,
}

/// Grows the disk under a running guest, which is left to grow its own file system.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ResizeDisk {
    /// A multiple of 4 KiB, and at least the present size.
    pub size: Size,
}

/// Stops the network device once its guest has sent and received so much. Frames then wait.
///
/// It is not saved. While a process has one, each guest that it boots, reboots, restores or forks
/// starts with an allowance of zero.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Allowance {
    /// The limit on bytes sent and received together, as the counters count them. Null means no limit.
    pub network_bytes: Option<u64>,
    /// If given, the request is refused unless this is the current runner, since a new runner counts from
    /// zero.
    pub runner_pid: Option<u32>,
}

/// The `--socket` and `--dir` of a process that was started with `--spare`: one line on its standard input.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Place {
    pub socket: PathBuf,
    pub dir: Option<PathBuf>,
}

/// The `--socket` and `--dir` of a fork's process. It shares its parent's `--pool`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Child {
    pub socket: PathBuf,
    pub dir: Option<PathBuf>,
    /// Laid over the parent's settings. The child of a VM on a TAP device needs a back end of its own.
    #[serde(default)]
    pub network: Network,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Forked {
    /// In the order of the request.
    pub pids: Vec<u32>,
    pub seal: SealReport,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Saved {
    /// What this request wrote; layers that were on disk already are shared.
    pub written_bytes: u64,
    pub seal: SealReport,
}

/// What one seal cost.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SealReport {
    /// How long the vCPUs stood still.
    pub pause_micros: u64,
    pub copied_before_pause_bytes: u64,
    pub copied_in_pause_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    /// No VM has been booted or restored yet.
    #[default]
    Empty,
    Running,
    Paused,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub state: State,
    /// Whether `/freeze` has stopped the vCPUs.
    #[serde(default)]
    pub frozen: bool,
    /// Differs from one `GET /vm` to the next, unless a request is stuck.
    pub progress: Option<u64>,
    /// The launcher, which serves this socket. The VM ends with it.
    pub pid: u32,
    /// The confined process that runs the guest.
    pub runner_pid: Option<u32>,
    /// The version of Landlock that confines the runner, if the host has it.
    pub landlock: Option<u32>,
    /// The cgroup that limits the runner, if `--cgroup` was given.
    pub cgroup: Option<PathBuf>,
    pub cpus: u32,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    #[serde(default)]
    pub network: Settings,
    /// See [`Allowance`].
    pub network_allowance: Option<u64>,
    pub counters: BTreeMap<String, u64>,
    /// The phases of the boot, restore or fork that started this VM, in order.
    pub last_start: Vec<Phase>,
    /// The phases of the last fork that this VM was the parent of.
    pub last_fork: Vec<Phase>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Phase {
    pub name: String,
    pub micros: u64,
}

/// The content of [`EXIT_FILE`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct End {
    #[serde(flatten)]
    pub exit: Exit,
    /// As [`EARLIER_NETWORK_BYTES`], if the guest ended itself while it had an [`Allowance`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_bytes: Option<u64>,
}

/// Why a VM's process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "reason")]
pub enum Exit {
    PoweredOff,
    Suspended,
    Killed,
    Panicked,
    Crashed { message: String },
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: FailureCode,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum FailureCode {
    /// 400: the request, or a file that it names, is not usable.
    BadRequest,
    /// 404: no such route.
    NotFound,
    /// 409: not possible in the VM's present state.
    WrongState,
    /// 507: the host's disk is full.
    NoSpace,
    /// 500.
    Internal,
}
