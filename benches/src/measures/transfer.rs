//! Each way to move data into and out of a guest, against a TCP stream through the NAT.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use ramet_protocol::api::Port;
use ramet_protocol::net::HOST_ADDRESS;
use ramet_protocol::size::MIB;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::steps;
use crate::lab::Lab;
use crate::products::daemon_vm::DaemonVm;
use crate::products::product::Interface;
use crate::products::vm::{NetBackend, Vm};
use crate::race::{Contestant, race};
use crate::report::{Row, Target, Unit};
use crate::{files, process, tcp, wait};

pub const NAMES: &[&str] =
    &["transfer-cp", "transfer-exec", "transfer-sftp", "transfer-http", "transfer-port"];

const TARGET: Target = Target::RatioAtMost(1.5);
const BYTES: u64 = 256 * MIB;
/// The most that one HTTP call for a file takes.
const PIECE_BYTES: u64 = 32 * MIB;
const DD_BLOCK: u64 = 256 << 10;
const DD_BLOCKS: u64 = BYTES / DD_BLOCK;
const GUEST_PORT: u16 = 7000;
/// In the guest: where copies arrive, what is copied out, and its first piece.
const INBOX: &str = "/tmp/inbox";
const SOURCE: &str = "/tmp/source";
const PIECE: &str = "/tmp/piece";
/// Touches the memory that the files will take, and keeps the guest from giving it back to the host.
/// Otherwise chance decides how many page faults fall into a run, and they can take most of its time.
const WARM_MEMORY: &str = "cd /sys/bus/virtio/drivers/virtio_balloon && echo virtio* >unbind \
    && ramet-guest load fill 640M && ramet-guest load fill 0";

/// Moves the data once, and returns the time.
type Transfer = fn(&Rig) -> Result<f64>;

/// Ways that do the same work, and the TCP stream that does it too.
struct Group {
    stream: (&'static str, Transfer),
    /// Each with its measure and its row.
    ways: &'static [(&'static str, &'static str, Transfer)],
}

const GROUPS: [Group; 4] = [
    Group {
        stream: ("TCP into a file, and sync", stream_to_file),
        ways: &[
            ("transfer-cp", "`vm cp` into the guest", cp_in),
            ("transfer-sftp", "SFTP into the guest", sftp_in),
            ("transfer-http", "the SDKs' file calls into the guest", http_in),
        ],
    },
    Group {
        stream: ("TCP from a file", stream_from_file),
        ways: &[
            ("transfer-cp", "`vm cp` out of the guest", cp_out),
            ("transfer-sftp", "SFTP out of the guest", sftp_out),
            ("transfer-http", "the SDKs' file calls out of the guest", http_out),
        ],
    },
    Group {
        stream: ("TCP", stream_in),
        ways: &[
            ("transfer-exec", "exec's input", exec_in),
            ("transfer-port", "a published port, inward", port_in),
        ],
    },
    Group {
        stream: ("TCP", stream_out),
        ways: &[
            ("transfer-exec", "exec's output", exec_out),
            ("transfer-port", "a published port, outward", port_out),
        ],
    },
];

pub fn run(lab: &Lab) -> Vec<Row> {
    rows(lab)
        .unwrap_or_else(|error| vec![Row::failed("transfers of 256 MiB", Unit::Milliseconds, &error, TARGET)])
}

fn rows(lab: &Lab) -> Result<Vec<Row>> {
    let rig = Rig::new(lab)?;
    rig.make_sources()?;
    // It has no option that succeeds without a server.
    let has_sftp = Command::new("sftp").output().is_ok();
    if !has_sftp && lab.wants("transfer-sftp") {
        lab.note("SFTP is left out: sftp is not on PATH.");
    }
    let is_wanted = |name: &str| lab.wants(name) && (has_sftp || name != "transfer-sftp");
    let mut rows = Vec::new();
    for Group { stream, ways } in GROUPS {
        let ways: Vec<_> = ways.iter().filter(|(name, ..)| is_wanted(name)).collect();
        if ways.is_empty() {
            continue;
        }
        let all = ways.iter().map(|(.., transfer)| ("Ramet", *transfer)).chain([stream]);
        let mut contestants: Vec<_> =
            all.map(|(name, transfer)| Contestant::new(name, Ok(transfer))).collect();
        let [times] = race(lab.runs, &mut contestants, |transfer| Ok([transfer(&rig)?]));
        for (index, (_, title, _)) in ways.iter().enumerate() {
            rows.push(Row::versus(format!("256 MiB: {title}"), &times[index], times.last(), TARGET));
        }
    }
    Ok(rows)
}

/// A guest, and a file of random bytes on each side.
struct Rig<'a> {
    lab: &'a Lab,
    vm: DaemonVm<'a>,
    dir: TempDir,
    host_port: u16,
}

