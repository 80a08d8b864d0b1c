//! `ramet shutdown`.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ramet_base::home::Home;
use ramet_client::Client;
use ramet_protocol::api::{Failure, ShutDown};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, pidfd_open};

use crate::daemon::{autostart, connect};
use crate::output::Output;

const END_POLL: Duration = Duration::from_millis(20);

pub fn run(output: Output) -> Result<()> {
    let client = connect::from_env()?;
    let done = match client.remote() {
        Some(_) => shut_down_remote(&client)?,
        None => shut_down_local(&Home::from_env()?)?,
    };
    output.result(&done, String::new)
}

/// Returns when the daemon no longer listens.
fn shut_down_remote(client: &Client) -> Result<ShutDown> {
    let done = client.shut_down()?;
    while client.connect().is_ok() {
        sleep(END_POLL);
    }
    Ok(done)
}

/// Returns when the process that held the data directory is gone.
fn shut_down_local(home: &Home) -> Result<ShutDown> {
    let nothing = ShutDown { suspended: Vec::new() };
    // An emulated host that has lost its outer process is shutting down by itself.
    while home.holder()?.is_none() && ramet_emulator::is_disk_in_use(home.path()) {
        sleep(END_POLL);
    }
    let Some(holder) = home.holder()? else { return Ok(nothing) };
    let process = holder.pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let is_alive = || anyhow::Ok(home.holder()?.is_some_and(|now| now.pid == holder.pid));

    let client = connect::without_autostart(home).with_api_key(connect::api_key()?);
    let deadline = Instant::now() + autostart::DAEMON_TIMEOUT;
    let done = loop {
        match client.shut_down() {
            Ok(done) => break done,
            Err(error) if error.is::<Failure>() || Instant::now() > deadline => {
                return Err(error).context("the daemon is still running");
            }
            // It does not listen yet, or is ending already.
            Err(_) if is_alive()? => sleep(END_POLL),
            Err(_) => break nothing,
        }
    };
    if let Some(process) = process {
        // If a signal interrupts this wait, the loop below waits for the lock instead.
        let _ = poll(&mut [PollFd::new(&process, PollFlags::IN)], None);
    }
    while is_alive()? {
        sleep(END_POLL);
    }
    Ok(done)
}
