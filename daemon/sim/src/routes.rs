//! The VMM's API, as `docs/reference/vmm.md` describes it. Every request takes no time.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use ramet_protocol::net::Network;
use ramet_protocol::vmm::{
    Allowance, Boot, Exit, Failure, FailureCode, Fork, Forked, ResizeDisk, Restore, Saved, SealReport,
    Snapshot, State,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::folder;
use crate::guest::GuestMemory;
use crate::process::Process;

type Result<T> = std::result::Result<T, Failure>;

/// `spawn` makes the process of a fork, in the folder that it is given.
pub(crate) fn answer(
    process: &Process,
    route: &str,
    body: &[u8],
    spawn: impl Fn(PathBuf) -> Process,
) -> Result<Value> {
    if route == "/vm" {
        process.change(|state| *state.status.progress.get_or_insert(0) += 1);
        return Ok(json!(process.status()));
    }
    check_possible(process, route)?;
    let reply = perform(process, route, body, spawn)?;
    process.change(|state| state.routes.push(route.to_owned()));
    Ok(reply)
}

fn check_possible(process: &Process, route: &str) -> Result<()> {
    let is_empty = process.status().state == State::Empty;
    match route {
        _ if process.read(|state| state.failing_routes.contains(route)) => {
            Err(failure(FailureCode::NoSpace, "the disk is full"))
        }
        "/kill" | "/allowance" => Ok(()),
        "/boot" | "/restore" if is_empty => Ok(()),
        "/boot" | "/restore" => Err(failure(FailureCode::WrongState, "it has a VM already")),
        _ if is_empty => Err(failure(FailureCode::WrongState, "it has no VM")),
        _ => Ok(()),
    }
}

fn perform(process: &Process, route: &str, body: &[u8], spawn: impl Fn(PathBuf) -> Process) -> Result<Value> {
    let saved = || json!(Saved { written_bytes: 0, seal: SealReport::default() });
    match route {
        "/boot" => boot(process, parse(body)?)?,
        "/restore" => restore(process, parse(body)?)?,
        "/sync" => {}
        "/pause" => process.change(|state| state.status.state = State::Paused),
        "/resume" => process.change(|state| state.status.state = State::Running),
        "/freeze" => process.change(|state| state.status.frozen = true),
        "/thaw" => process.change(|state| state.status.frozen = false),
        "/network" => change_network(process, &parse(body)?)?,
        "/allowance" => {
            let Allowance { network_bytes, .. } = parse(body)?;
            process.change(|state| state.status.network_allowance = network_bytes);
        }
        "/disk" => {
            let ResizeDisk { size } = parse(body)?;
            process.change(|state| state.status.disk_bytes = size.0);
        }
        "/page-out" => {
            process.set_resident_bytes(0);
            return Ok(saved());
        }
        "/snapshot" => {
            save(process, &parse::<Snapshot>(body)?.path)?;
            return Ok(saved());
        }
        "/suspend" => {
            save(process, &process.dir)?;
            process.exit(Exit::Suspended);
            return Ok(saved());
        }
        "/fork" => return Ok(json!(fork(process, parse(body)?, spawn)?)),
        "/kill" => {
            process.exit(Exit::Killed);
            return Ok(json!({}));
        }
        _ => return Err(failure(FailureCode::NotFound, "there is no such route")),
    }
    Ok(json!(process.status()))
}

fn boot(process: &Process, boot: Boot) -> Result<()> {
    if !process.dir.exists() {
        folder::create(&process.dir);
    }
    start(process, &process.dir, GuestMemory::default(), &boot.network, State::Running)
}

fn restore(process: &Process, restore: Restore) -> Result<()> {
    let from = restore.snapshot.as_ref().unwrap_or(&process.dir);
    let memory = folder::read_memory(from).map_err(bad_request)?;
    let memory = memory.ok_or_else(|| bad_request("it has no saved memory"))?;
    let state = if restore.paused { State::Paused } else { State::Running };
    start(process, from, memory, &restore.network, state)
}

fn fork(parent: &Process, fork: Fork, spawn: impl Fn(PathBuf) -> Process) -> Result<Forked> {
    let mut pids = Vec::new();
    for child in fork.children {
        let process = spawn(child.dir.ok_or_else(|| bad_request("a simulated fork needs a folder"))?);
        let allowance = parent.status().network_allowance.map(|_| 0);
        process.change(|state| state.status.network_allowance = allowance);
        let memory = parent.read(|state| state.guest.clone());
        start(&process, &parent.dir, memory, &child.network, State::Running)?;
        pids.push(process.pid);
    }
    Ok(Forked { pids, seal: SealReport::default() })
}

fn start(process: &Process, disk: &Path, memory: GuestMemory, network: &Network, state: State) -> Result<()> {
    change_network(process, network)?;
    folder::store(disk, &process.dir, None).map_err(bad_request)?;
    process.run(memory, state);
    Ok(())
}

fn save(process: &Process, to: &Path) -> Result<()> {
    let memory = process.read(|state| state.guest.clone());
    folder::store(&process.dir, to, Some(&memory)).map_err(|error| failure(FailureCode::Internal, error))
}

fn change_network(process: &Process, change: &Network) -> Result<()> {
    let network = process.status().network.with(change).map_err(bad_request)?;
    process.change(|state| state.status.network = network);
    Ok(())
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(bad_request)
}

fn bad_request(message: impl Display) -> Failure {
    failure(FailureCode::BadRequest, message)
}

fn failure(code: FailureCode, message: impl Display) -> Failure {
    Failure { code, message: message.to_string() }
}
