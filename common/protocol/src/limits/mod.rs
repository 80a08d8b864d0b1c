//! The one table of limits.

mod access;
mod api;
mod bucket;
mod budgets;
mod builds;
mod calls;
mod durable;
mod e2b;
mod guest;
mod history;
mod hooks;
mod host;
mod images;
mod specs;
mod ssh;
mod transfer;

pub use access::*;
pub use api::*;
pub use bucket::*;
pub use budgets::*;
pub use builds::*;
pub use calls::*;
pub use durable::*;
pub use e2b::*;
pub use guest::*;
pub use history::*;
pub use hooks::*;
pub use host::*;
pub use images::*;
pub use specs::*;
pub use ssh::*;
pub use transfer::*;

use crate::size::{GIB, MIB, Size};

/// The most vCPUs of a VM.
pub const MAX_CPUS: u32 = 32;
/// The least memory in which the guest kernel starts its agent.
pub const MIN_MEMORY: Size = Size(64 * MIB);
/// The most memory of a VM.
pub const MAX_MEMORY: Size = Size(128 * GIB);
/// The largest disk of a VM.
pub const MAX_DISK: Size = Size(1024 * GIB);
/// In a cgroup, a runner may use this many times its guest's memory: the guest's own pages, the layer
/// that a seal copies them to, and the holes that it fills in the layers below.
pub const RUNNER_MEMORY_FACTOR: u64 = 3;
/// And this much more, for itself and its sockets.
pub const RUNNER_SPARE_MEMORY: Size = Size(256 * MIB);
/// The CPUs that it may use beside its vCPUs: one each for its main, disk, devices and warm-up threads,
/// and one for KVM's own. A cgroup that has spent its quota stops all its threads, so with any less a
/// seal or a download would stall the guest.
pub const RUNNER_SPARE_CPUS: u32 = 5;
/// The threads that it and KVM may have beside its vCPUs.
pub const RUNNER_SPARE_THREADS: u32 = 16;
/// The most children of one fork.
pub const MAX_FORK_COUNT: u32 = 256;
/// The longest kernel command line that a caller may give; the VMM adds its own part.
pub const MAX_KERNEL_ARGS_BYTES: usize = 1536;
/// The largest request, head and body, on a VMM's socket.
pub const MAX_VMM_REQUEST_BYTES: usize = 1 << 20;
/// The most clients of a VMM's socket at once.
pub const MAX_VMM_CLIENTS: usize = 64;
/// The most vsock connections of a VM. Further clients wait until one ends.
pub const MAX_VSOCK_CONNECTIONS: usize = MAX_PORT_CONNECTIONS + MAX_AGENT_CONNECTIONS / 2;
/// The longest `CONNECT <port>` line, with its newline.
pub const MAX_VSOCK_HANDSHAKE_BYTES: usize = 32;
/// The most that a VMM holds for one vsock client that does not read.
pub const MAX_VSOCK_BACKLOG_BYTES: u32 = 256 << 10;
/// A vsock connection that has carried this much is a bulk transfer, and gets larger buffers.
pub const VSOCK_BULK_THRESHOLD_BYTES: u32 = 4 << 20;
/// The credit window of a bulk transfer, and so the most that either end holds for its reader.
pub const VSOCK_BULK_WINDOW_BYTES: u32 = 1 << 20;
/// How many connections a VMM gives that window at once. The others keep [`MAX_VSOCK_BACKLOG_BYTES`].
pub const MAX_VSOCK_BULK_CONNECTIONS: usize = 16;
/// The most TCP connections, UDP sockets, pings and DNS queries that a guest has open through its NAT.
pub const MAX_FLOWS: usize = 4096;
/// The most that a NAT holds, of all flows together, for peers that do not read.
pub const MAX_NAT_BACKLOG_BYTES: usize = 32 << 20;
/// How much of the host's /etc/hosts, and how many of its names, a guest's DNS knows.
pub const MAX_HOSTS_FILE_BYTES: u64 = 64 << 10;
pub const MAX_HOSTS_NAMES: usize = 1024;
/// The most allow and deny rules of a VM together.
pub const MAX_EGRESS_RULES: usize = 1024;
/// The most DNS servers that a VM's queries are relayed to.
pub const MAX_DNS_SERVERS: usize = 3;
/// How many pairs of name and address a VM remembers from its DNS answers, for its egress rules.
pub const MAX_REMEMBERED_ANSWERS: usize = 4096;
/// The most refusals that a VM logs in a second. The others are only counted.
pub const MAX_LOGGED_REFUSALS_PER_SECOND: u32 = 20;
/// A log of refusals is cut to its newer half when it reaches this size.
pub const MAX_REFUSAL_LOG_BYTES: u64 = 256 << 10;
/// The most console output that waits for a slow reader. What follows is dropped.
pub const MAX_CONSOLE_BACKLOG_BYTES: usize = 64 << 10;
/// A console log is cut to its newer half when it reaches this size.
pub const MAX_CONSOLE_LOG_BYTES: u64 = 2 * MIB;
/// The largest message between the host and an agent, and so the longest command or directory listing.
pub const MAX_AGENT_FRAME_BYTES: usize = 4 << 20;
/// The most connections that an agent serves at once.
pub const MAX_AGENT_CONNECTIONS: usize = 1024;
/// The most ports that a VM publishes.
pub const MAX_PUBLISHED_PORTS: usize = 64;
/// The most connections to a VM through its published ports and the gateway together. More wait.
pub const MAX_PORT_CONNECTIONS: usize = 1024;
/// How many connections wait at a host port, if the host's `net.core.somaxconn` allows it.
pub const PORT_BACKLOG: i32 = 4096;
/// How long connections wait for a guest's server that accepts none.
pub const PORT_ACCEPT_SECONDS: u64 = 30;
/// How long a connection to a guest's port may be silent once one side has finished sending.
pub const HALF_CLOSED_PORT_SECONDS: u64 = 120;
/// The most clients of the gateway at once, not counting those that have upgraded. More wait.
pub const MAX_GATEWAY_CONNECTIONS: usize = 4096;
/// How long the gateway waits for the head of a client's next request.
pub const GATEWAY_IDLE_SECONDS: u64 = 120;
/// The most that an agent may send in answer to a greeting, a shutdown or the query for its wake requests.
pub const MAX_SHORT_EXCHANGE_BYTES: usize = 64 << 10;
/// The most JSON values in an agent's reply. Each takes far more memory than the bytes that it came in.
pub const MAX_AGENT_REPLY_VALUES: usize = 250_000;
/// The most units of systemd in one answer.
pub const MAX_LISTED_UNITS: usize = 20_000;
/// The most commands that run in a VM at once.
pub const MAX_RUNNING_COMMANDS: usize = 1024;
/// How much of a command's newest output is kept for a client that attaches later.
pub const MAX_KEPT_OUTPUT_BYTES: usize = 1 << 20;
/// How many ended commands a guest remembers.
pub const MAX_ENDED_COMMANDS: usize = 64;
/// How much output a guest keeps of all its ended commands together.
pub const MAX_ENDED_OUTPUT_BYTES: usize = 4 << 20;
/// The largest file that is read or written as JSON. An archive has no limit.
pub const MAX_JSON_FILE: Size = Size(32 * MIB);
/// The largest message from a client on a WebSocket.
pub const MAX_STREAM_MESSAGE_BYTES: usize = 4 << 20;
/// How long a command has to read what a client sent before it left: on a WebSocket, or over SSH without a
/// terminal.
pub const LAST_INPUT_SECONDS: u64 = 10;
/// The most entries in the listing of a directory.
pub const MAX_DIRECTORY_ENTRIES: usize = 50_000;
/// The most output, of both streams together, in the reply to an awaited command.
pub const MAX_EXEC_AWAIT_OUTPUT_BYTES: usize = 16 << 20;
/// The longest name of a VM or snapshot: a DNS label.
pub const MAX_NAME_BYTES: usize = 63;
/// The largest JSON body of a lifecycle request to the daemon.
pub const MAX_API_BODY_BYTES: usize = 1 << 20;
/// The most bytes in the names and values of a VM's environment.
pub const MAX_VM_ENV_BYTES: usize = 64 << 10;
/// How long a guest has to answer once it is started. Ten times this on an emulated host.
pub const GUEST_START_SECONDS: u64 = 30;
/// How long a guest has to shut down before its power is cut. Ten times this on an emulated host.
pub const GUEST_STOP_SECONDS: u64 = 30;
/// A guest that is still writing to its disk has up to this many times as long to flush or to shut down.
pub const MAX_WRITING_FACTOR: u32 = 10;
/// How many deleted VMs and snapshots are remembered, so that deleting one again succeeds.
pub const MAX_REMEMBERED_DELETIONS: u32 = 10_000;
/// The longest idle timeout, short of never: a year.
pub const MAX_IDLE_TIMEOUT_SECONDS: u64 = 365 * 24 * 60 * 60;
/// A VM whose vCPUs together want more of one CPU than this is not idle.
pub const BUSY_CPU_PERCENT: u32 = 10;
/// How long a silent connection keeps its VM awake while its client may be waiting for an answer.
pub const MAX_ANSWER_WAIT: std::time::Duration = std::time::Duration::from_secs(60 * 60);
/// The part of the host's memory that is kept free, unless `memoryReserve` says otherwise.
pub const MEMORY_RESERVE_PERCENT: u64 = 10;
/// What a VM needs above that reserve to be started.
pub const MEMORY_TO_START: Size = Size(16 * MIB);
/// The highest priority of what is sticky.
pub const MAX_PRIORITY: u8 = 10;
/// The most labels of a VM or snapshot, and the longest value of one.
pub const MAX_LABELS: usize = 64;
pub const MAX_LABEL_BYTES: usize = 256;
/// The most entries that one page of a list can be asked to have.
pub const MAX_PAGE_ENTRIES: u32 = 1000;
/// The most CPUs for guests that an emulated host gets unasked; each takes 250 timer ticks a second.
pub const MAX_DEFAULT_EMULATOR_CPUS: usize = 8;
/// The most CPUs for guests in an emulated host, whose kernel has 32 with the one that runs none.
pub const MAX_EMULATOR_CPUS: usize = 31;
/// The least memory of an emulated host.
pub const MIN_EMULATOR_MEMORY: Size = Size(512 * MIB);
/// The most memory that an emulated host gets unasked; each GiB adds to its boot time.
pub const MAX_DEFAULT_EMULATOR_MEMORY: Size = Size(16 * GIB);
/// The most memory of an emulated host, whose CPU has 40 address bits.
pub const MAX_EMULATOR_MEMORY: Size = Size(512 * GIB);
/// The largest disk of an emulated host.
pub const MAX_EMULATED_DISK: Size = Size(1024 * GIB);
/// How long an emulated host may take to boot, and then its daemon to listen.
pub const EMULATOR_BOOT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);
/// How long the daemon in an emulated host has to suspend its VMs once the outer process has died.
pub const EMULATOR_ORPHAN_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(600);
/// The most connections that one listener forwards into an emulated host at once; more wait.
pub const MAX_FORWARDED_CONNECTIONS: usize = 1024;
/// The most bytes on their way in each direction of a forwarded connection.
pub const FORWARD_WINDOW_BYTES: usize = 256 << 10;

/// Says why no VM can have this many vCPUs and this much memory, if that is so.
pub fn check_machine(cpus: u32, memory: Size) -> Result<(), String> {
    if !(1..=MAX_CPUS).contains(&cpus) {
        return Err(format!("a VM has 1 to {MAX_CPUS} vCPUs, not {cpus}"));
    }
    if !(MIN_MEMORY..=MAX_MEMORY).contains(&memory) {
        return Err(format!("a VM has {MIN_MEMORY} to {MAX_MEMORY} of memory, not {memory}"));
    }
    if !memory.0.is_multiple_of(MIB) {
        return Err(format!("memory is a whole number of MiB, which {memory} is not"));
    }
    Ok(())
}

/// Says why no VM can have a disk of this size, if that is so.
pub fn check_disk(disk: Size) -> Result<(), String> {
    if disk > MAX_DISK {
        return Err(format!("a disk has at most {MAX_DISK}, not {disk}"));
    }
    if !disk.0.is_multiple_of(MIB) {
        return Err(format!("a disk is a whole number of MiB, which {disk} is not"));
    }
    Ok(())
}
