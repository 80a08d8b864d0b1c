//! A client of a Unix socket that speaks HTTP with JSON.

use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use ramet_protocol::unix;
use ramet_protocol::vmm::client::{read_reply, request};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wait;

pub struct Api {
    socket: PathBuf,
    keeps_alive: bool,
    /// Calls that are made at the same time each take a connection of their own.
    idle: Mutex<Vec<UnixStream>>,
}

impl Api {
    pub fn kept_alive(socket: PathBuf) -> Self {
        Self { socket, keeps_alive: true, idle: Mutex::default() }
    }

    /// For a server that takes one request on each connection.
    pub fn one_shot(socket: PathBuf) -> Self {
        Self { socket, keeps_alive: false, idle: Mutex::default() }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Opens the connection that the next call uses.
    pub fn connect(&self) -> io::Result<()> {
        let stream = self.open()?;
        self.idle().push(stream);
        Ok(())
    }

    /// A body of `()` is none.
    pub fn call<T: DeserializeOwned>(&self, method: &str, route: &str, body: impl Serialize) -> Result<T> {
        let body = Some(serde_json::to_vec(&body)?).filter(|body| body != b"null").unwrap_or_default();
        let reply = self.exchange(method, route, &body)?;
        let parsed = serde_json::from_slice(if reply.is_empty() { b"null" } else { &reply });
        parsed.with_context(|| format!("cannot read the reply to {method} {route}"))
    }

    /// Returns the body of a reply that is not an error.
    pub fn exchange(&self, method: &str, route: &str, body: &[u8]) -> Result<Vec<u8>> {
        let exchange = || {
            let mut stream = self.take_connection()?;
            stream.write_all(&request(method, route, body))?;
            let (status, reply) = match read_reply(BufReader::new(&stream)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    bail!("no answer in {:.0?}", wait::patience())
                }
                result => result?,
            };
            if self.keeps_alive {
                self.idle().push(stream);
            }
            ensure!(status < 300, "{}", String::from_utf8_lossy(&reply).trim());
            Ok(reply)
        };
        exchange().with_context(|| format!("{method} {route}"))
    }

    fn take_connection(&self) -> io::Result<UnixStream> {
        loop {
            let Some(stream) = self.idle().pop() else { break };
            // An idle connection is readable only once the server has closed it.
            if poll(&mut [PollFd::new(&stream, PollFlags::IN)], Some(&Timespec::default())) == Ok(0) {
                return Ok(stream);
            }
        }
        self.open()
    }

    fn open(&self) -> io::Result<UnixStream> {
        let stream = unix::connect(&self.socket)?;
        stream.set_read_timeout(Some(wait::patience()))?;
        stream.set_write_timeout(Some(wait::patience()))?;
        Ok(stream)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<UnixStream>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufRead;
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    fn a_connection_is_kept_until_the_server_closes_it() {
        let directory = tempfile::tempdir().unwrap();
        let api = Api::kept_alive(directory.path().join("api"));
        let listener = unix::bind(api.socket()).unwrap();
        let (sender, closed) = mpsc::channel();
        // It answers two requests on each connection, with that connection's number.
        thread::spawn(move || {
            for (number, stream) in listener.incoming().flatten().take(2).enumerate() {
                let ends = BufReader::new(&stream).lines().map(Result::unwrap).filter(String::is_empty);
                for _ in ends.take(2) {
                    write!(&stream, "HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n{number}").unwrap();
                }
                stream.shutdown(std::net::Shutdown::Both).unwrap();
                let _ = sender.send(());
            }
        });
        let call = || api.call::<usize>("GET", "/", ()).unwrap();
        assert_eq!([call(), call()], [0, 0]);
        closed.recv().unwrap();
        assert_eq!(call(), 1);
    }
}
