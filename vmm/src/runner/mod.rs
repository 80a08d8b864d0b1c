//! The process that runs a guest. It opens no path and starts no program.

mod batching;
mod board;
mod chores;
mod confine;
mod freezer;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod gate;
mod helper;
mod io_thread;
mod network;
mod ram;
mod seal;
mod start;
mod state;
mod storage;
mod vcpu;
mod vm;
mod warm_up;

use std::fmt::Display;
use std::io::Write;

use ramet_snapshot::{Draft, LayerId, Stack, StackRecord};

use crate::channel::{Channel, Descriptors};
use crate::orders::{Order, Prepare, Started};
use crate::{Error, Result};
pub(crate) use confine::ONE_HEAP;
use vm::Vm;

/// The argument that makes `ramet-vmm` a runner.
pub const FLAG: &str = "--runner";

/// Serves the launcher on standard input, until that closes.
pub fn run() -> Result<()> {
    // Confine the process first, since the kernel or the saved state that it is sent may be untrusted.
    let confined = confine::confine_process();
    let channel = Channel::from_stdin()?;
    let Ok((Prepare, descriptors)) = channel.receive() else { return Ok(()) };
    let ready = confined.and_then(|confined| start::prepare(confined, descriptors));
    let Ok((start, descriptors)) = channel.receive() else { return Ok(()) };
    let (mut vm, started) = match ready.and_then(|ready| start::start(ready, &start, descriptors, &channel)) {
        Ok(started) => started,
        Err(error) => return channel.send(&Err::<Started, _>(error), &[]),
    };
    drop(start);
    let mut result = channel.send(&Ok::<_, Error>(started), &[]);
    while result.is_ok() {
        if vm.chores.gap().is_some_and(|gap| !channel.is_readable_within(gap)) {
            vm.do_chore();
        } else {
            result = channel
                .receive()
                .and_then(|(order, descriptors)| obey(&mut vm, order, descriptors, &channel));
        }
    }
    // The vCPUs still use the memory, so nothing may be dropped.
    std::process::exit(0)
}

fn obey(vm: &mut Vm, order: Order, mut descriptors: Descriptors, channel: &Channel) -> Result<()> {
    fn answer<T: serde::Serialize>(channel: &Channel, outcome: Result<T>) -> Result<()> {
        channel.send(&outcome, &[])
    }
    match order {
        Order::Pause | Order::Resume => {
            vm.hold(matches!(order, Order::Pause));
            answer(channel, Ok(()))
        }
        Order::Seal { memory, top, purpose } => {
            let memory = Draft { id: memory, file: descriptors.take()? };
            answer(channel, vm.seal(memory, draft(top, &mut descriptors)?, purpose))
        }
        Order::GrowDisk { top, pages } => {
            answer(channel, vm.grow_disk(Draft { id: top, file: descriptors.take()? }, pages))
        }
        Order::Settled => {
            vm.board.allow_flushes();
            answer(channel, Ok(()))
        }
        Order::Trim => answer(channel, Ok(vm.trim())),
        Order::Rebase { disk, memory } => {
            let disk = disk.map(|disk| stack(&disk, &mut descriptors)).transpose()?;
            vm.rebase(disk, stack(&memory, &mut descriptors)?);
            answer(channel, Ok(()))
        }
        Order::RemapAll => {
            vm.remap_all();
            answer(channel, Ok(()))
        }
        Order::Rewire(wiring) => {
            vm.board.rewire(wiring);
            answer(channel, Ok(()))
        }
        Order::Allow(network_bytes) => {
            vm.board.allow(network_bytes);
            answer(channel, Ok(()))
        }
        Order::Count => answer(channel, Ok(vm.counters())),
    }
}

fn draft(id: Option<LayerId>, descriptors: &mut Descriptors) -> Result<Option<Draft>> {
    id.map(|id| Ok(Draft { id, file: descriptors.take()? })).transpose()
}

fn stack(record: &StackRecord, descriptors: &mut Descriptors) -> Result<Stack> {
    Ok(Stack::from_record(record, &mut |layer| descriptors.take_layer(layer))?)
}

/// Ends a VM that cannot go on. The launcher reports the reason.
fn die(reason: impl Display) -> ! {
    let _ = writeln!(std::io::stderr(), "{reason}");
    std::process::exit(1)
}