impl<'a> Rig<'a> {
    fn new(lab: &'a Lab) -> Result<Self> {
        let mut vm = steps::prepare_standard(lab, Interface::Http)?;
        vm.plug(NetBackend::Nat)?;
        steps::bring_up(lab, &mut vm, "0")?;
        vm.shell(WARM_MEMORY)?;
        let port: Port = serde_json::from_value(vm.post("ports", json!({"port": GUEST_PORT}))?)?;
        Ok(Self { lab, vm, dir: files::scratch_in(lab.scratch())?, host_port: port.host_port })
    }

    fn make_sources(&self) -> Result<()> {
        let mut piece = vec![0; PIECE_BYTES as usize];
        File::open("/dev/urandom")?.read_exact(&mut piece)?;
        fs::write(self.source(), piece.repeat((BYTES / PIECE_BYTES) as usize))?;
        stream_to_file(self)?;
        self.vm
            .shell(&format!("mv {INBOX}/file {SOURCE} && head -c {PIECE_BYTES} {SOURCE} >{PIECE} && sync"))?;
        Ok(())
    }

    fn source(&self) -> PathBuf {
        self.dir.path().join("source")
    }

    fn copy(&self) -> PathBuf {
        self.dir.path().join("copy")
    }

    fn in_guest(&self, path: &str) -> Result<String> {
        Ok(format!("{}:{path}", self.vm.id()?))
    }

    fn time(&self, name: &str, transfer: impl FnOnce() -> Result<()>) -> Result<f64> {
        steps::rest(self.lab)?;
        Ok(steps::observe(self.lab, &self.vm, name, transfer)?.0)
    }

    /// For a transfer that leaves files in [`INBOX`].
    fn time_into_files(&self, name: &str, transfer: impl FnOnce() -> Result<()>) -> Result<f64> {
        self.vm.shell(&format!("rm -rf {INBOX} && mkdir {INBOX} && sync"))?;
        let time = self.time(name, transfer)?;
        let sizes = self.vm.shell(&format!("stat -c %s {INBOX}/*"))?;
        check_size(sizes.lines().map(str::parse::<u64>).sum::<Result<_, _>>()?)?;
        Ok(time)
    }

    /// For a transfer that makes [`Self::copy`].
    fn time_into_copy(&self, name: &str, transfer: impl FnOnce() -> Result<()>) -> Result<f64> {
        let time = self.time(name, transfer)?;
        check_size(self.copy().metadata()?.len())?;
        fs::remove_file(self.copy())?;
        Ok(time)
    }

    /// Has the guest obey an order that connects to `server`.
    fn stream(
        &self,
        order: &str,
        server: impl FnOnce(TcpStream) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let order = format!("{order} {HOST_ADDRESS}:{}", listener.local_addr()?.port());
        tcp::serve_during(
            listener,
            |listener| server(listener.accept()?.0),
            || self.vm.load(&order).map(drop),
        )
    }

    fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = self.vm.daemon().cli();
        command.args(arguments);
        command
    }

    /// The gateway takes the API key in the user's name, which a file keeps off the command line.
    fn sftp(&self, line: &str) -> Result<Command> {
        let status = self.vm.daemon().client().status()?;
        let port = status.ssh_port.context("the daemon has no SSH gateway")?;
        let host_key = status.ssh_host_key.context("the daemon has no host key")?;
        let config =
            format!("Port {port}\nUser {}:{}\nUserKnownHostsFile hosts\n", self.vm.id()?, status.api_key);
        let hosts = format!("[{}]:{port} {host_key}\n", Ipv4Addr::LOCALHOST);
        for (name, text) in [("config", config), ("hosts", hosts), ("batch", format!("{line}\n"))] {
            fs::write(self.dir.path().join(name), text)?;
        }
        let mut command = Command::new("sftp");
        command.current_dir(self.dir.path()).args([
            "-F",
            "config",
            "-b",
            "batch",
            &Ipv4Addr::LOCALHOST.to_string(),
        ]);
        Ok(command)
    }

    fn file_route(&self, path: &str) -> Result<String> {
        Ok(format!("/v1/vms/{}/files{path}", self.vm.id()?))
    }

    /// Has the guest listen, and times a client of the published port.
    fn time_port(&self, verb: &str, client: impl FnOnce(&TcpStream) -> Result<()>) -> Result<f64> {
        self.vm.load(&format!("{verb} {BYTES} 0.0.0.0:{GUEST_PORT}"))?;
        self.time(verb, || {
            let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.host_port))?;
            stream.set_read_timeout(Some(wait::timeout()))?;
            stream.set_write_timeout(Some(wait::timeout()))?;
            client(&stream)
        })
    }
}

fn check_size(bytes: u64) -> Result<()> {
    ensure!(bytes == BYTES, "{bytes} of {BYTES} bytes arrived");
    Ok(())
}

fn succeed(command: &mut Command) -> Result<()> {
    process::output(command).map(drop)
}

