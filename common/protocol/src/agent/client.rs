//! A blocking client of the agent, for benchmarks and tests. The daemon shares only its handshake and its errors.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;

use super::frame::{self, Frame, Kind};
use super::{Entrypoint, Exec, Exited, Failure, Greeted, Hello, Instance, PORT, Reply, Request, Started};
use crate::limits::MAX_EXEC_AWAIT_OUTPUT_BYTES;
use crate::unix;

/// The longest answer to `CONNECT`: `OK`, a 32-bit number and the end of the line.
pub const MAX_HANDSHAKE_BYTES: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The agent answered with a failure.
    #[error(transparent)]
    Refused(Failure),
    #[error("no answer from the guest's agent: {0}")]
    Unreachable(#[from] io::Error),
}

impl Error {
    /// For a reply that the protocol does not allow at this point.
    pub fn unexpected_reply() -> Self {
        io::Error::new(io::ErrorKind::InvalidData, "it replied out of turn").into()
    }
}

/// A command's result. Output beyond [`MAX_EXEC_AWAIT_OUTPUT_BYTES`] is an error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    pub exit: Exited,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// Runs operations one after another on a stream.
pub struct Client<S = UnixStream> {
    stream: BufReader<S>,
}

impl Client {
    /// Connects through a VMM's vsock socket, trying until the agent listens or `timeout` has
    /// passed. `timeout` then also bounds each read and write.
    pub fn connect(vsock: &Path, timeout: Duration) -> Result<Self, Error> {
        Self::connect_while(vsock, timeout, || true)
    }

    /// As [`Self::connect`], but gives up as soon as `alive` says that the VM has ended.
    pub fn connect_while(
        vsock: &Path,
        timeout: Duration,
        mut alive: impl FnMut() -> bool,
    ) -> Result<Self, Error> {
        let start = Instant::now();
        loop {
            let left = timeout.saturating_sub(start.elapsed()).max(Duration::from_millis(1));
            match dial(vsock).and_then(|stream| await_answer(stream, left)) {
                Ok(client) => {
                    set_timeout(client.stream(), timeout)?;
                    return Ok(client);
                }
                Err(error) if start.elapsed() >= timeout || !alive() => return Err(error.into()),
                // Each try takes time from the guest; this adds at most 2% to the wait.
                Err(_) => thread::sleep((start.elapsed() / 50).max(Duration::from_micros(500))),
            }
        }
    }
}

/// Asks a VMM for a connection to the agent. The VMM need not have its guest yet.
pub fn dial(vsock: &Path) -> io::Result<UnixStream> {
    let mut stream = unix::connect(vsock)?;
    stream.write_all(format!("CONNECT {PORT}\n").as_bytes()).map(|()| stream)
}

/// Completes a [`dial`]. `timeout` then also bounds each read and write.
fn await_answer(stream: UnixStream, timeout: Duration) -> io::Result<Client> {
    set_timeout(&stream, timeout)?;
    let mut client = Client::new(stream);
    let mut line = Vec::new();
    io::BufRead::read_until(&mut (&mut client.stream).take(MAX_HANDSHAKE_BYTES as u64), b'\n', &mut line)
        .map_err(in_plain_words)?;
    check_handshake(&line).map(|()| client)
}

/// Checks a VMM's answer to `CONNECT`.
pub fn check_handshake(line: &[u8]) -> io::Result<()> {
    if line.starts_with(b"OK ") && line.ends_with(b"\n") {
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::ConnectionRefused, "it does not listen"))
}

fn set_timeout(stream: &UnixStream, timeout: Duration) -> io::Result<()> {
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))
}

impl<S: Read + Write> Client<S> {
    /// For a stream that already leads to the agent, such as a virtio-serial port.
    pub fn new(stream: S) -> Self {
        Self { stream: BufReader::new(stream) }
    }

    pub fn stream(&self) -> &S {
        self.stream.get_ref()
    }

    pub fn stream_mut(&mut self) -> &mut S {
        self.stream.get_mut()
    }

