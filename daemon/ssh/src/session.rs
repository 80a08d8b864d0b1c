//! Joins a session's channel to a command in the guest. Each direction moves only as fast as its
//! reader, and neither waits for the other.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use ramet_base::error::{Context, Error, Result, one_line};
use ramet_machine::guest::session::needs_flush;
use ramet_machine::guest::{Guest, InputStream, Process};
use ramet_protocol::agent::frame::{CHUNK_BYTES, Kind};
use ramet_protocol::agent::{Exec, Input, WindowSize};
use ramet_protocol::limits::LAST_INPUT_SECONDS;
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, Sig};
use tokio::sync::{Notify, mpsc};
use tokio::time::sleep;

use super::channels::ChannelSlot;
use crate::login::Login;

/// The exit status when Ramet fails, as opposed to the command.
const OWN_FAILURE: u32 = 125;
/// RFC 4254, section 5.2.
const STDERR: u32 = 1;
const ACTION: &str = "open a session in";

type Writer = ChannelWriteHalf<Msg>;

pub async fn run(
    login: &Login,
    channel: Channel<Msg>,
    mut slot: ChannelSlot,
    exec: Exec,
    signals: mpsc::Receiver<i32>,
) {
    let (mut reader, writer) = channel.split();
    let has_tty = exec.tty.is_some();
    let closed = Notify::new();
    let work = async {
        let status = match join(login, exec, &mut reader, &writer, signals, &closed).await {
            Ok(status) => status,
            Err(error) => {
                let line_end = if has_tty { "\r\n" } else { "\n" };
                let line = format!(
                    "{}ramet: {}{line_end}",
                    if has_tty { line_end } else { "" },
                    one_line(&error.message)
                );
                writer.extended_data_bytes(STDERR, line).await?;
                OWN_FAILURE
            }
        };
        writer.exit_status(status).await?;
        writer.eof().await?;
        writer.close().await
    };
    let abandoned = async {
        let _ = (&mut slot.closed).await;
        // A terminal is hung up at once. Any other command first gets the input that is still queued.
        if !has_tty {
            closed.notify_one();
            sleep(last_input_time(login)).await;
        }
    };
    tokio::select! {
        // It fails only when the connection has ended.
        _ = work => {}
        () = abandoned => {}
    }
    discard_queued(&mut reader);
}

/// The library holds on to the queue of a channel that the gateway closed.
pub fn discard_queued(reader: &mut ChannelReadHalf) {
    while let Some(Some(_)) = reader.wait().now_or_never() {}
}

fn last_input_time(login: &Login) -> Duration {
    login.services.host.time_scale().seconds(LAST_INPUT_SECONDS)
}

/// Returns the exit status. `closed` is notified when the client has closed the channel.
async fn join(
    login: &Login,
    exec: Exec,
    reader: &mut ChannelReadHalf,
    writer: &Writer,
    signals: mpsc::Receiver<i32>,
    closed: &Notify,
) -> Result<u32> {
    let guest = login.guest(ACTION).await?;
    let needs_flush = needs_flush(&guest, &exec.command);
    let process = guest.session(exec).await.context(format!("cannot {ACTION} {}", guest.label))?;
    let Process { started, mut output, mut input, .. } = process;
    let mut input = pin!(to_guest(reader, &mut input));
    let client_left = || Error::bad_request("the client left");
    let exited = tokio::select! {
        exited = output.forward(|kind, bytes| to_client(writer, kind, bytes)) => Some(exited?),
        () = closed.notified() => None,
        () = &mut input => return Err(client_left()),
        never = forward_signals(&guest, &started.id, signals) => match never {},
    };
    let Some(exited) = exited else {
        output.discard_during(input, last_input_time(login)).await;
        return Err(client_left());
    };
    if needs_flush {
        guest.flush().await.context(format!("cannot write the files to the disk of {}", guest.label))?;
    }
    Ok(exited.exit_code.try_into().unwrap_or(OWN_FAILURE))
}

async fn to_client(writer: &Writer, kind: Kind, bytes: Vec<u8>) -> Result<()> {
    let sent = match kind {
        Kind::ErrorData => writer.extended_data_bytes(STDERR, bytes).await,
        _ => writer.data_bytes(bytes).await,
    };
    sent.map_err(Error::bad_request)
}

/// Returns when the client has closed the channel.
async fn to_guest(reader: &mut ChannelReadHalf, sender: &mut InputStream) {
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

/// Signals do not queue behind the input, since the command may not be reading that.
async fn forward_signals(guest: &Guest, id: &str, mut signals: mpsc::Receiver<i32>) -> Infallible {
    while let Some(signal) = signals.recv().await {
        // It fails if the command or the VM has gone, and the output then says so.
        let _ = guest.signal(id, signal).await;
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
