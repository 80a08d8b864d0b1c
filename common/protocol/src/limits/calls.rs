//! The limits of what a guest's programs ask of the daemon, and of signals.

/// One call, as JSON.
pub const MAX_CALL_BYTES: usize = 32 << 10;
/// A message or a label in a call.
pub const MAX_CALL_TEXT_BYTES: usize = 4096;
/// The programs in a guest that wait for an answer at once.
pub const MAX_CALLERS: usize = 256;
/// The calls that an agent keeps for the daemon after their callers have gone. The oldest gives way.
pub const MAX_QUEUED_CALLS: usize = 256;
/// The calls of a VM under way at once, and the answers that are kept for calls that come twice.
pub const MAX_OPEN_CALLS: usize = MAX_CALLERS + MAX_QUEUED_CALLS;
/// How long a call that can do without the daemon waits for it.
pub const CALL_TIMEOUT_SECONDS: u64 = 5;
/// A VM's calls beyond this wait.
pub const CALL_RATE: Rate = Rate { burst: 1000, per_second: 100 };
/// A guest's own checkpoints beyond this wait.
pub const GUEST_CHECKPOINT_RATE: Rate = Rate { burst: 20, per_second: 1 };
/// Of a VM's `progress` events, and apart from those of its `waiting` events.
pub const GUEST_EVENT_RATE: Rate = Rate { burst: 100, per_second: 1 };
pub const MAX_SIGNAL_NAME_BYTES: usize = 64;
pub const MAX_SIGNAL_DATA_BYTES: usize = 64 << 10;
/// The signals of a VM that no wait has taken. As many taken ones are kept for a crash recovery.
pub const MAX_SIGNALS: usize = 256;
/// The waits of a VM at once.
pub const MAX_WAITS: usize = 64;
/// The idle timeout of a VM that waits for a signal, if its own is longer.
pub const WAITING_IDLE_SECONDS: u64 = 5;

#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub burst: u32,
    pub per_second: u32,
}