    /// Gives the guest its identity, the time and fresh entropy. Returns the agent's version.
    pub fn hello(&mut self, vm_id: &str, host_name: &str) -> Result<u32, Error> {
        self.greet(vm_id, host_name, None, Instance::default()).map(|greeted| greeted.version)
    }

    /// As [`Self::hello`], and names the program that the guest is to keep running.
    pub fn greet(
        &mut self,
        vm_id: &str,
        host_name: &str,
        entrypoint: Option<Entrypoint>,
        instance: Instance,
    ) -> Result<Greeted, Error> {
        let mut entropy = [0; 32];
        File::open("/dev/urandom")?.read_exact(&mut entropy)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let hello = Hello {
            vm_id: vm_id.into(),
            host_name: host_name.into(),
            unix_nanos: now.as_nanos() as u64,
            entropy,
            entrypoint,
            instance,
        };
        match self.request(&Request::Hello(hello))? {
            Reply::Hello(greeted) => Ok(greeted),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Runs a command to its end.
    pub fn exec(&mut self, exec: Exec) -> Result<Output, Error> {
        self.start(&Request::Exec(exec))?;
        self.finish()
    }

    /// Sends an `Exec` or an `Attach`.
    pub fn start(&mut self, request: &Request) -> Result<Started, Error> {
        match self.request(request)? {
            Reply::Started(started) => Ok(started),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Collects the output of the command that was started, until it ends.
    pub fn finish(&mut self) -> Result<Output, Error> {
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        while stdout.len() + stderr.len() <= MAX_EXEC_AWAIT_OUTPUT_BYTES {
            let frame = self.receive()?;
            match frame.kind {
                Kind::Data => stdout.extend(frame.payload),
                Kind::ErrorData => stderr.extend(frame.payload),
                Kind::Message => match reply(&frame)? {
                    Reply::Exited(exit) => return Ok(Output { exit, stdout, stderr }),
                    _ => return Err(Error::unexpected_reply()),
                },
            }
        }
        Err(io::Error::other(format!("the output is over {MAX_EXEC_AWAIT_OUTPUT_BYTES} bytes")).into())
    }

    /// The next page of [`Request::ListOwners`].
    pub fn owners(&mut self, after: String) -> Result<Vec<String>, Error> {
        match self.request(&Request::ListOwners { after })? {
            Reply::Owners { owners } => Ok(owners),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Sends a request and returns its first reply.
    pub fn request(&mut self, request: &Request) -> Result<Reply, Error> {
        self.send(request)?;
        reply(&self.receive()?)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.stream.get_mut().write_all(&frame::message(message)?).map_err(in_plain_words)
    }

    pub fn receive(&mut self) -> io::Result<Frame> {
        Frame::read(&mut self.stream).map_err(in_plain_words)
    }
}

fn reply(frame: &Frame) -> Result<Reply, Error> {
    match frame.message()? {
        Reply::Failed(failure) => Err(Error::Refused(failure)),
        reply => Ok(reply),
    }
}

fn in_plain_words(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
        io::ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "the connection was lost"),
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connecting_tries_again_until_the_agent_listens() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("vsock");
        let listener = unix::bind(&path).unwrap();
        thread::spawn(move || {
            drop(listener.accept());
            let (mut stream, _) = listener.accept().unwrap();
            stream.read_exact(&mut [0; "CONNECT 1024\n".len()]).unwrap();
            stream.write_all(b"OK 7\n").unwrap();
            Frame::read(&mut stream).unwrap();
            stream
                .write_all(&frame::message(&Reply::Hello(Greeted { version: 9, has_owners: false })).unwrap())
                .unwrap();
        });
        let mut client = Client::connect(&path, Duration::from_secs(30)).unwrap();
        assert_eq!(client.hello("id", "name").unwrap(), 9);
    }

    #[test]
    fn connecting_ends_with_the_vm() {
        assert!(Client::connect_while(Path::new("/no/such/socket"), Duration::MAX, || false).is_err());
    }
}