fn stream_to_file(rig: &Rig) -> Result<f64> {
    let source = File::open(rig.source())?;
    rig.time_into_files("TCP into a file", || {
        rig.stream(&format!("download-file {INBOX}/file"), |stream| tcp::copy(source, stream, BYTES))
    })
}

fn stream_from_file(rig: &Rig) -> Result<f64> {
    let copy = File::create(rig.copy())?;
    rig.time_into_copy("TCP from a file", || {
        rig.stream(&format!("upload-file {SOURCE}"), |stream| tcp::copy(stream, copy, BYTES))
    })
}

fn stream_in(rig: &Rig) -> Result<f64> {
    rig.time("TCP inward", || rig.stream(&format!("download {BYTES}"), |stream| tcp::send(stream, BYTES)))
}

fn stream_out(rig: &Rig) -> Result<f64> {
    rig.time("TCP outward", || {
        rig.stream(&format!("upload {BYTES}"), |stream| tcp::copy(stream, io::sink(), BYTES))
    })
}

fn cp_in(rig: &Rig) -> Result<f64> {
    let to = rig.in_guest(&format!("{INBOX}/file"))?;
    rig.time_into_files("cp in", || succeed(rig.cli(&["vm", "cp"]).arg(rig.source()).arg(to)))
}

fn cp_out(rig: &Rig) -> Result<f64> {
    let from = rig.in_guest(SOURCE)?;
    rig.time_into_copy("cp out", || succeed(rig.cli(&["vm", "cp", &from]).arg(rig.copy())))
}

fn sftp_in(rig: &Rig) -> Result<f64> {
    let mut sftp = rig.sftp(&format!("put source {INBOX}/file"))?;
    rig.time_into_files("SFTP in", || succeed(&mut sftp))
}

fn sftp_out(rig: &Rig) -> Result<f64> {
    let mut sftp = rig.sftp(&format!("get {SOURCE} copy"))?;
    rig.time_into_copy("SFTP out", || succeed(&mut sftp))
}

/// Base64 and JSON are the client's own work, and off the clock.
fn http_in(rig: &Rig) -> Result<f64> {
    let mut piece = Vec::new();
    File::open(rig.source())?.take(PIECE_BYTES).read_to_end(&mut piece)?;
    let body = serde_json::to_vec(&json!({"content": BASE64_STANDARD.encode(piece), "encoding": "base64"}))?;
    let body = Bytes::from(body);
    rig.time_into_files("PUT files", || {
        (0..BYTES / PIECE_BYTES).try_for_each(|index| {
            rig.vm
                .daemon()
                .api()
                .exchange("PUT", &rig.file_route(&format!("{INBOX}/{index}"))?, body.clone())
                .map(drop)
        })
    })
}

fn http_out(rig: &Rig) -> Result<f64> {
    let route = rig.file_route(PIECE)?;
    let mut reply = Vec::new();
    let time = rig.time("GET files", || {
        for _ in 0..BYTES / PIECE_BYTES {
            reply = rig.vm.daemon().api().exchange("GET", &route, Bytes::new())?;
        }
        Ok(())
    })?;
    let reply: Value = serde_json::from_slice(&reply)?;
    let piece = BASE64_STANDARD.decode(reply["content"].as_str().context("the reply has no content")?)?;
    check_size(piece.len() as u64 * (BYTES / PIECE_BYTES))?;
    Ok(time)
}

fn exec_in(rig: &Rig) -> Result<f64> {
    let script =
        format!("dd of=/dev/null bs={DD_BLOCK} iflag=fullblock 2>&1 | grep -qx '{DD_BLOCKS}+0 records in'");
    let mut exec = rig.cli(&["vm", "exec", "-i", rig.vm.id()?.as_str(), &script]);
    exec.stdin(File::open(rig.source())?);
    rig.time("exec's input", || succeed(&mut exec))
}

fn exec_out(rig: &Rig) -> Result<f64> {
    let script = format!("dd if=/dev/zero bs={DD_BLOCK} count={DD_BLOCKS} 2>/dev/null");
    let mut exec = rig.cli(&["vm", "exec", rig.vm.id()?.as_str(), &script]);
    exec.stdin(Stdio::null()).stdout(Stdio::piped());
    rig.time("exec's output", || {
        let mut child = exec.spawn()?;
        let copied = tcp::copy(child.stdout.take().context("exec has no output")?, io::sink(), BYTES);
        ensure!(child.wait()?.success(), "exec failed");
        Ok(copied?)
    })
}

fn port_in(rig: &Rig) -> Result<f64> {
    rig.time_port("sink", |stream| {
        tcp::send(stream, BYTES)?;
        stream.shutdown(Shutdown::Write)?;
        ensure!(io::read_to_string(stream)? == "ok", "the guest did not get all the bytes");
        Ok(())
    })
}

fn port_out(rig: &Rig) -> Result<f64> {
    rig.time_port("source", |stream| Ok(tcp::copy(stream, io::sink(), BYTES)?))
}
