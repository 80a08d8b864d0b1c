//! The limits of the E2B adapter.

/// How long a sandbox lives, unless it says, and how long it can live from now.
pub const DEFAULT_SANDBOX_SECONDS: u64 = 300;
pub const MAX_SANDBOX_SECONDS: u64 = 365 * 24 * 60 * 60;
/// The names and values of a sandbox's metadata together.
pub const MAX_SANDBOX_METADATA_BYTES: usize = 64 << 10;
/// How many entries a page of sandboxes or snapshots has, at most and unless the request says.
pub const MAX_SANDBOX_PAGE: u32 = 100;
/// One message of a call to a sandbox. Input is base64 in it.
pub const MAX_RPC_MESSAGE_BYTES: usize = 16 << 20;
/// The files of one upload.
pub const MAX_UPLOAD_FILES: usize = 10_000;
/// What is read of an upload in search of the next file's content.
pub const MAX_UPLOAD_HEADER_BYTES: usize = 1 << 20;
/// The watchers of one sandbox that are polled.
pub const MAX_WATCHERS: usize = 64;
/// The most changes that one poll returns. The rest wait in the guest.
pub const MAX_POLLED_CHANGES: usize = 1024;
/// How long a watcher lasts without being polled.
pub const WATCHER_SECONDS: u64 = 60 * 60;
