//! A connection to a guest's agent. The guest is not trusted: its frames are bounded, and so is the
//! wait for anything that it should answer at once.

use std::borrow::Cow;
use std::io::{self, IoSlice};
use std::time::Duration;

use futures_util::FutureExt;
use ramet_protocol::agent::client::{MAX_HANDSHAKE_BYTES, check_handshake};
use ramet_protocol::agent::frame::{self, CHUNK_BYTES, Frame, HEADER_BYTES, Kind};
use ramet_protocol::agent::{
    FLUSH_VERSION, FULL_VERSION, Failure, FailureCode, Input, PORT, Reply, Request, TERMINAL_VERSION,
};
use ramet_protocol::api::Code;
use ramet_protocol::json::count_values;
use ramet_protocol::limits::{MAX_AGENT_REPLY_VALUES, MAX_ENDED_COMMANDS, MAX_RUNNING_COMMANDS};
use ramet_protocol::unix;
use rustix::net::sockopt::set_socket_send_buffer_size;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::error::{Error, Result};
use crate::guest::{Gone, Guest};
use crate::history::Watch;

/// How long a guest has for what it should do at once. It may be rebooting, or short of memory.
pub const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// How much of an agent's error is passed on.
const MAX_MESSAGE_CHARS: usize = 1000;

pub enum Received {
    Reply(Reply),
    Data(Kind, Vec<u8>),
}

pub struct Receiver {
    guest: Guest,
    stream: BufReader<OwnedReadHalf>,
    /// Of a user's command, until its exit.
    pub watch: Option<Watch>,
}

/// A failure to send is never reported: the [`Receiver`] then learns of it too, and of its cause.
pub struct Sender(OwnedWriteHalf);

/// An operation that has had its first reply. Dropping the sender ends the operation.
pub type Operation = (Reply, Receiver, Sender);

pub async fn request(guest: &Guest, request: &Request) -> Result<Operation> {
    match open(guest, request, async { Ok(()) }).await? {
        (Reply::Failed(failure), ..) => Err(refusal(failure)),
        operation => Ok(operation),
    }
}

/// As [`request`], but a refusal is a reply. `last_step` is taken when the agent has been reached
/// and knows nothing yet.
pub async fn open(
    guest: &Guest,
    request: &Request,
    last_step: impl Future<Output = Result<()>>,
) -> Result<Operation> {
    let (mut sent, mut owned) = (Cow::Borrowed(request), None);
    if let Some(starter) = &guest.starter
        && let Request::Exec(exec) | Request::Session(exec) = sent.to_mut()
    {
        let owner = starter.owner_as(exec.user.as_deref());
        exec.owner = Some(owner.to_string());
        owned = Some((starter.clone(), owner));
    }
    let frames = frame::message(&sent).map_err(|error| Error::new(Code::TooLarge, error))?;
    let entry = guest.recorder.as_ref().map(|recorder| recorder.admit(request)).transpose()?.flatten();
    in_time(guest, async {
        let (receiver, sender) = tokio::select! {
            biased;
            // After a rollback, the same socket leads to another VM than the caller meant.
            why = guest.gone() => return Err(guest.gone_error(&why)),
            link = connect(guest) => link,
        };
        last_step.await?;
        if entry.is_none() && owned.is_none() {
            return exchange(frames, receiver, sender).await;
        }
        // In a task of its own, so that a client that leaves or is revoked now does not leave its command
        // unrecorded or running.
        let recorded = tokio::spawn(within(PATIENCE * guest.slowness, async move {
            let (reply, mut receiver, sender) = exchange(frames, receiver, sender).await?;
            if let Reply::Started(started) = &reply {
                receiver.watch = entry.map(|entry| entry.started(started));
            }
            if let Some((starter, owner)) = owned {
                starter.check_again(&owner);
            }
            Ok((reply, receiver, sender))
        }));
        recorded.await.map_err(Error::internal)?
    })
    .await
}

async fn exchange(request: Vec<u8>, mut receiver: Receiver, mut sender: Sender) -> Result<Operation> {
    sender.send(&request).await;
    match receiver.receive().await? {
        Received::Reply(reply) => Ok((reply, receiver, sender)),
        Received::Data(..) => Err(out_of_turn()),
    }
}

/// For a request that has one reply.
pub async fn ask(guest: &Guest, question: Request) -> Result<Reply> {
    let reply = request(guest, &question).await?.0;
    make_durable(guest, &question).await.map(|()| reply)
}

