//! The limits of builds, stored images and secrets.

/// The longest name of an image.
pub const MAX_IMAGE_NAME_BYTES: usize = 512;
/// The largest archive that can be imported as an image.
pub const MAX_IMPORTED_ARCHIVE: crate::size::Size = super::MAX_DISK;
/// The longest line between the daemon and its fetcher.
pub const MAX_FETCHER_LINE_BYTES: u64 = 16 << 20;
/// How many updates wait for a client that does not read them. Later output is dropped.
pub const MAX_WAITING_UPDATES: usize = 1024;
/// The most output in one update.
pub const MAX_UPDATE_OUTPUT_BYTES: usize = 16 << 10;
/// How many of a layer's last updates a client is shown when it joins a build that is under way.
pub const MAX_REPLAYED_UPDATES: usize = 128;
/// How much of a failed step's last output, and of its command, the error quotes.
pub const MAX_QUOTED_OUTPUT_CHARS: usize = 1500;
pub const MAX_QUOTED_COMMAND_CHARS: usize = 400;
/// The most secrets of a daemon, and of one VM.
pub const MAX_SECRETS: usize = 10_000;
pub const MAX_VM_SECRETS: usize = 64;
/// How many hashes of a secret's former values are kept for masking, the newest first. A value has one for
/// each way to write it, such as each of its lines.
pub const MAX_FORMER_SECRET_HASHES: usize = 100;
/// A shorter line of a secret is masked only as part of the whole value.
pub const MIN_MASKED_LINE_BYTES: usize = 8;
/// Text is cut to this length before it is masked. No field that is masked shows more.
pub const MAX_MASKED_TEXT_BYTES: usize = 8 << 10;
pub const MAX_SECRET_NAME_BYTES: usize = 128;
/// The longest value of a secret.
pub const MAX_SECRET_BYTES: usize = 16 << 10;
/// How long a guest has to be ready, unless the request says. Ten times this on an emulated host.
pub const READY_SECONDS: u64 = 120;
/// The longest that a request can ask to wait for that.
pub const MAX_READY_SECONDS: u64 = 24 * 60 * 60;
/// How long a branch's lookup may take before its recorded commit is used instead.
pub const STALE_LOOKUP_SECONDS: u64 = 10;
