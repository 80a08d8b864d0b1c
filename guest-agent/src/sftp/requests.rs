//! What each SFTP request does. A change is on disk before its reply, and written data once its file is closed.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Metadata, ReadDir};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use ramet_protocol::limits::{MAX_SFTP_HANDLES, MAX_SFTP_PACKET_BYTES};
use rustix::fs::{CWD, Mode, OFlags, RenameFlags, StatVfs, fstatvfs, renameat_with, statvfs};
use rustix::io::Errno;

use super::attributes::{self, Attributes};
use super::open_file::OpenFile;
use super::success;
use super::wire::{Fields, Packet};
use crate::durable::sync_entry;
use crate::invalid;
use crate::process::{Accounts, User};

const OPEN: u8 = 3;
const CLOSE: u8 = 4;
const READ: u8 = 5;
const WRITE: u8 = 6;
const LSTAT: u8 = 7;
const FSTAT: u8 = 8;
const SETSTAT: u8 = 9;
const FSETSTAT: u8 = 10;
const OPENDIR: u8 = 11;
const READDIR: u8 = 12;
const REMOVE: u8 = 13;
const MKDIR: u8 = 14;
const RMDIR: u8 = 15;
const REALPATH: u8 = 16;
const STAT: u8 = 17;
const RENAME: u8 = 18;
const READLINK: u8 = 19;
const SYMLINK: u8 = 20;
const HANDLE: u8 = 102;
const DATA: u8 = 103;
const NAME: u8 = 104;
const ATTRS: u8 = 105;
const EXTENDED: u8 = 200;
const EXTENDED_REPLY: u8 = 201;

pub const EXTENSIONS: [(&str, &str); 8] = [
    ("posix-rename@openssh.com", "1"),
    ("statvfs@openssh.com", "2"),
    ("fstatvfs@openssh.com", "2"),
    ("hardlink@openssh.com", "1"),
    ("fsync@openssh.com", "1"),
    ("lsetstat@openssh.com", "1"),
    ("limits@openssh.com", "1"),
    ("expand-path@openssh.com", "1"),
];

/// Leaves room in a packet for the other fields.
const MAX_DATA_BYTES: usize = MAX_SFTP_PACKET_BYTES - 1024;
const ENTRIES_AT_ONCE: usize = 100;

#[derive(Default)]
pub struct Session {
    handles: BTreeMap<[u8; 8], Handle>,
    last_handle: u64,
    /// The file that the last request wrote to. Any other request must find it at its full length.
    last_written: Option<[u8; 8]>,
}

enum Handle {
    File(OpenFile),
    Directory(ReadDir),
}

impl Session {
    pub fn answer(&mut self, kind: u8, id: u32, fields: &mut Fields) -> io::Result<Packet> {
        let describe = |status: Metadata| Ok(attributes::put(Packet::new(ATTRS, id), &status));
        if kind == WRITE {
            return self.write(fields).map(|()| success(id));
        }
        self.catch_up()?;
        match kind {
            OPEN => return self.keep(id, || open(fields).map(Handle::File)),
            OPENDIR => return self.keep(id, || fs::read_dir(fields.path()?).map(Handle::Directory)),
            READ => return read(id, self.file(fields)?, fields.u64()?, fields.u32()?),
            READDIR => return self.list(id, fields),
            STAT => return describe(fields.path()?.metadata()?),
            LSTAT => return describe(fields.path()?.symlink_metadata()?),
            FSTAT => return describe(self.file(fields)?.metadata()?),
            REALPATH => return Ok(name(id, &real_path(fields.path()?)?)),
            READLINK => return Ok(name(id, &fields.path()?.read_link()?)),
            EXTENDED => return self.extended(id, fields),
            CLOSE => match self.handles.remove(fields.bytes()?).ok_or_else(no_such_handle)? {
                Handle::File(file) => file.close()?,
                Handle::Directory(_) => {}
            },
            SETSTAT => set_attributes(fields, true)?,
            FSETSTAT => {
                let file = self.file(fields)?;
                Attributes::read(fields)?.give_to_file(file)?;
            }
            REMOVE => change(fields.path()?, fs::remove_file)?,
            MKDIR => {
                let path = fields.path()?;
                let mode = Attributes::read(fields)?.mode.unwrap_or(0o777);
                change(path, |path| DirBuilder::new().mode(mode).create(path))?;
            }
            RMDIR => change(fields.path()?, fs::remove_dir)?,
            RENAME => {
                give_name(fields, |from, to| Ok(renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?))?
            }
            // The target comes first: clients follow OpenSSH, which has the draft's order reversed.
            SYMLINK => give_name(fields, |target, link| symlink(target, link))?,
            _ => return Err(unsupported(kind)),
        }
        Ok(success(id))
    }

