//! The limits of the HTTP API.

/// The most values in a JSON body, of whatever size.
pub const MAX_JSON_VALUES: usize = 100_000;
/// About the longest message of an error. A longer one loses its middle.
pub const MAX_ERROR_CHARS: usize = 8000;
/// The longest `Idempotency-Key`.
pub const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;
/// How long such a key is remembered, from its first use.
pub const IDEMPOTENCY_KEY_SECONDS: u64 = 24 * 60 * 60;
/// The most keys that are remembered. The oldest go first.
pub const MAX_IDEMPOTENCY_KEYS: u32 = 100_000;
/// The largest reply that is kept with its key.
pub const MAX_STORED_REPLY_BYTES: usize = 1 << 20;
/// How much is kept of all replies together. The oldest go first, and their keys stay.
pub const MAX_STORED_REPLIES_BYTES: usize = 128 << 20;
/// The most VMs and snapshots that one request measures.
pub const MAX_USAGE_IDS: usize = 100;
/// How many of the newest events are kept.
pub const MAX_EVENTS: u32 = 100_000;
/// An event's message is cut to this length.
pub const MAX_EVENT_MESSAGE_CHARS: usize = 1000;
/// How long a watch of files lasts, unless it says, and how long it can last.
pub const DEFAULT_WATCH_SECONDS: u64 = 60 * 60;
pub const MAX_WATCH_SECONDS: u64 = 24 * 60 * 60;
/// The most services that one request starts, stops or restarts.
pub const MAX_SERVICES_AT_ONCE: usize = 32;
/// How many lines of a service's log are read, unless the request says, and how many can be.
pub const DEFAULT_LOG_LINES: u32 = 100;
pub const MAX_LOG_LINES: u32 = 10_000;
/// How long one run of `systemctl` or `journalctl` may take. Ten times this on an emulated host.
pub const SYSTEMCTL_SECONDS: u64 = 300;
/// The largest `config.toml`.
pub const MAX_CONFIG_BYTES: u64 = 64 << 10;
