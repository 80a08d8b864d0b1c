//! Replaces a directory's entry in one step, so that a broken copy leaves the old one whole.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown, lchown};
use std::path::Path;

use rustix::fs::{
    Access, AtFlags, CWD, FileType, Mode, OFlags, accessat, linkat, openat, renameat, statat, unlinkat,
};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::{at, buffer, invalid, sparse};

/// The prefix of an entry's temporary name, which it has until it is renamed into place.
pub const TEMPORARY_PREFIX: &str = ".ramet-";

/// What a written file gets. The default keeps those of the file it replaces.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub mode: Option<u32>,
    /// A user and a group. The parent directories that are made get them too.
    pub owner: Option<(u32, u32)>,
}

/// Writes a file as a shell's `>` would, following links and only with the right to write to it, but
/// in one step. Makes its missing parent directories, and leaves holes for its zeros.
pub fn write_file(
    path: &Path,
    mut content: impl Read,
    Attributes { mode, owner }: Attributes,
) -> io::Result<()> {
    let mut write = || {
        if path.as_os_str().as_bytes().ends_with(b"/") {
            return Err(Errno::ISDIR.into());
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let (parent, name) = split(&path)?;
        make_directories(parent, owner)?;
        let old = path.metadata().ok();
        if old.is_some() {
            accessat(CWD, &path, Access::WRITE_OK, AtFlags::EACCESS)?;
        }
        file(open_directory(parent)?.as_fd(), name, |file| {
            sparse::extend(file, sparse::copy(&mut content, file, 0, &mut buffer::allocate())?)?;
            if let Some((uid, gid)) = owner {
                fchown(&file, Some(uid), Some(gid))?;
            } else if let Some(old) = &old {
                // Only root can give a file away. Another user keeps at least its group, if a member.
                let _ = fchown(&file, Some(old.uid()), Some(old.gid()))
                    .or_else(|_| fchown(&file, None, Some(old.gid())));
            }
            let mode = mode.or(old.map(|old| old.mode())).unwrap_or(0o644);
            file.set_permissions(PermissionsExt::from_mode(mode))
        })
    };
    write().map_err(at(path))
}

fn make_directories(path: &Path, owner: Option<(u32, u32)>) -> io::Result<()> {
    let missing: Vec<_> =
        path.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists()).collect();
    for directory in missing.into_iter().rev() {
        match (fs::create_dir(directory), owner) {
            (Ok(()), Some((uid, gid))) => lchown(directory, Some(uid), Some(gid))?,
            (Err(error), _) if !directory.is_dir() => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// A path's directory and last part.
pub(crate) fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
    Ok((if parent.as_os_str().is_empty() { Path::new(".") } else { parent }, name))
}

pub(crate) fn open_directory(path: &Path) -> io::Result<OwnedFd> {
    Ok(openat(CWD, path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// Gives `name` to a new file, once `fill` has written it.
pub(crate) fn file(
    directory: BorrowedFd,
    name: &OsStr,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let replaces = check_replaceable(directory, name)?;
    // Without the sync, a power cut could leave the name on a file whose data was never written.
    let fill = |file: &mut File| fill(file).and_then(|()| if replaces { file.sync_data() } else { Ok(()) });
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let mode = Mode::RUSR | Mode::WUSR;
    // A file with no name leaves nothing behind even if this process is killed.
    match openat(directory, ".", flags | OFlags::TMPFILE, mode).map(File::from) {
        Ok(mut file) => {
            fill(&mut file)?;
            let link = |new: &OsStr| link_unnamed(&file, directory, new);
            match link(name) {
                Err(Errno::EXIST) => entry(directory, name, |new| Ok(link(new.as_ref())?)),
                result => Ok(result?),
            }
        }
        Err(Errno::OPNOTSUPP) => entry(directory, name, |new| {
            fill(&mut openat(directory, new, flags | OFlags::CREATE | OFlags::EXCL, mode)?.into())
        }),
        Err(error) => Err(error.into()),
    }
}

fn link_unnamed(file: &File, directory: BorrowedFd, name: &OsStr) -> Result<(), Errno> {
    match linkat(file, "", directory, name, AtFlags::EMPTY_PATH) {
        // Before Linux 6.10, only root may do that. The way through /proc is slower.
        Err(Errno::NOENT | Errno::PERM) => linkat(
            CWD,
            format!("/proc/self/fd/{}", file.as_raw_fd()),
            directory,
            name,
            AtFlags::SYMLINK_FOLLOW,
        ),
        result => result,
    }
}

/// Has `create` make an entry under a temporary name, and renames that to `name`.
pub(crate) fn entry(
    directory: BorrowedFd,
    name: &OsStr,
    create: impl FnOnce(&str) -> io::Result<()>,
) -> io::Result<()> {
    check_replaceable(directory, name)?;
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let temporary = format!("{TEMPORARY_PREFIX}{:016x}", u64::from_ne_bytes(random));
    let result = create(&temporary).and_then(|()| Ok(renameat(directory, &temporary, directory, name)?));
    // It is still there after a failure, and after a rename between two links to one file.
    let _ = unlinkat(directory, &temporary, AtFlags::empty());
    result
}

/// Says whether there is something to replace.
fn check_replaceable(directory: BorrowedFd, name: &OsStr) -> io::Result<bool> {
    match statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).map(|stat| FileType::from_raw_mode(stat.st_mode))
    {
        Ok(FileType::RegularFile | FileType::Symlink | FileType::Fifo) => Ok(true),
        Ok(FileType::Directory) => Err(Errno::ISDIR.into()),
        Ok(_) => Err(invalid("a device or socket is not replaced")),
        Err(Errno::NOENT) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
