//! The limits of a VM's history. Each sort of event has its own, so that none pushes out another.

/// How many of the newest starts and exits of commands are kept for each VM.
pub const MAX_HISTORY_COMMAND_EVENTS: u32 = 20_000;
/// How many of its checkpoints are listed.
pub const MAX_HISTORY_CHECKPOINTS: u32 = 10_000;
/// How many of its guest's reports of progress are.
pub const MAX_HISTORY_PROGRESS_EVENTS: u32 = 1000;
/// How many of its waits and signals are.
pub const MAX_HISTORY_SIGNAL_EVENTS: u32 = 2000;
/// How many of its guest's reports of spending are.
pub const MAX_HISTORY_SPENDING_EVENTS: u32 = 10_000;
/// How many of all its other events are.
pub const MAX_HISTORY_LIFE_EVENTS: u32 = 10_000;
/// How long the history of a deleted VM is kept, and of how many such VMs.
pub const DELETED_HISTORY_SECONDS: u64 = 7 * 24 * 60 * 60;
pub const MAX_DELETED_HISTORIES: u32 = 10_000;
/// A command's text is cut to this length.
pub const MAX_RECORDED_COMMAND_CHARS: usize = 1000;
/// How many commands with no client each have a connection that waits for their exit. The daemon asks
/// after the others from time to time.
pub const MAX_AWAITED_COMMANDS: usize = 128;
/// How much of each command's text an agent lists.
pub const LISTED_COMMAND_CHARS: usize = 200;
