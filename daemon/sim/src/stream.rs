//! The agent's end of a connection from the daemon.

use std::io;

use ramet_protocol::agent::frame::{self, Frame, HEADER_BYTES};
use ramet_protocol::agent::{Reply, Request};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};

pub struct AgentStream(pub DuplexStream);

impl AgentStream {
    pub async fn frame(&mut self) -> io::Result<Frame> {
        read_frame(&mut self.0).await
    }

    pub async fn request(&mut self) -> io::Result<Request> {
        self.frame().await?.message()
    }

    pub async fn reply(&mut self, reply: Reply) -> io::Result<()> {
        self.0.write_all(&frame::message(&reply)?).await
    }

    pub async fn data(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(&frame::data(bytes)).await
    }

    /// Answers a `Connect`, `Dial` or `Take` by joining the connection to `server`. Each direction ends by itself,
    /// and an error in either cuts both.
    pub async fn join(mut self, server: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        self.reply(Reply::Ready).await?;
        let (mut from_daemon, mut to_daemon) = tokio::io::split(self.0);
        let (mut from_server, mut to_server) = tokio::io::split(server);
        let inward = async {
            loop {
                let payload = read_frame(&mut from_daemon).await?.payload;
                if payload.is_empty() {
                    return to_server.shutdown().await;
                }
                to_server.write_all(&payload).await?;
            }
        };
        let outward = async {
            let mut buffer = vec![0; 16 << 10];
            loop {
                match from_server.read(&mut buffer).await? {
                    0 => return to_daemon.write_all(&frame::data_header(0)).await,
                    count => to_daemon.write_all(&frame::data(&buffer[..count])).await?,
                }
            }
        };
        tokio::try_join!(inward, outward).map(drop)
    }
}

pub(crate) async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header).await?;
    let (kind, length) = frame::parse_header(header)?;
    let mut payload = vec![0; length];
    stream.read_exact(&mut payload).await?;
    Ok(Frame { kind, payload })
}
