//! A client of QEMU's machine protocol.

use std::fs::File;
use std::io::{BufRead, BufReader, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

use crate::wait;

pub struct Qmp {
    stream: BufReader<UnixStream>,
    events: Vec<Value>,
}

impl Qmp {
    pub fn new(stream: UnixStream) -> Result<Self> {
        stream.set_read_timeout(Some(wait::timeout()))?;
        Ok(Self { stream: BufReader::new(stream), events: Vec::new() })
    }

    pub fn call(&mut self, command: &str, arguments: Value) -> Result<()> {
        self.stream
            .get_ref()
            .write_all(json!({"execute": command, "arguments": arguments}).to_string().as_bytes())?;
        self.await_reply().context(command.to_owned())
    }

    /// Runs `migrate` or `migrate-incoming` on a file, to its end.
    pub fn migrate(&mut self, command: &str, file: &File) -> Result<()> {
        let request = json!({"execute": "getfd", "arguments": {"fdname": "state"}}).to_string();
        let files = [file.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(
            self.stream.get_ref(),
            &[IoSlice::new(request.as_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        self.await_reply()?;

        self.events.clear();
        self.call(command, json!({"uri": "fd:state"}))?;
        let has_status =
            |events: &[Value], status| events.iter().any(|event| event["data"]["status"] == status);
        while !has_status(&self.events, "completed") {
            ensure!(!has_status(&self.events, "failed"), "{command} failed");
            self.receive()?;
        }
        Ok(())
    }

    /// QEMU reports a migration as complete a moment before it lets the guest go on.
    pub fn resume_after_migration(&mut self) -> Result<()> {
        wait::until("QEMU to end its migration", Duration::from_micros(100), || {
            match self.call("cont", json!({})) {
                Err(error) if error.root_cause().to_string().contains("not finalized") => Ok(false),
                result => result.map(|()| true),
            }
        })
    }

    /// How long the guest stood still for the last migration, by QEMU's clock.
    pub fn last_pause(&self) -> Result<Duration> {
        let time = |name| {
            let stamp = &self.events.iter().rfind(|event| event["event"] == name)?["timestamp"];
            Some(
                Duration::from_secs(stamp["seconds"].as_u64()?)
                    + Duration::from_micros(stamp["microseconds"].as_u64()?),
            )
        };
        let pause = time("STOP").zip(time("RESUME")).and_then(|(stop, resume)| resume.checked_sub(stop));
        pause.context("QEMU did not report its pause")
    }

    fn await_reply(&mut self) -> Result<()> {
        while !self.receive()? {}
        Ok(())
    }

    /// Reads one message, and returns whether it was a reply.
    fn receive(&mut self) -> Result<bool> {
        let mut line = String::new();
        ensure!(self.stream.read_line(&mut line).context("no answer from QEMU")? > 0, "QEMU ended");
        let message: Value = serde_json::from_str(&line)?;
        if let Some(error) = message.get("error") {
            bail!("{}", error["desc"]);
        }
        let is_reply = message.get("return").is_some();
        if !is_reply {
            self.events.push(message);
        }
        Ok(is_reply)
    }
}
