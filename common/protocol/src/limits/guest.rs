//! The limits of a guest's agent.

/// The longest id that a host may give a command.
pub const MAX_COMMAND_ID_BYTES: usize = 128;
/// The most directories that one watch covers. It reports an overflow for those beyond.
pub const MAX_WATCHED_DIRECTORIES: usize = 16_384;
/// How long an image's entry point has to end at a shutdown, and systemd's services by default.
pub const ENTRYPOINT_STOP_SECONDS: u64 = 20;
/// The most requests to stay awake or to be woken that an agent reads.
pub const MAX_WAKE_REQUESTS: usize = 4096;
/// How long other processes have to end at a shutdown.
pub const PROCESS_STOP_SECONDS: u64 = 3;
/// The longest wait before an entry point that keeps failing is started again.
pub const MAX_ENTRYPOINT_DELAY_SECONDS: u64 = 60;
/// How many reads of an entry point's output wait for the console. What follows is left out of it.
pub const MAX_CONSOLE_CHUNKS: usize = 128;
/// How long an agent waits for its disk to have the size that the host announced.
pub const DISK_GROWTH_SECONDS: u64 = 30;
/// The note that an agent keeps with a command.
pub const MAX_COMMAND_NOTE_BYTES: usize = 8 << 10;
/// The most entries that one request describes in full.
pub const MAX_DESCRIBED_ENTRIES: usize = 10_000;
/// How long a guest has to write its changes to its disk before a suspend. Ten times this on an emulated host.
pub const GUEST_FLUSH_SECONDS: u64 = 30;
/// After a command's process has ended, how long a filter of its output, such as `tee`, may do nothing
/// before the command ends without it, and how long it may take in all.
pub const FILTER_IDLE_SECONDS: u64 = 30;
pub const FILTER_SECONDS: u64 = 300;
/// How long the command then waits for a process that may be a background job instead.
pub const BACKGROUND_OUTPUT_SECONDS: u64 = 5;
/// The longest name of a command's owner, and how many of them an agent lists in one reply.
pub const MAX_OWNER_BYTES: usize = 256;
pub const MAX_LISTED_OWNERS: usize = 32;
