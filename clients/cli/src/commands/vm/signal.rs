//! `ramet vm signal`.

use std::io::{self, Read};

use anyhow::{Context, Result, bail};
use clap::Args;
use ramet_client::Client;
use ramet_protocol::api::{SignalVm, VmState};
use ramet_protocol::limits::MAX_SIGNAL_DATA_BYTES;

use super::name::VmName;
use crate::output::{Output, notice};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    vm: VmName,
    /// The name that `ramet-guest wait` was given
    name: String,
    /// The text that it prints; `-` reads it from standard input
    #[arg(allow_negative_numbers = true)]
    data: Option<String>,
}

pub fn run(client: &Client, Options { vm, name, data }: Options, output: Output) -> Result<()> {
    let data = if data.as_deref() == Some("-") { Some(read_input()?) } else { data };
    let sent = client.signal_vm(&vm.vm, &SignalVm { name, data })?;
    let vm = &vm.vm;
    let name = &sent.name;
    match &sent.wake_error {
        Some(error) => notice(format_args!("the signal is kept, but {vm} did not wake: {error}")),
        None if sent.state == VmState::Stopped => notice(format_args!("{vm} is stopped; the signal is kept")),
        None if !sent.awaited => {
            notice(format_args!("{vm} does not wait for {name} yet; the signal is kept"))
        }
        None => {}
    }
    output.result(&sent, String::new)
}

fn read_input() -> Result<String> {
    let mut bytes = Vec::new();
    let mut input = io::stdin().take(MAX_SIGNAL_DATA_BYTES as u64 + 1);
    if input.read_to_end(&mut bytes).context("cannot read standard input")? > MAX_SIGNAL_DATA_BYTES {
        bail!("a signal's data is at most {MAX_SIGNAL_DATA_BYTES} bytes; copy more with `ramet vm cp`");
    }
    String::from_utf8(bytes).ok().context("a signal's data is UTF-8 text; encode other bytes, as with base64")
}