/// Call it when `request` has succeeded. An older agent answers a change of files while that is only in
/// the guest's memory.
pub async fn make_durable(guest: &Guest, request: &Request) -> Result<()> {
    use Request::*;
    let changes_files = matches!(
        request,
        WriteFile { defers_sync: false, .. }
            | Unpack { .. }
            | MakeDirectory { .. }
            | Remove { .. }
            | Rename { .. }
    );
    if changes_files && (TERMINAL_VERSION..FLUSH_VERSION).contains(&guest.agent_version) {
        flush(guest).await?;
    }
    Ok(())
}

/// Has the guest write all of its changes to its disk.
pub async fn flush(guest: &Guest) -> Result<()> {
    let guest = &guest.clone().unrecorded();
    let (_, mut receiver, _sender) = request(guest, &Request::flush_for(guest.agent_version)).await?;
    in_time(guest, async {
        loop {
            if let Received::Reply(reply) = receiver.next().await? {
                // An image with no `sync` has always taken files, and still does.
                check_flushed(&reply).unwrap_or_else(crate::log);
                return Ok(());
            }
        }
    })
    .await
}

/// For the last reply to [`Request::flush_for`].
pub fn check_flushed(reply: &Reply) -> Result<()> {
    match reply {
        Reply::Exited(exit) if exit.exit_code != 0 => {
            let status = exit.exit_code;
            let message = format!(
                "a guest's `sync` failed with status {status}; after a stop and a start it needs none"
            );
            Err(Error::new(Code::GuestFailed, message))
        }
        _ => Ok(()),
    }
}

/// For a request that takes data, and then says `Done`.
pub async fn upload(guest: &Guest, order: Request, mut data: impl AsyncRead + Unpin) -> Result<()> {
    let (Reply::Ready, mut receiver, mut sender) = request(guest, &order).await? else {
        return Err(out_of_turn());
    };
    // After a failure the agent still takes all the data, so its reply can wait.
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    while data.read_buf(&mut chunk).await? > 0 {
        in_time(guest, sender.data(&chunk).map(Ok)).await?;
        chunk.clear();
    }
    match in_time(guest, sender.input(Input::End).then(|()| receiver.next())).await? {
        Received::Reply(Reply::Done) => make_durable(guest, &order).await,
        _ => Err(out_of_turn()),
    }
}

/// A suspended guest keeps the agent that it booted with, which may ignore what it does not know.
pub fn require_full(guest: &Guest) -> Result<()> {
    require(guest, FULL_VERSION)
}

pub fn require_terminals(guest: &Guest) -> Result<()> {
    require(guest, TERMINAL_VERSION)
}

fn require(guest: &Guest, version: u32) -> Result<()> {
    if guest.agent_version >= version {
        return Ok(());
    }
    let message = "the guest's agent is too old for this; stop and start the VM to renew it";
    Err(Error::new(Code::WrongState, message))
}

/// The two directions of a TCP connection in the guest, which `order` makes.
pub async fn tunnel(guest: &Guest, order: &Request) -> Result<(BufReader<OwnedReadHalf>, OwnedWriteHalf)> {
    match request(guest, order).await? {
        (Reply::Ready, receiver, sender) => Ok((receiver.stream, sender.0)),
        _ => Err(out_of_turn()),
    }
}

/// Bounds the wait for something that a healthy guest does at once.
pub async fn in_time<T>(guest: &Guest, step: impl Future<Output = Result<T>>) -> Result<T> {
    within(PATIENCE * guest.slowness, step).await
}

pub async fn within<T>(patience: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(patience, step).await.unwrap_or_else(|_| {
        let seconds = patience.as_secs();
        Err(Error::new(Code::GuestFailed, format!("the guest did not answer in {seconds} s; see its logs")))
    })
}

pub fn out_of_turn() -> Error {
    Error::new(Code::GuestFailed, "the guest's agent replied out of turn")
}

async fn connect(guest: &Guest) -> (Receiver, Sender) {
    loop {
        match handshake(guest).await {
            Ok(link) => return link,
            Err(_) => tokio::time::sleep(RETRY_INTERVAL * guest.slowness).await,
        }
    }
}

