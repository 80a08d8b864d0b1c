//! The limits of the daemon's own requests, of webhooks and of the log.

/// How long the daemon waits for a connection to a bucket or a webhook, with its TLS handshake.
pub const OUTBOUND_CONNECT_SECONDS: u64 = 15;
/// How long it waits for a reply to begin, from the start of the request, and then for each piece.
pub const OUTBOUND_READ_SECONDS: u64 = 300;
/// The most webhooks.
pub const MAX_WEBHOOKS: usize = 16;
/// The longest URL of a webhook.
pub const MAX_WEBHOOK_URL_BYTES: usize = 2048;
/// The sizes of a signing key that Standard Webhooks allows.
pub const WEBHOOK_KEY_BYTES: std::ops::RangeInclusive<usize> = 24..=64;
/// The most events that wait for one webhook. Progress is dropped first, and then the oldest.
pub const MAX_WEBHOOK_BACKLOG: u64 = 100_000;
/// How long a receiver has to answer.
pub const WEBHOOK_SECONDS: u64 = 20;
/// How much of its reply is read.
pub const MAX_WEBHOOK_REPLY_BYTES: usize = 64 << 10;
/// The longest wait between two tries, and the longest that a receiver can ask for.
pub const MAX_WEBHOOK_BACK_OFF_SECONDS: u64 = 15;
pub const MAX_WEBHOOK_RETRY_AFTER_SECONDS: u64 = 60 * 60;
