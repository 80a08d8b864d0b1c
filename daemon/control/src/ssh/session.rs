//! Joins a session's channel to a command in the guest. Each direction moves only as fast as its
//! reader, and neither waits for the other.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use futures_util::FutureExt;
use ramet_protocol::agent::frame::{CHUNK_BYTES, Kind};
use ramet_protocol::agent::{Exec, Input, Reply, Request, WindowSize};
use ramet_protocol::limits::LAST_INPUT_SECONDS;
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, Sig};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::channels::Place;
use super::{Visit, command, printable};
use crate::agent::link::{self, Received, Receiver, Sender, out_of_turn};
use crate::error::{Context, Error, Result};
use crate::guest::Guest;

/// The exit status when Ramet fails, as opposed to the command.
const OWN_FAILURE: u32 = 125;
/// RFC 4254, section 5.2.
const STDERR: u32 = 1;
const ACTION: &str = "open a session in";

type Writer = ChannelWriteHalf<Msg>;

pub async fn run(
    visit: &Visit,
    channel: Channel<Msg>,
    mut place: Place,
    exec: Exec,
    signals: mpsc::Receiver<i32>,
) {
    let ((mut reader, writer), has_tty) = (channel.split(), exec.tty.is_some());
    let work = async {
        let status = match join(visit, exec, &mut reader, &writer, signals).await {
            Ok(status) => status,
            Err(error) => {
                let line_end = if has_tty { "\r\n" } else { "\n" };
                let line =
                    format!("{}ramet: {}{line_end}", if has_tty { line_end } else { "" }, printable(&error));
                writer.extended_data_bytes(STDERR, line).await?;
                OWN_FAILURE
            }
        };
        writer.exit_status(status).await?;
        writer.eof().await?;
        writer.close().await
    };
    let left = async {
        let _ = (&mut place.closed).await;
        if !has_tty {
            sleep(Duration::from_secs(LAST_INPUT_SECONDS) * visit.daemon.slowness()).await;
        }
    };
    tokio::select! {
        // It fails only when the connection has ended.
        _ = work => {}
        () = left => {}
    }
    discard_queued(&mut reader);
}

/// The library holds on to the queue of a channel that the gateway closed.
pub fn discard_queued(reader: &mut ChannelReadHalf) {
    while let Some(Some(_)) = reader.wait().now_or_never() {}
}

/// Returns the exit status.
async fn join(
    visit: &Visit,
    exec: Exec,
    reader: &mut ChannelReadHalf,
    writer: &Writer,
    signals: mpsc::Receiver<i32>,
) -> Result<u32> {
    let guest = visit.guest(ACTION).await?;
    let needs_flush = command::needs_flush(&guest, &exec.command);
    let start = async { link::request(&guest, &command::prepare(&guest, exec).await?).await };
    let (reply, receiver, mut sender) = start.await.context(format!("cannot {ACTION} {}", guest.label))?;
    let Reply::Started(started) = reply else { return Err(out_of_turn()) };
    let status = tokio::select! {
        status = to_client(receiver, writer) => status?,
        () = to_guest(reader, &mut sender) => return Err(Error::bad_request("the client left")),
        never = pass_signals(&guest, &started.id, signals) => match never {},
    };
    if needs_flush {
        link::flush(&guest)
            .await
            .context(format!("cannot write the files to the disk of {}", guest.label))?;
    }
    Ok(status)
}

async fn to_client(mut receiver: Receiver, writer: &Writer) -> Result<u32> {
    loop {
        let sent = match receiver.next().await? {
            Received::Data(Kind::ErrorData, bytes) => writer.extended_data_bytes(STDERR, bytes).await,
            Received::Data(_, bytes) => writer.data_bytes(bytes).await,
            Received::Reply(Reply::Exited(exited)) => {
                return Ok(exited.exit_code.try_into().unwrap_or(OWN_FAILURE));
            }
            Received::Reply(_) => return Err(out_of_turn()),
        };
        sent.map_err(Error::bad_request)?;
    }
}

/// Returns when the client has closed the channel.
async fn to_guest(reader: &mut ChannelReadHalf, sender: &mut Sender) {
    let mut next = None;
    loop {
        if next.is_none() {
            next = reader.wait().await;
        }
        let Some(message) = next.take() else { return };
        match message {
            // SSH's packets are small, so those that are already here share a frame.
            ChannelMsg::Data { data } => {
                let mut gathered = data.to_vec();
                loop {
                    next = reader.wait().now_or_never().flatten();
                    match &next {
                        Some(ChannelMsg::Data { data }) if gathered.len() + data.len() <= CHUNK_BYTES => {
                            gathered.extend_from_slice(data);
                        }
                        _ => break,
                    }
                }
                sender.data(&gathered).await;
            }
            ChannelMsg::Eof => sender.input(Input::End).await,
            ChannelMsg::WindowChange { col_width, row_height, .. } => {
                sender.input(Input::Resize(window(col_width, row_height))).await;
            }
            _ => {}
        }
    }
}

/// Apart from the input, which the command may not be reading.
async fn pass_signals(guest: &Guest, id: &str, mut signals: mpsc::Receiver<i32>) -> Infallible {
    while let Some(signal) = signals.recv().await {
        // It fails if the command or the VM has gone, which the output then tells.
        let _ = link::ask(guest, Request::Signal { id: id.into(), signal }).await;
    }
    pending().await
}

/// A client without a terminal of its own says 0.
pub fn window(cols: u32, rows: u32) -> WindowSize {
    let size = |given: u32, usual| if given == 0 { usual } else { given.try_into().unwrap_or(u16::MAX) };
    WindowSize { cols: size(cols, 80), rows: size(rows, 24) }
}

/// Those of RFC 4254, section 6.10.
pub fn signal_number(signal: &Sig) -> Option<i32> {
    Some(match signal {
        Sig::ABRT => libc::SIGABRT,
        Sig::ALRM => libc::SIGALRM,
        Sig::FPE => libc::SIGFPE,
        Sig::HUP => libc::SIGHUP,
        Sig::ILL => libc::SIGILL,
        Sig::INT => libc::SIGINT,
        Sig::KILL => libc::SIGKILL,
        Sig::PIPE => libc::SIGPIPE,
        Sig::QUIT => libc::SIGQUIT,
        Sig::SEGV => libc::SIGSEGV,
        Sig::TERM => libc::SIGTERM,
        Sig::USR1 => libc::SIGUSR1,
        Sig::Custom(name) => (name == "USR2").then_some(libc::SIGUSR2)?,
    })
}
