//! Commands that go straight to a guest's agent.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use ramet_protocol::agent::client::{Client, Output};
use ramet_protocol::agent::{Exec, Input, Request, frame};

use super::vm::Commands;
use crate::process::{self, Process};
use crate::wait;

pub fn connect_vsock(socket: &Path, process: Option<&Process>) -> Result<Box<dyn Commands>> {
    let process = process.context("the VM does not run")?;
    let is_alive = || process.is_alive() && wait::check_interrupt().is_ok();
    match Client::connect_while(socket, wait::timeout(), is_alive) {
        Err(_) if !process.is_alive() => bail!("the VMM ended: {}", process.last_words()),
        result => Ok(Box::new(result?)),
    }
}

impl Commands for Client {
    fn greet(&mut self) -> Result<bool> {
        self.hello("bench", "bench")?;
        Ok(true)
    }

    fn run(&mut self, command: &[&str]) -> Result<String> {
        printed(self.exec(Exec::argv(command.iter().copied()))?)
    }

    fn copy_in(&mut self, from: &Path, to: &str) -> Result<()> {
        let archive = process::output(Command::new("tar").arg("-cC").arg(from).arg("."))?;
        let unpack = Exec::shell(format!("mkdir {to} && tar -xC {to} && cat >/dev/null && sync"));
        self.start(&Request::Exec(Exec { stdin: true, ..unpack }))?;
        for chunk in archive.chunks(frame::CHUNK_BYTES) {
            self.stream_mut().write_all(&frame::data(chunk))?;
        }
        self.send(&Input::End)?;
        printed(self.finish()?).map(drop)
    }
}

fn printed(output: Output) -> Result<String> {
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    let status = output.exit.exit_code;
    ensure!(status == 0, "a command in the guest ended with {status}: {}", text(&output.stderr));
    Ok(text(&output.stdout))
}