    fn extended(&mut self, id: u32, fields: &mut Fields) -> io::Result<Packet> {
        match fields.bytes()? {
            b"posix-rename@openssh.com" => give_name(fields, |from, to| fs::rename(from, to))?,
            b"hardlink@openssh.com" => give_name(fields, |from, to| fs::hard_link(from, to))?,
            b"fsync@openssh.com" => self.file(fields)?.sync_all()?,
            b"lsetstat@openssh.com" => set_attributes(fields, false)?,
            b"statvfs@openssh.com" => return Ok(file_system(id, &statvfs(fields.path()?)?)),
            b"fstatvfs@openssh.com" => return Ok(file_system(id, &fstatvfs(self.file(fields)?)?)),
            b"expand-path@openssh.com" => return Ok(name(id, &real_path(&expand(fields.path()?)?)?)),
            b"limits@openssh.com" => {
                let limits = [MAX_SFTP_PACKET_BYTES, MAX_DATA_BYTES, MAX_DATA_BYTES, MAX_SFTP_HANDLES];
                return Ok(numbers(id, &limits.map(|limit| limit as u64)));
            }
            other => return Err(unsupported(format_args!("{:.64}", String::from_utf8_lossy(other)))),
        }
        Ok(success(id))
    }

    fn write(&mut self, fields: &mut Fields) -> io::Result<()> {
        let handle: [u8; 8] = fields.bytes()?.try_into().map_err(|_| no_such_handle())?;
        if self.last_written != Some(handle) {
            self.catch_up()?;
        }
        let Some(Handle::File(file)) = self.handles.get_mut(&handle) else { return Err(no_such_handle()) };
        self.last_written = Some(handle);
        let offset = fields.u64()?;
        file.write(fields.bytes()?, offset)
    }

    fn catch_up(&mut self) -> io::Result<()> {
        match self.last_written.take().and_then(|handle| self.handles.get_mut(&handle)) {
            Some(Handle::File(file)) => file.catch_up(),
            _ => Ok(()),
        }
    }

    fn keep(&mut self, id: u32, open: impl FnOnce() -> io::Result<Handle>) -> io::Result<Packet> {
        if self.handles.len() >= MAX_SFTP_HANDLES {
            return Err(io::Error::other(format!("a session has at most {MAX_SFTP_HANDLES} files open")));
        }
        self.last_handle += 1;
        self.handles.insert(self.last_handle.to_be_bytes(), open()?);
        Ok(Packet::new(HANDLE, id).bytes(self.last_handle.to_be_bytes()))
    }

    fn file(&self, fields: &mut Fields) -> io::Result<&File> {
        match self.handles.get(fields.bytes()?) {
            Some(Handle::File(open)) => Ok(open.file()),
            _ => Err(no_such_handle()),
        }
    }

    fn list(&mut self, id: u32, fields: &mut Fields) -> io::Result<Packet> {
        let Some(Handle::Directory(entries)) = self.handles.get_mut(fields.bytes()?) else {
            return Err(no_such_handle());
        };
        let described =
            entries.map(|entry| entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?))));
        let still_there =
            described.filter(|entry| !entry.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound));
        let batch: Vec<_> = still_there.take(ENTRIES_AT_ONCE).collect::<io::Result<_>>()?;
        if batch.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let accounts = Accounts::read();
        Ok(batch.iter().fold(Packet::new(NAME, id).u32(batch.len() as u32), |packet, (name, status)| {
            attributes::put(
                packet.bytes(name.as_bytes()).bytes(attributes::long_name(name, status, &accounts)),
                status,
            )
        }))
    }
}

