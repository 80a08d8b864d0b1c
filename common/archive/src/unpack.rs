//! From an archive, which may be hostile, to a file or tree.
//!
//! Below the destination, every directory is opened from its parent's descriptor and no link is
//! ever followed, so no entry can reach outside.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType, Header};

use crate::pack::top_name;
use crate::sparse::{self, Extent};
use crate::tap::{Content, Tap};
use crate::{at, buffer, invalid, replace};

#[derive(Clone, Copy)]
pub enum Trust<'a> {
    /// The archive comes from the owner of the destination.
    Full,
    /// It may only hold a copy of this path, and loses its set-user and set-group bits.
    OnlyCopyOf(&'a Path),
}

/// Each file is replaced in one step. After an error, the entries before it stay.
pub fn unpack(input: impl Read, destination: &Path, trust: Trust) -> io::Result<()> {
    let tap = Tap::new(input);
    let mut archive = Archive::new(&tap);
    let mut unpacker = None;
    for entry in archive.entries()? {
        let entry = entry?;
        let further = tap.end_headers(entry.raw_header_position() + size_of::<Header>() as u64);
        let extents = match entry.header().entry_type() {
            EntryType::GNUSparse => sparse::described(entry.header(), &further)?,
            _ => std::iter::once(0..entry.size()).collect(),
        };
        let path = parts(&entry.path()?)?;
        let unpacker = match &mut unpacker {
            // What the top entry may be is judged once.
            Some(Unpacker { top, .. }) if top.0 == path && matches!(trust, Trust::OnlyCopyOf(_)) => {
                return Err(at(&path)(invalid("the archive has more than one top entry")));
            }
            Some(unpacker) => unpacker,
            None => {
                let kind = entry.header().entry_type();
                unpacker.insert(Unpacker::new(&path, kind, destination, trust).map_err(at(destination))?)
            }
        };
        let place = unpacker.place(&path)?;
        let added = unpacker.add(&entry, &place, &extents, Content(&tap));
        added.map_err(at(&unpacker.base_path.join(&place)))?;
    }
    unpacker.ok_or_else(|| invalid("the archive is empty"))?.leave_all_but(None)
}

/// An entry's path, as plain names only.
fn parts(path: &Path) -> io::Result<PathBuf> {
    let part = |component| match component {
        Component::Normal(name) => Ok(name),
        _ => Err(at(path)(invalid("the archive's entry leads outside the destination"))),
    };
    path.components().filter(|component| *component != Component::CurDir).map(part).collect()
}

struct Unpacker {
    /// The directory that all places are relative to.
    base: OwnedFd,
    base_path: PathBuf,
    /// The top entry's path in the archive, and its place. The place is empty if it is `base`.
    top: (PathBuf, PathBuf),
    mode_mask: u32,
    /// The directories around the last entry. Each gets its mode and time when it is left.
    open: Vec<OpenDirectory>,
    buffer: Vec<u8>,
}

struct OpenDirectory {
    place: PathBuf,
    file: File,
    stamp: Stamp,
}

#[derive(Clone, Copy)]
struct Stamp {
    mode: Mode,
    modified: i64,
}

impl Stamp {
    fn apply(self, file: &File) -> io::Result<()> {
        let time = Timespec { tv_sec: self.modified, tv_nsec: 0 };
        fs::fchmod(file, self.mode)?;
        Ok(fs::futimens(file, &Timestamps { last_access: time, last_modification: time })?)
    }
}

impl Unpacker {
    fn new(top: &Path, kind: EntryType, destination: &Path, trust: Trust) -> io::Result<Self> {
        let mode_mask = match trust {
            Trust::Full => 0o7777,
            Trust::OnlyCopyOf(source) if top == parts(top_name(source).as_ref())? => 0o1777,
            Trust::OnlyCopyOf(_) => {
                return Err(invalid("the archive holds something else than was asked for"));
            }
        };
        let resolved = destination.canonicalize().unwrap_or_else(|_| destination.to_owned());
        let (base_path, name) = if resolved.is_dir() {
            (resolved.as_path(), top.file_name().unwrap_or_default())
        } else if !kind.is_dir() && must_be_directory(destination) {
            return Err(io::Error::new(io::ErrorKind::NotFound, "no such directory"));
        } else if kind.is_symlink() && matches!(trust, Trust::OnlyCopyOf(_)) {
            // The same command, run again, would write to wherever the link leads.
            return Err(invalid("the source is a symbolic link; give a directory to put it in"));
        } else {
            replace::split(&resolved)?
        };
        Ok(Self {
            base: replace::open_directory(base_path)?,
            base_path: base_path.to_owned(),
            top: (top.to_owned(), name.into()),
            mode_mask,
            open: Vec::new(),
            buffer: buffer::allocate(),
        })
    }

