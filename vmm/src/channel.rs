//! Messages with descriptors, between two processes of one `ramet-vmm` build.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use ramet_snapshot::{Context, Layer, LayerRecord, cbor};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Linux's `SCM_MAX_FD`.
const MAX_DESCRIPTORS: usize = 253;
/// The same as the limit on a manifest's size, since a message may carry one.
const MAX_MESSAGE_BYTES: u32 = 256 << 20;

pub struct Channel(UnixStream);

/// The descriptors that came with a message, in the order in which they were sent.
pub struct Descriptors(VecDeque<OwnedFd>);

impl Descriptors {
    pub fn take<T: From<OwnedFd>>(&mut self) -> ramet_snapshot::Result<T> {
        let missing = || ramet_snapshot::Error::Invalid("a message lacks a descriptor".to_owned());
        self.0.pop_front().map(T::from).ok_or_else(missing)
    }

    pub fn take_layer(&mut self, record: &LayerRecord) -> ramet_snapshot::Result<Arc<Layer>> {
        Layer::from_file(record, self.take()?)
    }
}

/// A command for this very program, even if its file has been replaced.
pub fn own_program(input: OwnedFd) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ramet-vmm").stdin(input);
    command
}

/// Closes the descriptors that this process's parent left open. Call it before any file is opened.
#[allow(unsafe_code)]
pub fn close_inherited() -> io::Result<()> {
    // SAFETY: nothing in this process owns a descriptor above the standard three yet.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } != 0 {
        // Linux before 5.9 has no `close_range`, so list the descriptors. The listing's own is closed again
        // by the time of the loop.
        let names = std::fs::read_dir("/proc/self/fd")?.map(|entry| Ok(entry?.file_name()));
        for name in names.collect::<io::Result<Vec<_>>>()? {
            if let Some(Ok(descriptor @ 3..)) = name.to_str().map(str::parse) {
                // SAFETY: as above.
                unsafe { libc::close(descriptor) };
            }
        }
    }
    Ok(())
}

impl Channel {
    /// Makes a channel and its other end, which is to be the standard input of a new process.
    pub fn pair() -> Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair().doing("create a socket pair")?;
        Ok((Self(ours), theirs.into()))
    }

    /// The other end of [`Channel::pair`].
    pub fn from_stdin() -> Result<Self> {
        // Started through /proc/self/exe, the process would be listed as "exe".
        let _ = rustix::thread::set_name(c"ramet-vmm");
        Ok(Self(io::stdin().as_fd().try_clone_to_owned().doing("use standard input")?.into()))
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let body = cbor::encode(message)?;
        let bytes = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(Error::internal("a VM has more files than one message can carry"));
        }
        let sent = retry_on_intr(|| {
            rustix::net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)
        });
        sent.map_err(io::Error::from).and_then(|sent| (&self.0).write_all(&bytes[sent..])).map_err(lost)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Descriptors)> {
        let mut header = [0; 4];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let got = retry_on_intr(|| {
            rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut header)], &mut control, flags)
        });
        let got = got.map_err(|error| lost(error.into()))?;
        let mut descriptors = VecDeque::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                descriptors.extend(received);
            }
        }
        (&self.0).read_exact(&mut header[got.bytes..]).map_err(lost)?;
        let length = u32::from_le_bytes(header);
        if length > MAX_MESSAGE_BYTES {
            return Err(Error::internal("a message between the VM's processes is too long"));
        }
        let mut body = vec![0; length as usize];
        (&self.0).read_exact(&mut body).map_err(lost)?;
        if got.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Error::internal("too many open files; raise the limit (ulimit -n)"));
        }
        Ok((cbor::decode(&body)?, Descriptors(descriptors)))
    }

    /// Receives the outcome of a request.
    pub fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        self.receive::<Result<T>>()?.0
    }

    /// Whether a message, or the end of the channel, arrives within `timeout`.
    pub fn is_readable_within(&self, timeout: Duration) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.try_into().ok().as_ref()) != Ok(0)
    }

    /// Whether the other process is still there, and has sent nothing.
    pub fn is_quiet(&self) -> bool {
        !self.is_readable_within(Duration::ZERO)
    }

    /// Tells the other process that no more comes, and waits until it has ended.
    pub fn dismiss(self) {
        let _ = self.0.shutdown(std::net::Shutdown::Write);
        let _ = io::copy(&mut &self.0, &mut io::sink());
    }
}

fn lost(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
            Error::internal("the VM's process has ended")
        }
        _ => Error::internal(format_args!("cannot reach the VM's process: {cause}")),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use serde_bytes::ByteBuf;

    use super::*;

    #[test]
    fn a_long_message_arrives_with_its_descriptors() {
        let (left, right) = UnixStream::pair().unwrap();
        let file = tempfile::tempfile().unwrap();
        file.set_len(7).unwrap();
        let message = ByteBuf::from(vec![9; 3 << 20]);
        let sent = message.clone();
        std::thread::spawn(move || Channel(left).send(&sent, &[file.as_fd()]).unwrap());

        let right = Channel(right);
        let (received, mut descriptors) = right.receive::<ByteBuf>().unwrap();
        assert_eq!(received, message);
        assert_eq!(descriptors.take::<File>().unwrap().metadata().unwrap().len(), 7);
        assert!(descriptors.take::<File>().is_err());
        assert_eq!(right.receive::<()>().err().unwrap().to_string(), "the VM's process has ended");
    }
}
