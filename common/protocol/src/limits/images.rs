//! The limits of images and repositories.

use std::time::Duration;

use crate::size::{GIB, MIB, Size};

/// The most that an image's layers, or an archive, unpack to.
pub const MAX_IMAGE_SIZE: Size = Size(128 * GIB);
/// The most layers of an image.
pub const MAX_IMAGE_LAYERS: usize = 256;
/// The most files, directories and links in all of an image's layers.
pub const MAX_IMAGE_ENTRIES: usize = 4_000_000;
/// The most that their names, link targets and extended attributes come to.
pub const MAX_IMAGE_METADATA: Size = Size(512 * MIB);
/// The largest manifest, index or configuration of an image.
pub const MAX_MANIFEST_SIZE: Size = Size(4 * MIB);
/// The largest window of zstd data, which is that of `zstd --long`.
pub const MAX_ZSTD_WINDOW: Size = Size(128 * MIB);
/// The most members of an image's archive.
pub const MAX_ARCHIVE_MEMBERS: usize = 16_384;
/// The most memory that `ramet-fetch` takes for an image.
pub const MAX_FETCH_MEMORY: Size = Size(4 * GIB);
/// How long a registry may be silent, and a credential helper may take.
pub const REGISTRY_TIMEOUT: Duration = Duration::from_secs(60);
/// How often a manifest or a blob is asked for again, after a busy registry or a broken connection.
pub const MAX_REGISTRY_RETRIES: u32 = 5;
/// The most that the waits before those retries come to. A longer `Retry-After` fails the pull at once.
pub const MAX_REGISTRY_WAIT: Duration = Duration::from_secs(120);
/// How long the `debian` image may take to build.
pub const DEBIAN_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long it may take to look a branch or tag up.
pub const GIT_LOOKUP_TIMEOUT: Duration = Duration::from_secs(60);
/// How long it may take to clone a repository.
pub const GIT_CLONE_TIMEOUT: Duration = Duration::from_secs(1800);
/// The largest clone, with its history.
pub const MAX_CLONE_SIZE: Size = Size(32 * GIB);
/// The most of the host's own CA certificates that a guest is given.
pub const MAX_HOST_CERTIFICATES: usize = 256;