/// Changes the entry at `path`, and syncs it.
fn change<'a>(path: &'a Path, act: impl FnOnce(&'a Path) -> io::Result<()>) -> io::Result<()> {
    act(path)?;
    sync_entry(path)
}

/// For a request with two paths, of which the second is the entry that it makes.
fn give_name(fields: &mut Fields, act: impl FnOnce(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
    let from = fields.path()?;
    change(fields.path()?, |to| act(from, to))
}

fn open(fields: &mut Fields) -> io::Result<OpenFile> {
    let path = fields.path()?;
    let wanted = fields.u32()?;
    let access = [OFlags::RDONLY, OFlags::RDONLY, OFlags::WRONLY, OFlags::RDWR][wanted as usize & 3];
    let others = [(4, OFlags::APPEND), (8, OFlags::CREATE), (16, OFlags::TRUNC), (32, OFlags::EXCL)];
    let flags = others.iter().filter(|(bit, _)| wanted & bit != 0).fold(access, |all, (_, flag)| all | *flag);
    let mode = Mode::from_raw_mode(Attributes::read(fields)?.mode.unwrap_or(0o666));
    Ok(OpenFile::new(rustix::fs::open(path, flags | OFlags::NOCTTY, mode)?.into(), flags))
}

fn read(id: u32, file: &File, offset: u64, length: u32) -> io::Result<Packet> {
    match Packet::new(DATA, id).read_from(file, offset, MAX_DATA_BYTES.min(length as usize))? {
        (_, 0) if length > 0 => Err(ErrorKind::UnexpectedEof.into()),
        (packet, _) => Ok(packet),
    }
}

fn set_attributes(fields: &mut Fields, follow_link: bool) -> io::Result<()> {
    let path = fields.path()?;
    let attributes = Attributes::read(fields)?;
    change(path, |path| attributes.give_to_path(path, follow_link))
}

/// Its last part may be missing: a client asks about a directory before it makes it.
fn real_path(path: &Path) -> io::Result<PathBuf> {
    let path = Path::new(".").join(path);
    path.canonicalize().or_else(|error| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if error.kind() == ErrorKind::NotFound => {
            Ok(parent.canonicalize()?.join(name))
        }
        _ => Err(error),
    })
}

/// Replaces a leading `~` or `~USER`.
fn expand(path: &Path) -> io::Result<PathBuf> {
    let mut parts = path.iter();
    let home = match parts.next().and_then(|first| first.to_str()?.strip_prefix('~')) {
        None => return Ok(path.into()),
        Some("") => std::env::var_os("HOME").unwrap_or_default().into(),
        Some(user) => PathBuf::from(User::find(Some(user)).map_err(|_| Errno::NOENT)?.home),
    };
    Ok(home.join(parts.as_path()))
}

fn name(id: u32, path: &Path) -> Packet {
    let path = path.as_os_str().as_bytes();
    Packet::new(NAME, id).u32(1).bytes(path).bytes(path).u32(0)
}

fn file_system(id: u32, found: &StatVfs) -> Packet {
    let StatVfs { f_bsize, f_frsize, f_blocks, f_bfree, f_bavail, f_files, f_ffree, f_favail, .. } = *found;
    // Only "read-only" and "no set-user-id" are defined, as Linux numbers them.
    let rest = [found.f_fsid, found.f_flag.bits() & 3, found.f_namemax];
    numbers(
        id,
        &[&[f_bsize, f_frsize, f_blocks, f_bfree, f_bavail, f_files, f_ffree, f_favail][..], &rest].concat(),
    )
}

fn numbers(id: u32, numbers: &[u64]) -> Packet {
    numbers.iter().copied().fold(Packet::new(EXTENDED_REPLY, id), Packet::u64)
}

fn no_such_handle() -> io::Error {
    invalid("no such file is open")
}

fn unsupported(request: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::Unsupported, format!("the request {request} is not supported"))
}