async fn handshake(guest: &Guest) -> io::Result<(Receiver, Sender)> {
    let stream = match UnixStream::connect(&guest.vsock).await {
        // The path is too long to be an address.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            let path = guest.vsock.clone();
            let stream = tokio::task::spawn_blocking(move || unix::connect(&path)).await??;
            stream.set_nonblocking(true)?;
            UnixStream::from_std(stream)?
        }
        stream => stream?,
    };
    // Linux doubles this, so two frames fit. A smaller buffer is only slower.
    let _ = set_socket_send_buffer_size(&stream, CHUNK_BYTES);
    let (reader, mut writer) = stream.into_split();
    writer.write_all(format!("CONNECT {PORT}\n").as_bytes()).await?;
    let mut stream = BufReader::new(reader);
    let mut line = Vec::new();
    (&mut stream).take(MAX_HANDSHAKE_BYTES as u64).read_until(b'\n', &mut line).await?;
    check_handshake(&line)?;
    Ok((Receiver { guest: guest.clone(), stream, watch: None }, Sender(writer)))
}

impl Sender {
    pub async fn data(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(CHUNK_BYTES) {
            let header = frame::data_header(chunk.len());
            let mut parts = &mut [IoSlice::new(&header), IoSlice::new(chunk)][..];
            while !parts.is_empty() {
                let Ok(count @ 1..) = self.0.write_vectored(parts).await else { return };
                IoSlice::advance_slices(&mut parts, count);
            }
        }
    }

    pub async fn input(&mut self, input: Input) {
        self.send(&frame::message(&input).unwrap_or_default()).await;
    }

    async fn send(&mut self, frames: &[u8]) {
        let _ = self.0.write_all(frames).await;
    }
}

impl Receiver {
    /// The agent's refusal is an error, and so is the end of the stream, which then says why.
    pub async fn next(&mut self) -> Result<Received> {
        match self.receive().await? {
            Received::Reply(Reply::Failed(failure)) => Err(refusal(failure)),
            Received::Reply(Reply::Exited(exited)) => {
                // A recovery undoes the command, so its status would mislead.
                if let Some(watch) = self.watch.take()
                    && !watch.exited(exited).await
                    && let Some(why @ Gone::Crashed(_)) = self.guest.why_dropped().await
                {
                    return Err(self.guest.gone_error(&why));
                }
                Ok(Received::Reply(Reply::Exited(exited)))
            }
            received => Ok(received),
        }
    }

    /// Drops what comes, up to the end of the stream.
    pub async fn discard(mut self) {
        let _ = tokio::io::copy_buf(&mut self.stream, &mut tokio::io::sink()).await;
    }

    async fn receive(&mut self) -> Result<Received> {
        match self.read().await {
            Ok(received) => Ok(received),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(Error::new(
                Code::GuestFailed,
                format!("the guest's agent is broken: {}", short(&error.to_string())),
            )),
            Err(_) => Err(match self.guest.why_dropped().await {
                Some(why) => self.guest.gone_error(&why),
                None => Error::new(
                    Code::GuestFailed,
                    "the connection was lost; the guest rebooted, or its agent was killed",
                ),
            }),
        }
    }

    async fn read(&mut self) -> io::Result<Received> {
        let mut header = [0; HEADER_BYTES];
        self.stream.read_exact(&mut header).await?;
        let (kind, length) = frame::parse_header(header)?;
        // With room for the byte that a WebSocket's message starts with.
        let mut payload = Vec::with_capacity(length + 1);
        let mut rest = (&mut self.stream).take(length as u64);
        while payload.len() < length {
            if rest.read_buf(&mut payload).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        match kind {
            Kind::Message => {
                Ok(Received::Reply(self.guest.mask.apply_to_reply(reply(Frame { kind, payload })?)))
            }
            _ => Ok(Received::Data(kind, payload)),
        }
    }
}

fn reply(frame: Frame) -> io::Result<Reply> {
    let too_many = |what| io::Error::new(io::ErrorKind::InvalidData, format!("it sent too many {what}"));
    if count_values(&frame.payload) > MAX_AGENT_REPLY_VALUES {
        return Err(too_many("values"));
    }
    match frame.message()? {
        // Well over what the real agent holds.
        Reply::Commands { commands } if commands.len() > 2 * (MAX_RUNNING_COMMANDS + MAX_ENDED_COMMANDS) => {
            Err(too_many("commands"))
        }
        reply => Ok(reply),
    }
}

pub fn refusal(failure: Failure) -> Error {
    let code = match failure.code {
        FailureCode::BadRequest => Code::BadRequest,
        FailureCode::NotFound => Code::NotFound,
        FailureCode::Denied => Code::Forbidden,
        FailureCode::Unsupported => Code::UnsupportedOption,
        // A guest's full disk is no fault of the host.
        FailureCode::NoSpace | FailureCode::Exhausted | FailureCode::Internal => Code::GuestFailed,
    };
    Error::new(code, short(&failure.message))
}

pub fn short(text: &str) -> String {
    text.chars().take(MAX_MESSAGE_CHARS).collect()
}
