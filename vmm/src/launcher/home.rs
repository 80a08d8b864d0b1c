//! The directory and the sockets that one launcher holds.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ramet_protocol::unix;
use ramet_protocol::vmm::{CONSOLE_FILE, EXIT_FILE, End, vsock_path};
use ramet_snapshot::{Context, Folder, Pool, lock_within};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{Options, warn};
use crate::{Error, Result};

/// How long a launcher that was just killed may take to let go of the directory.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Renamed to [`EXIT_FILE`] at the end. Its block is allocated at the start, as the disk may be full by then.
const EXIT_DRAFT: &str = "exit.partial";
/// The vsock socket of a process that has no API.
const OWN_VSOCK: &str = "vsock";

pub struct Home {
    pub folder: Folder,
    pub pool: Option<Pool>,
    pub api: Option<Socket>,
    pub vsock: Socket,
    directory: Directory,
}

struct Directory {
    path: PathBuf,
    lock: File,
    origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Found,
    Created,
    /// No directory was given, so this one is removed when the process ends.
    Temporary,
}

pub struct Socket {
    pub listener: UnixListener,
    path: PathBuf,
}

impl Home {
    pub fn claim(options: &Options) -> Result<Self> {
        let directory = Directory::claim(options.dir.as_deref())?;
        let pool = options.pool.as_deref().map(Pool::new);
        let open = || -> Result<_> {
            let folder = Folder::open(&directory.path)?.with_pool(pool.clone());
            let api = options.socket.as_deref().map(Socket::bind).transpose()?;
            let vsock = options.socket.as_deref().map_or_else(|| directory.path.join(OWN_VSOCK), vsock_path);
            // The runner of a launcher that was killed listens for a moment longer.
            let is_free =
                || if unix::connect(&vsock).is_ok() { Err(TryLockError::WouldBlock) } else { Ok(()) };
            let _ = lock_within(LOCK_TIMEOUT, is_free);
            let vsock = Socket::bind(&vsock).inspect_err(|_| api.iter().for_each(Socket::remove))?;
            Ok((folder, api, vsock))
        };
        let (folder, api, vsock) = open().inspect_err(|_| directory.release(false))?;
        Ok(Self { folder, pool, api, vsock, directory })
    }

    /// Moves the directory, with all in it, to a path that does not exist yet. The process must have had no
    /// API socket until now.
    pub fn move_to(&mut self, dir: &Path, socket: &Path) -> Result<()> {
        let from = &self.directory.path;
        let vsock = vsock_path(socket);
        renameat_with(CWD, from, CWD, dir, RenameFlags::NOREPLACE).doing(format_args!(
            "move {} to {}",
            from.display(),
            dir.display()
        ))?;
        self.directory.path = dir.to_owned();
        self.vsock.path = dir.join(OWN_VSOCK);
        self.folder = Folder::open(dir)?.with_pool(self.pool.clone());
        self.api = Some(Socket::bind(socket)?);
        fs::rename(&self.vsock.path, &vsock).doing(format_args!("listen on {}", vsock.display()))?;
        self.vsock.path = vsock;
        Ok(())
    }

    pub fn is_temporary(&self) -> bool {
        self.directory.origin == Origin::Temporary
    }

    pub fn clear_exit(&self) {
        let _ = fs::remove_file(self.folder.path().join(EXIT_FILE));
        let _ = fs::write(self.folder.path().join(EXIT_DRAFT), " ");
    }

    fn record_exit(&self, exit: &End) -> io::Result<()> {
        let draft = self.folder.path().join(EXIT_DRAFT);
        let json = serde_json::to_vec(exit)?;
        File::options().write(true).create(true).truncate(false).open(&draft)?.write_all(&json)?;
        fs::rename(draft, self.folder.path().join(EXIT_FILE))
    }

    /// Without an `exit` there was no VM, and the directory goes back to what it was.
    pub fn leave(&self, exit: Option<&End>) {
        self.api.iter().chain([&self.vsock]).for_each(Socket::remove);
        if let Some(exit) = exit {
            self.record_exit(exit).doing("record why the VM ended").unwrap_or_else(warn);
        } else if self.folder.is_empty() {
            for file in [CONSOLE_FILE, EXIT_DRAFT] {
                let _ = fs::remove_file(self.folder.path().join(file));
            }
            self.folder.prune([]).unwrap_or_else(warn);
        }
        self.directory.release(exit.is_some());
    }
}

impl Directory {
    fn claim(named: Option<&Path>) -> Result<Self> {
        let (path, origin) = match named {
            Some(path) if path.is_dir() => (path.to_owned(), Origin::Found),
            Some(path) => (path.to_owned(), Origin::Created),
            None => (temporary_path()?, Origin::Temporary),
        };
        if origin != Origin::Found {
            Folder::create(&path)?;
        }
        let lock = File::open(&path).doing(format_args!("open {}", path.display()))?;
        if !lock_within(LOCK_TIMEOUT, || lock.try_lock()).doing(format_args!("lock {}", path.display()))? {
            return Err(Error::bad_request(format_args!("another ramet-vmm is using {}", path.display())));
        }
        Ok(Self { path, lock, origin })
    }

    fn release(&self, used: bool) {
        let _ = match self.origin {
            Origin::Temporary => fs::remove_dir_all(&self.path),
            Origin::Created if !used => fs::remove_dir(&self.path),
            _ => Ok(()),
        };
        let _ = self.lock.unlock();
    }
}

/// Under `/var/tmp` by default, since `/tmp` is often in RAM and this will hold a disk.
fn temporary_path() -> Result<PathBuf> {
    let mut random = [0; 8];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
        .doing("name a temporary directory")?;
    let parent = std::env::var_os("TMPDIR").map_or_else(|| PathBuf::from("/var/tmp"), PathBuf::from);
    Ok(parent.join(format!("ramet-vmm-{:016x}", u64::from_le_bytes(random))))
}

impl Socket {
    /// Replaces a socket on which nobody listens, and nothing else.
    fn bind(path: &Path) -> Result<Self> {
        let is_stale = || {
            fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
                && unix::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        };
        let listener = match unix::bind(path) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && is_stale() => {
                fs::remove_file(path).and_then(|()| unix::bind(path))
            }
            result => result,
        };
        Ok(Self {
            listener: listener.doing(format_args!("listen on {}", path.display()))?,
            path: path.to_owned(),
        })
    }

    fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }
}
