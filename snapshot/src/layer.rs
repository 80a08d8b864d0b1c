//! A layer, and the draft that becomes one.

use std::fmt;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rustix::fs::{MemfdFlags, SealFlags, XattrFlags};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use crate::space::WriteBehind;
use crate::{Context, Error, PAGE_SIZE, Pages, Result, sparse};

/// Remembers a file's hash on its inode, so that VMs which share a layer hash it once.
const HASH_ATTRIBUTE: &str = "user.ramet.hash";

/// Random, so that a layer has its name before anything has read its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LayerId(#[serde(with = "serde_bytes")] [u8; 16]);

impl LayerId {
    pub(crate) const NONE: Self = Self([0; 16]);

    pub(crate) fn random() -> Result<Self> {
        let mut bytes = [0; 16];
        getrandom(&mut bytes, GetRandomFlags::empty()).doing("draw a layer's id")?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for LayerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// What a manifest says of a layer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerRecord {
    pub id: LayerId,
    /// The file's length.
    pub length: u64,
    /// How many pages it gave to its stack when it was sealed.
    pub pages: u64,
    pub hash: Option<ByteArray<32>>,
}

/// An immutable sparse file, on disk or in RAM.
#[derive(Debug)]
pub struct Layer {
    id: LayerId,
    length: u64,
    pages: u64,
    file: File,
    in_ram: bool,
    hash: OnceLock<[u8; 32]>,
    /// The result of the first sync. An error is kept, since Linux reports it only once and then marks the
    /// lost pages clean.
    synced: OnceLock<rustix::io::Result<()>>,
}

impl Layer {
    /// Checks the length, since a mapping raises SIGBUS past the end of its file.
    pub fn from_file(record: &LayerRecord, file: File) -> Result<Arc<Self>> {
        let LayerRecord { id, length, pages, hash } = *record;
        let found = length_of(id, &file)?;
        if found != length {
            return Err(Error::Invalid(format!("layer {id} has {found} bytes instead of {length}")));
        }
        let in_ram = rustix::fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let hash = hash.map_or_else(OnceLock::new, |hash| hash.into_array().into());
        Ok(Arc::new(Self { id, length, pages, file, in_ram, hash, synced: OnceLock::new() }))
    }

    pub fn record(&self) -> LayerRecord {
        let hash = self.hash.get().copied().map(ByteArray::new);
        LayerRecord { id: self.id, length: self.length, pages: self.pages, hash }
    }