    /// Where an entry goes.
    fn place(&self, path: &Path) -> io::Result<PathBuf> {
        match path.strip_prefix(&self.top.0) {
            Ok(below) => Ok(self.top.1.iter().chain(below).collect()),
            Err(_) => Err(at(path)(invalid("the archive has more than one top entry"))),
        }
    }

    /// `content` gives the data of a file's `extents`.
    fn add(
        &mut self,
        entry: &Entry<impl Read>,
        place: &Path,
        extents: &[Extent],
        mut content: impl Read,
    ) -> io::Result<()> {
        let kind = entry.header().entry_type();
        let stamp = Stamp {
            mode: Mode::from_raw_mode(entry.header().mode()? & self.mode_mask),
            modified: entry.header().mtime()?.try_into().unwrap_or(0),
        };
        if kind.is_dir() && place.as_os_str().is_empty() {
            return Ok(());
        }
        self.leave_all_but(place.parent())?;
        let (directory, name) = self.open_parent(place)?;
        let directory = directory.as_fd();
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match kind {
            EntryType::Directory => {
                match fs::mkdirat(directory, &name, Mode::RWXU) {
                    Ok(()) | Err(Errno::EXIST) => {}
                    Err(error) => return Err(error.into()),
                }
                let file = open_child(directory, &name)?.into();
                self.open.push(OpenDirectory { place: place.to_owned(), file, stamp });
                Ok(())
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                replace::file(directory, &name, |file| {
                    for extent in extents {
                        let length = extent.end - extent.start;
                        if sparse::copy(content.by_ref().take(length), file, extent.start, &mut self.buffer)?
                            != length
                        {
                            return Err(invalid("the archive ends inside this file"));
                        }
                    }
                    sparse::extend(file, entry.size())?;
                    stamp.apply(file)
                })
            }
            EntryType::Symlink => {
                replace::entry(directory, &name, |new| Ok(fs::symlinkat(&target, directory, new)?))
            }
            EntryType::Link => {
                let (from, old) = self.open_parent(&self.place(&parts(&target)?)?)?;
                replace::entry(directory, &name, |new| {
                    Ok(fs::linkat(from, old, directory, new, AtFlags::empty())?)
                })
            }
            EntryType::Fifo => replace::entry(directory, &name, |new| {
                Ok(fs::mknodat(directory, new, FileType::Fifo, stamp.mode, 0)?)
            }),
            _ => Err(invalid("only files, directories, links and named pipes can be unpacked")),
        }
    }

    fn open_parent(&self, place: &Path) -> io::Result<(OwnedFd, OsString)> {
        let (parent, name) = place.parent().zip(place.file_name()).ok_or(Errno::ISDIR)?;
        let mut nearest = self.open.iter().rev();
        let (start, rest) = nearest
            .find_map(|open| Some((open.file.as_fd(), parent.strip_prefix(&open.place).ok()?)))
            .unwrap_or((self.base.as_fd(), parent));
        let directory =
            rest.iter().try_fold(start.try_clone_to_owned()?, |fd, name| open_child(fd.as_fd(), name))?;
        Ok((directory, name.to_owned()))
    }

    /// Finishes the open directories, except `kept` and those around it.
    fn leave_all_but(&mut self, kept: Option<&Path>) -> io::Result<()> {
        while let Some(left) =
            self.open.pop_if(|open| !kept.is_some_and(|kept| kept.starts_with(&open.place)))
        {
            left.stamp.apply(&left.file).map_err(at(&self.base_path.join(left.place)))?;
        }
        Ok(())
    }
}

fn must_be_directory(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    bytes.ends_with(b"/") || bytes.ends_with(b"/.")
}

fn open_child(directory: BorrowedFd, name: &OsStr) -> io::Result<OwnedFd> {
    Ok(fs::openat(directory, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}
