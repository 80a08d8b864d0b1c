//! A guest's files. Each path is absolute; see [`Guest::resolve`]. Each call acts as `user`, or else as root, and
//! a change is on the guest's disk when it returns.

use futures_util::FutureExt;
use ramet_base::error::Result;
use ramet_protocol::agent::frame::CHUNK_BYTES;
use ramet_protocol::agent::{
    DirectoryEntry, Entry, FLUSH_VERSION, FileChange, FileStatus, Input, Reply, Request,
};
use ramet_protocol::api::Code;
use tokio::io::{AsyncRead, AsyncReadExt};
use tracing::warn;

use super::Guest;
use super::link::{InputStream, Operation, Receiver, check_flushed, unexpected_reply};
use super::process::{Chunk, OutputStream};
use crate::frames::Received;

pub enum Found {
    File(Download),
    Directory(Vec<DirectoryEntry>),
}

/// A file or an archive on its way out of the guest.
pub struct Download {
    pub output: OutputStream<()>,
    /// Nothing is sent on this, but it must be kept: dropping it ends the download.
    pub input: InputStream,
}

/// An archive on its way in: send its data and [`Input::End`], and await the end of `output`.
pub struct Unpacking {
    pub output: OutputStream<()>,
    pub input: InputStream,
}

/// What a file that is written gets, besides its content.
#[derive(Default)]
pub struct NewFile {
    /// Default: that of the file it replaces, or `0o644`.
    pub mode: Option<u32>,
    /// `USER[:GROUP]`. Default: that of the file it replaces, or the user who writes it.
    pub owner: Option<String>,
    /// Skips the flush. Set it when writing many files, and call [`Guest::flush`] after the last.
    pub defers_sync: bool,
}

pub struct FileWatch {
    receiver: Receiver,
    _open: InputStream,
}

fn owned(user: Option<&str>) -> Option<String> {
    user.map(str::to_owned)
}

impl Guest {
    pub async fn stat(&self, path: &str, user: Option<&str>) -> Result<FileStatus> {
        match self.ask(Request::Stat { path: path.into(), user: owned(user) }).await? {
            Reply::Status(status) => Ok(status),
            _ => Err(unexpected_reply()),
        }
    }