    pub fn id(&self) -> LayerId {
        self.id
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn pages(&self) -> u64 {
        self.pages
    }

    pub fn is_in_ram(&self) -> bool {
        self.in_ram
    }

    /// Whether both are the same layer in the same file, so that a mapping of one can serve for the other.
    pub fn is(&self, other: &Self) -> bool {
        (self.id, self.in_ram) == (other.id, other.in_ram)
    }

    /// The same layer on a read-only descriptor of its own, which counts as one holder of it.
    pub fn reopen(&self) -> Result<Arc<Self>> {
        let file = File::open(self.path()).doing(format_args!("reopen layer {}", self.id))?;
        if self.in_ram {
            holders::join(&file);
        }
        Self::from_file(&self.record(), file).inspect(|layer| layer.note_synced_if(self.is_synced()))
    }

    /// Whether another VM keeps this layer's RAM in use.
    pub fn has_other_holders(&self) -> bool {
        holders::any_other(&self.file)
    }

    /// A path that leads to the file for as long as this value lives, even if its names are gone.
    pub(crate) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    /// Makes the file durable.
    pub fn sync(&self) -> Result<()> {
        self.synced
            .get_or_init(|| rustix::fs::fsync(&self.file))
            .doing(format_args!("sync layer {}", self.id))
    }

    pub fn is_synced(&self) -> bool {
        self.synced.get() == Some(&Ok(()))
    }

    /// Records that another holder has already made the file durable.
    pub fn note_synced_if(&self, is_synced: bool) {
        if is_synced {
            self.synced.get_or_init(|| Ok(()));
        }
    }

    /// Makes sure that [`Layer::record`] has a hash.
    pub(crate) fn ensure_hash(&self) -> Result<()> {
        if self.hash.get().is_none() {
            let hash = match self.remembered_hash() {
                Some(hash) => hash,
                None => self.read_all(|_, _| Ok(())).doing(format_args!("read layer {}", self.id))?,
            };
            self.note_hash(hash);
        }
        Ok(())
    }

    pub(crate) fn note_hash(&self, hash: [u8; 32]) {
        self.hash.get_or_init(|| hash);
        if let (None, Some(stamp)) = (self.remembered_hash(), self.stamp()) {
            // Only a cache: a file system without attributes means hashing again.
            let _ = rustix::fs::fsetxattr(
                &self.file,
                HASH_ATTRIBUTE,
                &[&hash[..], &stamp].concat(),
                XattrFlags::empty(),
            );
        }
    }

    fn remembered_hash(&self) -> Option<[u8; 32]> {
        let mut value = [0; 48];
        rustix::fs::fgetxattr(&self.file, HASH_ATTRIBUTE, &mut value).ok()?;
        let (hash, stamp) = value.split_first_chunk()?;
        (*stamp == self.stamp()?).then_some(*hash)
    }

    /// Differs once an imported file has been changed.
    fn stamp(&self) -> Option<[u8; 16]> {
        let metadata = self.file.metadata().ok()?;
        Some((i128::from(metadata.mtime()) << 32 | i128::from(metadata.mtime_nsec())).to_le_bytes())
    }

    /// An upper bound on the bytes that [`Layer::read_all`] passes on, found without reading them.
    pub fn data_bytes(&self) -> Result<u64> {
        let runs = sparse::data_runs(&self.file, Pages::covering(0, self.length));
        Ok(runs.doing(format_args!("examine layer {}", self.id))?.count() * PAGE_SIZE)
    }

    /// Passes all data to `visit`, and returns the hash. That covers each page that is not all
    /// zeros, with its offset, so it does not depend on where the file has holes.
    pub fn read_all(&self, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<[u8; 32]> {
        let mut content = blake3::Hasher::new();
        let mut places = blake3::Hasher::new();
        let runs = sparse::data_runs(&self.file, Pages::covering(0, self.length))?;
        sparse::visit_data(&self.file, self.length, runs.iter(), |offset, bytes| {
            content.update(bytes);
            let pages = Pages::covering(offset, bytes.len() as u64);
            places.update(&crate::pages::pack((pages.start..pages.end).map(|page| [page])));
            visit(offset, bytes)
        })?;
        Ok(places.update(content.finalize().as_bytes()).finalize().into())
    }
}

/// How much of the disk, or of RAM, a file takes.
pub fn allocated_bytes(file: &File) -> u64 {
    rustix::fs::fstat(file).map_or(0, |status| status.st_blocks.cast_unsigned() * 512)
}

/// By `fstat`, which unlike the `statx` of `File::metadata` takes no path, so seccomp can allow it.
fn length_of(id: LayerId, file: &File) -> Result<u64> {
    Ok(rustix::fs::fstat(file).doing(format_args!("examine layer {id}"))?.st_size as u64)
}

/// Holders of a layer in RAM each take a shared lock, which ends with their last descriptor.
#[allow(unsafe_code)]
mod holders {
    use std::fs::File;
    use std::os::fd::AsRawFd;

    pub fn join(file: &File) {
        lock(file, libc::F_OFD_SETLK, libc::F_RDLCK);
    }

    pub fn any_other(file: &File) -> bool {
        lock(file, libc::F_OFD_GETLK, libc::F_WRLCK) != libc::F_UNLCK
    }

    /// Returns the kind of lock that the kernel left in the request.
    fn lock(file: &File, command: i32, kind: i32) -> i32 {
        let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        // SAFETY: both commands take a pointer to a `flock`, which outlives the call.
        unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) };
        lock.l_type.into()
    }
}

/// A layer that is still being written.
#[derive(Debug)]
pub struct Draft {
    pub id: LayerId,
    pub file: File,
}

impl Draft {
    pub fn in_ram(pages: u64) -> Result<Self> {
        let create = || -> io::Result<File> {
            let file = File::from(rustix::fs::memfd_create(
                "ramet-layer",
                MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
            )?);
            file.set_len(pages * PAGE_SIZE)?;
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
            Ok(file)
        };
        Ok(Self { id: LayerId::random()?, file: create().doing("create a layer in RAM")? })
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// Writes any amount, with a small and fixed part of it in memory at a time.
    pub(crate) fn streaming_writer(&self) -> impl FnMut(u64, &[u8]) -> io::Result<()> {
        let mut behind = WriteBehind::default();
        move |offset, bytes| {
            self.write(offset, bytes)?;
            behind.wrote(&self.file, bytes.len() as u64)
        }
    }

    /// Ends the writing. `pages` is how many pages the layer gives to its stack.
    pub fn seal(self, pages: u64) -> Result<Arc<Layer>> {
        let length = length_of(self.id, &self.file)?;
        let layer = Layer::from_file(&LayerRecord { id: self.id, length, pages, hash: None }, self.file)?;
        if layer.in_ram {
            // Unlike F_SEAL_WRITE, this neither walks every page nor fails while a mapping remains.
            rustix::fs::fcntl_add_seals(&layer.file, SealFlags::FUTURE_WRITE).doing("seal a layer in RAM")?;
        }
        Ok(layer)
    }
}
