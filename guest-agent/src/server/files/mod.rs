//! Operations on files. Each has a thread, which may wait for the disk, and for a user other
//! than root a process. One that changes files replies once the change is on disk.

mod entries;
mod stream;
mod watch;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use ramet_archive::{Attributes, Source, Trust, at};
use ramet_protocol::agent::{Failure, Reply};
use rustix::io::ioctl_fionbio;

use super::connection::Connection;
use crate::durable::{sync_entry, sync_tree};
use crate::process::{Credentials, User, run_apart};
use crate::{cannot, invalid};
use stream::{Incoming, reply, send};

pub struct Job {
    pub operation: Operation,
    pub path: String,
    pub user: Option<String>,
}

pub enum Operation {
    Read,
    Write {
        mode: Option<u32>,
        owner: Option<String>,
        defers_sync: bool,
    },
    Pack,
    Unpack,
    Stat,
    Describe {
        depth: u32,
    },
    Rename {
        to: String,
    },
    MakeDirectory {
        recursive: bool,
    },
    Remove {
        recursive: bool,
    },
    Watch {
        recursive: bool,
    },
    Flush,
    /// How to grow the file system, and to what size.
    Grow(fn(u64) -> io::Result<()>, u64),
}

/// Each thread holds a clone.
#[derive(Default)]
pub struct Jobs(Arc<()>);

impl Jobs {
    pub fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }

    /// Takes the connection over.
    pub fn start(&self, job: Job, connection: &mut Connection) -> io::Result<()> {
        let stream = File::from(connection.duplicate_stream()?);
        let counted = Arc::clone(&self.0);
        let serve = move || {
            // Failing to reply means that the host is gone, and there is no one to tell.
            let _ = job.serve(&stream);
            drop(counted);
        };
        let thread = thread::Builder::new().spawn(serve).map_err(cannot("start a thread"))?;
        if connection.is_serial() {
            // The port is the only way in, so nothing else can be asked meanwhile.
            let _ = thread.join();
            return Ok(ioctl_fionbio(connection.duplicate_stream()?, true)?);
        }
        connection.close();
        Ok(())
    }
}

impl Job {
    fn serve(self, stream: &File) -> io::Result<()> {
        ioctl_fionbio(stream, false)?;
        if matches!(self.user.as_deref(), None | Some("root")) {
            return self.answer(stream);
        }
        run_apart(stream.as_fd(), || drop(self.answer(stream)))
            .or_else(|error| reply(stream, &Reply::Failed(cannot("start a process")(error).into())))
    }

    fn answer(self, stream: &File) -> io::Result<()> {
        let mut incoming = Incoming::new(stream);
        // A reply may be too large for a frame.
        let result = self.perform(stream, &mut incoming).and_then(|last| Ok(reply(stream, &last)?));
        result.or_else(|failure| reply(stream, &Reply::Failed(failure)))?;
        // Closing with data unread would reset the connection, and could lose that reply.
        incoming.discard_rest()
    }

    fn perform(self, stream: &File, incoming: &mut Incoming) -> Result<Reply, Failure> {
        if let Some(credentials) = credentials(self.user)? {
            credentials.assume_in_thread().map_err(cannot("act as the user"))?;
        }
        let path = &Path::new("/").join(self.path);
        Ok(match self.operation {
            Operation::Read if path.is_dir() => entries::list(path).map_err(at(path)),
            Operation::Read => entries::open_file(path)
                .and_then(|mut file| send(stream, |output| io::copy(&mut file, output).map(drop)))
                .map_err(at(path)),
            Operation::Write { mode: Some(mode @ 0o10000..), .. } => {
                Err(invalid(format!("a file's mode is at most 7777, not {mode:o}")))
            }
            Operation::Write { mode, owner, defers_sync } => {
                let owner = credentials(owner)?.map(|owner| (owner.uid.as_raw(), owner.gid.as_raw()));
                incoming.receive(|input| {
                    ramet_archive::write_file(path, input, Attributes { mode, owner })?;
                    if defers_sync {
                        return Ok(());
                    }
                    // Through a link, the file that was replaced is in another directory.
                    sync_entry(&path.canonicalize().unwrap_or_else(|_| path.clone())).map_err(at(path))
                })
            }
            Operation::Pack => {
                Source::open(path).and_then(|source| send(stream, |output| source.pack(output)))
            }
            Operation::Unpack => incoming.receive(|input| {
                ramet_archive::unpack(input, path, Trust::Full)?;
                sync_tree(path).map_err(at(path))
            }),
            Operation::Stat => entries::status(path).map_err(at(path)),
            Operation::Describe { depth } => entries::describe(path, depth).map_err(at(path)),
            Operation::Rename { to } => entries::rename(path, &Path::new("/").join(to)).map_err(at(path)),
            Operation::MakeDirectory { recursive } => {
                entries::make_directory(path, recursive).map_err(at(path))
            }
            Operation::Remove { recursive } => entries::remove(path, recursive).map_err(at(path)),
            Operation::Watch { recursive } => watch::run(path, recursive, stream).map_err(at(path)),
            Operation::Flush => reply(stream, &Reply::Ready).and_then(|()| {
                rustix::fs::sync();
                // Unlike `sync`, this reports a write that has failed.
                sync_tree("/".as_ref()).map(|()| Reply::Done)
            }),
            Operation::Grow(grow, bytes) => grow(bytes).map(|()| Reply::Done),
        }?)
    }
}

fn credentials(user: Option<String>) -> Result<Option<Credentials>, Failure> {
    Ok(User::find(user.as_deref())?.credentials)
}