    /// Checks as root.
    pub async fn exists(&self, path: &str) -> Result<bool> {
        match self.stat(path, None).await {
            Err(error) if error.code == Code::NotFound => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// With a depth of 0, describes the path itself. Otherwise lists what is up to that many levels below it.
    pub async fn entries(&self, path: &str, user: Option<&str>, depth: u32) -> Result<Vec<Entry>> {
        match self.ask(Request::Describe { path: path.into(), user: owned(user), depth }).await? {
            Reply::Entries { entries } => Ok(entries),
            _ => Err(unexpected_reply()),
        }
    }

    pub async fn read(&self, path: &str, user: Option<&str>) -> Result<Found> {
        let request = Request::ReadFile { path: path.into(), user: owned(user) };
        let Operation { reply, receiver, input } = self.request(&request).await?;
        match reply {
            Reply::Directory { entries } => Ok(Found::Directory(entries)),
            Reply::Ready => Ok(Found::File(Download { output: OutputStream::new(receiver), input })),
            _ => Err(unexpected_reply()),
        }
    }

    /// Replaces a file in one step, and makes its missing parent directories.
    pub async fn write(
        &self,
        path: &str,
        user: Option<&str>,
        file: NewFile,
        content: impl AsyncRead + Unpin,
    ) -> Result<()> {
        let NewFile { mode, owner, defers_sync } = file;
        let request = Request::WriteFile { path: path.into(), user: owned(user), mode, owner, defers_sync };
        let (receiver, input) = self.begin(&request).await?;
        self.upload(content, input, receiver).await?;
        if defers_sync { Ok(()) } else { self.flush_if_agent_does_not().await }
    }

    /// A tar archive of a file, link or directory.
    pub async fn pack(&self, path: &str, user: Option<&str>) -> Result<Download> {
        let (receiver, input) = self.begin(&Request::Pack { path: path.into(), user: owned(user) }).await?;
        Ok(Download { output: OutputStream::new(receiver), input })
    }

    /// Unpacks a tar archive as `cp -a` would copy its one top entry to `path`.
    pub async fn unpack(
        &self,
        path: &str,
        user: Option<&str>,
        archive: impl AsyncRead + Unpin,
    ) -> Result<()> {
        let (receiver, input) = self.begin(&Request::Unpack { path: path.into(), user: owned(user) }).await?;
        self.upload(archive, input, receiver).await?;
        self.flush_if_agent_does_not().await
    }

    /// As [`Self::unpack`], for a caller that sends the archive itself.
    pub async fn begin_unpack(&self, path: &str, user: Option<&str>) -> Result<Unpacking> {
        let (receiver, input) = self.begin(&Request::Unpack { path: path.into(), user: owned(user) }).await?;
        let mut output = OutputStream::new(receiver);
        output.needs_flush = self.leaves_changes_unflushed();
        Ok(Unpacking { output, input })
    }

    /// With `recursive` it makes the parents too, and the directory may exist.
    pub async fn make_directory(&self, path: &str, user: Option<&str>, recursive: bool) -> Result<()> {
        self.change(Request::MakeDirectory { path: path.into(), user: owned(user), recursive }).await
    }

    /// A file, a link or an empty directory; with `recursive`, any directory but `/`.
    pub async fn remove(&self, path: &str, user: Option<&str>, recursive: bool) -> Result<()> {
        self.change(Request::Remove { path: path.into(), user: owned(user), recursive }).await
    }

    /// Makes the missing parent directories of `to`.
    pub async fn rename(&self, path: &str, user: Option<&str>, to: &str) -> Result<()> {
        self.change(Request::Rename { path: path.into(), user: owned(user), to: to.into() }).await
    }

    /// Returns once the watch is in force.
    pub async fn watch(&self, path: &str, user: Option<&str>, recursive: bool) -> Result<FileWatch> {
        let (receiver, _open) =
            self.begin(&Request::Watch { path: path.into(), user: owned(user), recursive }).await?;
        Ok(FileWatch { receiver, _open })
    }

    /// Waits until the guest sees a disk of this size, and has grown its file system to that.
    pub async fn grow_disk(&self, bytes: u64) -> Result<()> {
        self.order(Request::GrowDisk { bytes }).await
    }

    /// Has the guest write all of its changes to its disk.
    pub async fn flush(&self) -> Result<()> {
        let guest = self.clone().unrecorded();
        let mut operation = guest.request(&Request::flush_for(self.agent_version)).await?;
        self.in_time(async {
            loop {
                if let Received::Reply(reply) = operation.receiver.next().await? {
                    // Only a warning, so that files can still be written to an image that has no `sync`.
                    check_flushed(&reply).unwrap_or_else(|error| warn!("{error}"));
                    return Ok(());
                }
            }
        })
        .await
    }

    /// Whether the agent confirms a change of files while it is still only in the guest's memory, as version
    /// 5 does.
    pub(super) fn leaves_changes_unflushed(&self) -> bool {
        self.agent_version < FLUSH_VERSION
    }

    async fn change(&self, request: Request) -> Result<()> {
        self.order(request).await?;
        self.flush_if_agent_does_not().await
    }

    async fn flush_if_agent_does_not(&self) -> Result<()> {
        if self.leaves_changes_unflushed() {
            self.flush().await?;
        }
        Ok(())
    }

    async fn upload(
        &self,
        mut data: impl AsyncRead + Unpin,
        mut input: InputStream,
        receiver: Receiver,
    ) -> Result<()> {
        let mut output = OutputStream::<()>::new(receiver);
        // The agent reads all the data even after a failure, so its reply need not be read until the end.
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        while data.read_buf(&mut chunk).await? > 0 {
            self.in_time(input.data(&chunk).map(Ok)).await?;
            chunk.clear();
        }
        match self.in_time(input.input(Input::End).then(|()| output.next())).await? {
            Chunk::End(()) => Ok(()),
            Chunk::Data(..) => Err(unexpected_reply()),
        }
    }
}

impl Download {
    /// The next piece, which is never empty, or nothing at the end. A guest that is silent for long is an error.
    pub async fn next(&mut self, guest: &Guest) -> Result<Option<Vec<u8>>> {
        match guest.in_time(self.output.next()).await? {
            Chunk::Data(_, bytes) if bytes.is_empty() => Err(unexpected_reply()),
            Chunk::Data(_, bytes) => Ok(Some(bytes)),
            Chunk::End(()) => Ok(None),
        }
    }
}

impl FileWatch {
    /// Returns `None` once the watched path is gone.
    pub async fn next(&mut self) -> Result<Option<FileChange>> {
        match self.receiver.next_reply().await? {
            Reply::Changed(change) => Ok(Some(change)),
            Reply::Done => Ok(None),
            _ => Err(unexpected_reply()),
        }
    }
}
