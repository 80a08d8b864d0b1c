//! The data directory: where each thing is, and the lock that gives it to one daemon.

use std::env;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, Pid};

use crate::error::{Context, Error, Result};

/// A log is rotated at this size. One old log is kept.
pub(crate) const MAX_LOG_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

/// Held by the one daemon of a data directory.
pub struct Lock {
    _file: File,
}

/// The process that holds the [`Lock`].
pub struct Holder {
    /// Unknown if it is in another pid namespace.
    pub pid: Option<Pid>,
}

impl Home {
    /// `$RAMET_HOME`, or else `ramet` in the user's XDG data directory.
    pub fn from_env() -> Result<Self> {
        let var = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let path = var("RAMET_HOME")
            .or_else(|| Some(var("XDG_DATA_HOME")?.join("ramet")))
            .or_else(|| Some(env::home_dir()?.join(".local/share/ramet")))
            .ok_or_else(|| Error::internal("cannot find a data directory; set RAMET_HOME"))?;
        Self::at(&path)
    }

    pub fn at(path: &Path) -> Result<Self> {
        // The VMM is given paths in JSON.
        if path.to_str().is_none() {
            return Err(Error::bad_request(format!("the data directory's path {path:?} is not UTF-8")));
        }
        std::path::absolute(path).map(Self).context(format!("cannot find {}", path.display()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The TLS certificate that the daemon signs for itself.
    pub fn own_certificate(&self) -> PathBuf {
        self.path().join("tls/certificate.pem")
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("ramet.sock")
    }

    pub fn daemon_log(&self) -> PathBuf {
        self.0.join("daemon.log")
    }

    fn lock_file(&self) -> PathBuf {
        self.0.join("daemon.lock")
    }

    /// Makes the directory if it is missing, with access for its owner only.
    pub fn create(&self) -> Result<()> {
        private_directory(&self.0).context(format!("cannot make the data directory {}", self.0.display()))
    }

    /// Returns nothing if another process has the lock.
    ///
    /// It is a POSIX record lock because children do not inherit those, and because anyone can ask
    /// who holds one without taking it.
    pub fn lock(&self) -> Result<Option<Lock>> {
        let what = format!("cannot lock {}", self.lock_file().display());
        let file =
            File::options().append(true).create(true).mode(0o600).open(self.lock_file()).context(&what)?;
        match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Some(Lock { _file: file })),
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            Err(error) => Err(error).context(what),
        }
    }

    /// Not for the holder itself to call: closing the file would drop its lock.
    pub fn holder(&self) -> Result<Option<Holder>> {
        let what = format!("cannot read {}", self.lock_file().display());
        let file = match File::open(self.lock_file()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file.context(&what)?,
        };
        let lock = rustix::process::fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)).context(what)?;
        Ok(lock.map(|lock| Holder { pid: lock.pid }))
    }
}

pub fn private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Replaces a small file, which only its owner may read, all at once.
pub fn write_private(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)
}

/// Opens a log to add to it.
pub fn open_log(path: &Path) -> Result<File> {
    let what = format!("cannot open {}", path.display());
    if fs::metadata(path).is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        // This fails if another process has just done it, and a long log is no reason to stop.
        let _ = fs::rename(path, path.with_extension("log.old"));
    }
    File::options().append(true).create(true).mode(0o600).open(path).context(what)
}
