//! The limits of the daemon's own requests, of webhooks and of the log.

/// How long the daemon waits for a connection to a bucket or a webhook, with its TLS handshake.
pub const OUTBOUND_CONNECT_SECONDS: u64 = 15;
/// How long it waits for a reply to begin, from the start of the request, and then for each piece.
pub const OUTBOUND_READ_SECONDS: u64 = 300;
