//! Reports changes to a file or within a directory (see inotify(7)).

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ramet_archive::TEMPORARY_PREFIX;
use ramet_protocol::agent::{ChangeKind, FileChange, Reply};
use ramet_protocol::limits::MAX_WATCHED_DIRECTORIES;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, Event, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::stream::reply;

struct Watch<'a> {
    stream: &'a File,
    inotify: &'a OwnedFd,
    /// As the host named it.
    path: &'a Path,
    /// A file is watched through its directory, so that the watch outlasts its replacement.
    file: Option<PathBuf>,
    recursive: bool,
    directories: HashMap<i32, PathBuf>,
    /// The cookie of the rename with which the agent itself last replaced a file.
    replacement: Option<u32>,
}

/// Returns once the path has gone or the host has left.
pub fn run(path: &Path, recursive: bool, stream: &File) -> io::Result<Reply> {
    let file = (!path.metadata()?.is_dir()).then(|| path.canonicalize()).transpose()?;
    let inotify = &inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(explain)?;
    let top = file.as_deref().and_then(Path::parent).unwrap_or(path).to_owned();
    let recursive = recursive && file.is_none();
    let directories = HashMap::new();
    let mut watch = Watch { stream, inotify, path, file, recursive, directories, replacement: None };
    watch.add(&top).map_err(explain)?;
    let missed = watch.add_below(top, |_| Ok(()))?;
    reply(stream, &Reply::Ready)?;
    missed.iter().try_for_each(|path| watch.report(ChangeKind::Overflow, path))?;

    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut events = inotify::Reader::new(inotify, &mut buffer);
    loop {
        match events.next() {
            Ok(event) if watch.on_event(&event)? => {}
            Ok(_) => return Ok(Reply::Done),
            Err(Errno::AGAIN | Errno::INTR) => {
                let mut fds = [PollFd::new(stream, PollFlags::IN), PollFd::new(inotify, PollFlags::IN)];
                rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
                if !fds[0].revents().is_empty() {
                    return Ok(Reply::Done);
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
}

fn explain(errno: Errno) -> io::Error {
    match errno {
        Errno::MFILE | Errno::NOSPC => {
            io::Error::new(io::ErrorKind::OutOfMemory, "the guest's limits under fs.inotify are reached")
        }
        errno => errno.into(),
    }
}

impl Watch<'_> {
    fn add(&mut self, directory: &Path) -> Result<(), Errno> {
        if self.directories.len() >= MAX_WATCHED_DIRECTORIES {
            return Err(Errno::NOSPC);
        }
        let entries = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MODIFY;
        let own = WatchFlags::ATTRIB | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF;
        let flags = entries | own | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        self.directories.insert(inotify::add_watch(self.inotify, directory, flags)?, directory.into());
        Ok(())
    }

    /// Watches what is below a watched directory, and returns the directories that it cannot.
    fn add_below(
        &mut self,
        top: PathBuf,
        found: impl Fn(&Path) -> io::Result<()>,
    ) -> io::Result<Vec<PathBuf>> {
        let mut pending = Vec::from_iter(self.recursive.then_some(top));
        let mut missed = Vec::new();
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                let path = entry.path();
                found(&path)?;
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    match self.add(&path) {
                        Ok(()) => pending.push(path),
                        Err(Errno::NOENT | Errno::NOTDIR) => {}
                        Err(_) => missed.push(path),
                    }
                }
            }
        }
        Ok(missed)
    }

    /// What a new directory got before it was watched is reported as created, and so may be twice.
    fn add_new(&mut self, directory: PathBuf, was_moved: bool) -> io::Result<()> {
        let stream = self.stream;
        let found = |path: &Path| if was_moved { Ok(()) } else { report(stream, ChangeKind::Create, path) };
        let missed = match self.add(&directory) {
            Ok(()) => self.add_below(directory, found)?,
            Err(Errno::NOENT | Errno::NOTDIR) => Vec::new(),
            Err(_) => vec![directory],
        };
        missed.iter().try_for_each(|path| self.report(ChangeKind::Overflow, path))
    }

    fn forget(&mut self, directory: &Path) {
        for (watch, _) in self.directories.extract_if(|_, path| path.starts_with(directory)) {
            let _ = inotify::remove_watch(self.inotify, watch);
        }
    }

    /// Says whether the watch goes on.
    fn on_event(&mut self, event: &Event) -> io::Result<bool> {
        let is = |flags| event.events().intersects(flags);
        if is(ReadFlags::QUEUE_OVERFLOW) {
            // New directories may be among what was missed.
            self.add_below(self.path.into(), |_| Ok(()))?;
            return self.report(ChangeKind::Overflow, self.path).map(|()| self.path.exists());
        }
        let Some(directory) = self.directories.get(&event.wd()) else { return Ok(true) };
        let Some(name) = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())) else {
            // Any other directory's own changes are reported by its parent.
            let is_top = directory == self.path || self.file.is_some();
            if is_top && !is(ReadFlags::ATTRIB) {
                let kind = if is(ReadFlags::MOVE_SELF) { ChangeKind::Rename } else { ChangeKind::Remove };
                return self.report(kind, self.path).map(|()| false);
            } else if is(ReadFlags::IGNORED) {
                self.directories.remove(&event.wd());
            }
            return Ok(true);
        };
        let path = directory.join(name);
        if name.as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()) {
            self.replacement = Some(event.cookie());
            return Ok(true);
        }
        let kind = match () {
            () if is(ReadFlags::CREATE) => ChangeKind::Create,
            () if is(ReadFlags::DELETE) => ChangeKind::Remove,
            () if is(ReadFlags::MOVED_TO) && self.replacement == Some(event.cookie()) => ChangeKind::Modify,
            () if is(ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO) => ChangeKind::Rename,
            // The kernel's word for a file that has no name yet.
            () if name.as_bytes().starts_with(b"#") && !path.exists() => return Ok(true),
            () => ChangeKind::Modify,
        };
        match &self.file {
            Some(file) if *file == path => {
                return self
                    .report(kind, self.path)
                    .map(|()| !is(ReadFlags::DELETE | ReadFlags::MOVED_FROM) || path.exists());
            }
            Some(_) => return Ok(true),
            None => self.report(kind, &path)?,
        }
        if self.recursive && is(ReadFlags::ISDIR) {
            if is(ReadFlags::MOVED_FROM) {
                self.forget(&path);
            } else if is(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
                self.add_new(path, is(ReadFlags::MOVED_TO))?;
            }
        }
        Ok(true)
    }

    fn report(&self, kind: ChangeKind, path: &Path) -> io::Result<()> {
        report(self.stream, kind, path)
    }
}

fn report(stream: &File, event_type: ChangeKind, path: &Path) -> io::Result<()> {
    reply(stream, &Reply::Changed(FileChange { event_type, filename: path.to_string_lossy().into_owned() }))
}
