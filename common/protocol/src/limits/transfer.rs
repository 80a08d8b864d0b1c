//! The limits of a snapshot that comes from another host.

use crate::size::{GIB, MIB, Size};

/// The most pages in one piece of a layer, and so the most that one piece unpacks to.
pub const MAX_PIECE_PAGES: u64 = 1024;
/// The largest piece: its pages if they do not compress, and their list.
pub const MAX_PIECE_BYTES: usize = (4 << 20) + (64 << 10);
/// The largest description of a snapshot's record and settings.
pub const MAX_DESCRIPTION_BYTES: usize = 4 << 20;
/// The most layers of a foreign memory, and of a foreign disk.
pub const MAX_FOREIGN_LAYERS: usize = 64;
/// The largest foreign kernel or initrd.
pub const MAX_FOREIGN_BOOT_FILE: Size = Size(2 * GIB);
/// The largest foreign state of vCPUs and devices.
pub const MAX_FOREIGN_STATE: Size = Size(16 * MIB);
/// The longest name of an image, a user or a working directory in foreign settings.
pub const MAX_FOREIGN_TEXT_BYTES: usize = 4096;
/// What an import leaves free on the disk, for the VMs that run.
pub const IMPORT_DISK_RESERVE: Size = Size(64 * MIB);
/// How long either end of an export or an import may be silent.
pub const TRANSFER_SILENCE_SECONDS: u64 = 300;
