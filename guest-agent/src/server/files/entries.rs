//! Opens, lists, describes, makes, moves and removes what a path names.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ramet_protocol::agent::{DirectoryEntry, Entry, FileKind, FileStatus, Reply};
use ramet_protocol::limits::{MAX_DESCRIBED_ENTRIES, MAX_DIRECTORY_ENTRIES};

use crate::durable::sync_entry;
use crate::invalid;
use crate::process::Accounts;

/// The end of the year 9999, after which RFC 3339 has no times.
const LAST_SECOND: i64 = 253_402_300_799;

pub fn open_file(path: &Path) -> io::Result<File> {
    // Opening a named pipe must not wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(invalid("not a file or directory"));
    }
    Ok(file)
}

pub fn list(directory: &Path) -> io::Result<Reply> {
    let describe = |entry: fs::DirEntry| {
        let kind = if entry.path().is_dir() { FileKind::Directory } else { FileKind::File };
        DirectoryEntry { name: entry.file_name().to_string_lossy().into_owned(), kind }
    };
    let entries = fs::read_dir(directory)?.take(MAX_DIRECTORY_ENTRIES + 1).map(|entry| entry.map(describe));
    let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
    if entries.len() > MAX_DIRECTORY_ENTRIES {
        let message = format!("it has over {MAX_DIRECTORY_ENTRIES} entries; list it with a command");
        return Err(invalid(message));
    }
    entries.sort_unstable_by(|one, other| one.name.cmp(&other.name));
    Ok(Reply::Directory { entries })
}

pub fn status(path: &Path) -> io::Result<Reply> {
    status_of(path, &Accounts::read()).map(Reply::Status)
}

/// Below the top, what has just gone or is closed to the user is left out.
pub fn describe(top: &Path, depth: u32) -> io::Result<Reply> {
    let accounts = Accounts::read();
    let entry = |path: &Path| {
        let status = status_of(path, &accounts)?;
        let link = status.is_symlink.then(|| path.read_link().ok()).flatten();
        let link = link.map(|text| text.to_string_lossy().into_owned());
        io::Result::Ok(Entry { path: path.to_string_lossy().into_owned(), status, link })
    };
    if depth == 0 {
        return Ok(Reply::Entries { entries: vec![entry(top)?] });
    }
    let mut pending = last_first(top, depth)?;
    let mut entries = Vec::new();
    while let Some((path, depth)) = pending.pop() {
        let Ok(entry) = entry(&path) else { continue };
        if depth > 1 && entry.status.is_directory && !entry.status.is_symlink {
            pending.extend(last_first(&path, depth - 1).unwrap_or_default());
        }
        entries.push(entry);
        if entries.len() + pending.len() > MAX_DESCRIBED_ENTRIES {
            let message = format!("it has over {MAX_DESCRIBED_ENTRIES} entries; list it with a command");
            return Err(invalid(message));
        }
    }
    Ok(Reply::Entries { entries })
}

fn last_first(directory: &Path, depth: u32) -> io::Result<Vec<(PathBuf, u32)>> {
    let entries = fs::read_dir(directory)?.take(MAX_DESCRIBED_ENTRIES + 1);
    let mut paths = entries.map(|entry| Ok((entry?.path(), depth))).collect::<io::Result<Vec<_>>>()?;
    paths.sort_unstable_by(|one, other| other.cmp(one));
    Ok(paths)
}

fn status_of(path: &Path, accounts: &Accounts) -> io::Result<FileStatus> {
    let own = path.symlink_metadata()?;
    let is_symlink = own.is_symlink();
    let status = path.metadata().unwrap_or(own);
    let [owner, group] = accounts.names(status.uid(), status.gid());
    let modified = Duration::new(status.mtime().clamp(0, LAST_SECOND) as u64, status.mtime_nsec() as u32);
    Ok(FileStatus {
        size: status.len(),
        is_file: status.is_file(),
        is_directory: status.is_dir(),
        is_symlink,
        permissions: format!("{:03o}", status.mode() & 0o7777),
        owner,
        group,
        modified: humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + modified).to_string(),
    })
}

pub fn make_directory(path: &Path, recursive: bool) -> io::Result<Reply> {
    fs::DirBuilder::new().recursive(recursive).create(path)?;
    sync_entry(path).map(|()| Reply::Done)
}

pub fn rename(path: &Path, to: &Path) -> io::Result<Reply> {
    // So that no directory is made for what is not there.
    path.symlink_metadata()?;
    if let Some(parent) = to.parent() {
        fs::create_dir_all(parent)?;
    }
    fs::rename(path, to)?;
    sync_entry(to).map(|()| Reply::Done)
}

pub fn remove(path: &Path, recursive: bool) -> io::Result<Reply> {
    // Without a last slash, a link is removed and not what it leads to.
    let path = path.parent().zip(path.file_name()).map(|(parent, name)| parent.join(name));
    let path = path.ok_or_else(|| invalid("the root, or a path that ends in \"..\", is not removed"))?;
    match path.symlink_metadata()?.is_dir() {
        true if recursive => fs::remove_dir_all(&path)?,
        true => fs::remove_dir(&path)?,
        false => fs::remove_file(&path)?,
    }
    sync_entry(&path).map(|()| Reply::Done)
}
