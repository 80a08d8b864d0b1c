//! Connecting to a guest's agent through its VMM's vsock socket.

use std::io;
use std::os::unix::net::UnixStream as BlockingStream;
use std::path::PathBuf;
use std::sync::Mutex;

use futures_util::future::BoxFuture;
use ramet_base::locked;
use ramet_protocol::agent::PORT;
use ramet_protocol::agent::client::{self, MAX_HANDSHAKE_BYTES, check_handshake};
use ramet_protocol::agent::frame::CHUNK_BYTES;
use rustix::net::sockopt::set_socket_send_buffer_size;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::connector::{Connection, Connector};

pub struct Vsock {
    path: PathBuf,
    /// A connection that has been asked for, and whose answer is still to be read.
    dialled: Mutex<Option<BlockingStream>>,
}

impl Vsock {
    pub fn at(path: PathBuf) -> Self {
        Self { path, dialled: Mutex::default() }
    }

    /// Only for a VMM that has no guest yet. Nobody else has connected to that, so this cannot block.
    pub(super) fn dial_ahead(&self) {
        *locked(&self.dialled) = client::dial(&self.path).ok();
    }

    async fn dial(&self) -> io::Result<UnixStream> {
        let dialled = locked(&self.dialled).take();
        if let Some(stream) = dialled {
            stream.set_nonblocking(true)?;
            return UnixStream::from_std(stream);
        }
        let mut stream = UnixStream::from_std(super::process::connect(&self.path)?)?;
        stream.write_all(format!("CONNECT {PORT}\n").as_bytes()).await?;
        Ok(stream)
    }
}

impl Connector for Vsock {
    fn connect(&self) -> BoxFuture<'_, io::Result<Connection>> {
        Box::pin(async {
            let mut stream = self.dial().await?;
            // Linux doubles this, so two frames fit. A smaller buffer is only slower.
            let _ = set_socket_send_buffer_size(&stream, CHUNK_BYTES);
            let mut line = Vec::with_capacity(MAX_HANDSHAKE_BYTES);
            while !line.contains(&b'\n') {
                let room = (MAX_HANDSHAKE_BYTES - line.len()) as u64;
                if (&mut stream).take(room).read_buf(&mut line).await? == 0 {
                    break;
                }
            }
            let early = line.split_off(line.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1));
            check_handshake(&line)?;
            let (reader, writer) = stream.into_split();
            Ok(Connection::new(io::Cursor::new(early).chain(reader), writer))
        })
    }
}
