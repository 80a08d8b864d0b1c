//! A folder that is being received. Until it is moved it is in `scratch`, which no record names and
//! each start empties.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ramet_base::error::{Error, Result};
use ramet_base::home::Home;
use ramet_base::layout::unless_missing;
use ramet_base::random;
use ramet_protocol::api::Code;
use ramet_protocol::limits::IMPORT_DISK_RESERVE;
use ramet_protocol::net;
use ramet_protocol::size::{MIB, Size};
use ramet_snapshot::{Folder, Layer, Outline, PAGE_SIZE, Staging};
use ramet_store::Settings;
use tracing::warn;

use crate::clean::{Trust, check, clean};
use crate::piece;

/// Every method blocks. Dropping it removes what it has written.
pub struct Incoming {
    staging: Staging,
    scratch: Scratch,
    settings: Settings,
    notices: Vec<String>,
    trust: Trust,
    /// Of the bytes that were announced.
    left: AtomicU64,
}

/// A whole folder, safe on disk, all of whose bytes have their hash. Dropping it removes it.
pub struct Checked {
    folder: Folder,
    _scratch: Scratch,
    pub has_memory: bool,
    /// Cleaned, and in agreement with the folder.
    pub settings: Settings,
    /// What was dropped, for the user.
    pub notices: Vec<String>,
    pub fingerprint: String,
    pub trust: Trust,
}

struct Scratch(PathBuf);

impl Incoming {
    /// Makes every check that needs no layer. `data_bytes` is what the sender says that all pieces
    /// unpack to; it must fit on the disk, and no more is taken.
    pub fn begin(
        home: &Home,
        outline: &Outline,
        foreign: &Settings,
        data_bytes: u64,
        trust: Trust,
    ) -> Result<Self> {
        check(foreign, outline.manifest()).map_err(Error::damaged)?;
        let (settings, notices) = clean(foreign, trust);
        check_room(&home.scratch(), data_bytes)?;
        let scratch =
            Scratch(home.scratch().join(format!("incoming-{:016x}", u64::from_le_bytes(random()?))));
        let mut staging = Staging::create(&scratch.0, outline)?;
        if trust == Trust::Untrusted {
            staging.distrust();
        }
        Ok(Self { staging, scratch, settings, notices, trust, left: data_bytes.into() })
    }

    /// `layer` is an index into [`Outline::layers`]. Pieces may come in any order, from any thread.
    pub fn write(&self, layer: usize, piece: &[u8]) -> Result<()> {
        piece::unpack(piece, self.staging.length(layer)?, |offset, bytes| {
            self.write_pages(layer, offset, bytes)
        })
    }

    /// As [`Self::write`], for pages that are unpacked already.
    pub(crate) fn write_pages(&self, layer: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        let taken = (bytes.len() as u64).next_multiple_of(PAGE_SIZE);
        let left =
            self.left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(taken));
        let left = left.map_err(|_| Error::damaged("it unpacks to more than it says"))?;
        // Others may be filling the disk too.
        if left / MIB != (left - taken) / MIB {
            check_room(&self.scratch.0, 0)?;
        }
        Ok(self.staging.write(layer, offset, bytes)?)
    }

    /// Takes a layer of this host that has the same content, instead of any pieces.
    pub fn share(&mut self, layer: usize, own: &Arc<Layer>) -> Result<()> {
        Ok(self.staging.share(layer, own)?)
    }

    /// Reads every layer back, and compares it with its hash.
    pub fn finish(self) -> Result<Checked> {
        let Self { staging, scratch, settings, notices, trust, .. } = self;
        // No TAP device and no DNS server: those are the other host's.
        let egress = settings.policy.egress.clone();
        let rate_limits = settings.policy.rate_limits;
        let folder = staging.finish(net::Settings { egress, rate_limits, ..net::Settings::default() })?;
        let outline = Outline::of(&folder.load()?)?;
        let has_memory = outline.manifest().has_memory();
        let fingerprint = outline.fingerprint()?;
        Ok(Checked { folder, _scratch: scratch, has_memory, settings, notices, fingerprint, trust })
    }
}

impl Checked {
    /// Blocks until no power cut can undo it. A durable record must name `path` already.
    pub fn move_to(self, path: &Path) -> Result<()> {
        self.folder.move_to(path)?;
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        unless_missing(std::fs::remove_dir_all(&self.0)).unwrap_or_else(|error| warn!("{error}"));
    }
}

fn check_room(path: &Path, bytes: u64) -> Result<()> {
    let disk = rustix::fs::statvfs(path)?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    let needed = bytes.saturating_add(IMPORT_DISK_RESERVE.0);
    if free >= needed {
        return Ok(());
    }
    let free = Size(free / MIB * MIB);
    let needed = Size(needed.div_ceil(MIB).saturating_mul(MIB));
    let message =
        format!("it needs {needed} of free disk space, and the data directory has {free}; free some");
    Err(Error::new(Code::NoSpace, message))
}
