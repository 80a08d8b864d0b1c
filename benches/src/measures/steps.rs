//! The timed steps that the measures are made of. Times are in milliseconds.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ramet_protocol::agent::Exec;
use ramet_protocol::size::{GIB, MIB, Size};

use crate::lab::Lab;
use crate::products::ramet::Ramet;
use crate::products::{AnyVm, Product, Vm, run};
use crate::race::Entrant;

pub const SMALL_GUEST: Size = Size(512 * MIB);
pub const GUEST: Size = Size(2 * GIB);
pub const FIRST_COMMAND: &str = "true";
/// Reads enough to show that a child has its parent's memory.
const SPOT_CHECK: &str = "sum 1M";

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Ramet first, then each of `peers` that is installed.
pub fn entrants<S>(
    lab: &Lab,
    peers: &[Product],
    mut set_up: impl FnMut(Product) -> Result<S>,
) -> Vec<Entrant<S>> {
    let products = [Product::Ramet].into_iter().chain(peers.iter().copied().filter(|peer| lab.has(*peer)));
    products.map(|product| Entrant::new(product.name(), set_up(product))).collect()
}

/// A guest that holds `in_use` of memory, and whose VMM is idle.
pub fn guest<'a>(lab: &'a Lab, product: Product, memory: Size, in_use: &str) -> Result<AnyVm<'a>> {
    let mut vm = product.prepare(lab, memory, lab.scratch())?;
    bring_up(lab, &mut *vm, in_use)?;
    Ok(vm)
}

/// As [`guest`], for what only Ramet does.
pub fn ramet_guest<'a>(lab: &'a Lab, in_use: &str) -> Result<Ramet<'a>> {
    let mut vm = Ramet::prepare(lab, GUEST, lab.scratch())?;
    bring_up(lab, &mut vm, in_use)?;
    Ok(vm)
}

pub fn bring_up(lab: &Lab, vm: &mut dyn Vm, in_use: &str) -> Result<()> {
    boot(lab, vm)?;
    work(lab, vm, &format!("fill {in_use}"))?;
    settle(lab, vm)
}

pub fn work(lab: &Lab, vm: &dyn Vm, order: &str) -> Result<String> {
    let start = Instant::now();
    let answer = vm.load(order)?;
    lab.trace(format_args!("{} {order}: {:.1} ms", vm.name(), millis(start.elapsed())));
    Ok(answer)
}

/// For an order that answers with a time by the guest's clock.
pub fn timed_work(lab: &Lab, vm: &dyn Vm, order: &str) -> Result<f64> {
    Ok(millis(Duration::from_nanos(work(lab, vm, order)?.parse()?)))
}

pub fn settle(lab: &Lab, vm: &dyn Vm) -> Result<()> {
    let start = Instant::now();
    vm.settle()?;
    if start.elapsed() > Duration::from_millis(100) {
        lab.trace(format_args!("{} settled in {:.0} ms", vm.name(), millis(start.elapsed())));
    }
    Ok(())
}

pub fn boot(lab: &Lab, vm: &mut dyn Vm) -> Result<f64> {
    let start = Instant::now();
    vm.boot()?;
    first_answer(lab, "boot", start, vm)
}

pub fn resume(lab: &Lab, vm: &mut dyn Vm) -> Result<f64> {
    let start = Instant::now();
    vm.resume()?;
    first_answer(lab, "resume", start, vm)
}

/// Takes a running VM through one cycle, in which Ramet learns its working set, and suspends it.
pub fn prepare_resumes(lab: &Lab, vm: &mut dyn Vm) -> Result<()> {
    vm.suspend()?;
    resume_and_suspend(lab, vm).map(drop)
}

pub fn resume_and_suspend(lab: &Lab, vm: &mut dyn Vm) -> Result<[f64; 1]> {
    let time = resume(lab, vm)?;
    vm.suspend()?;
    Ok([time])
}

pub struct TimedFork<'a> {
    pub child: AnyVm<'a>,
    pub to_answer: f64,
    pub pause: f64,
    pub copying: f64,
}

/// The parent's VMM may still be busy afterwards.
pub fn fork<'a>(lab: &Lab, parent: &mut dyn Vm<'a>) -> Result<TimedFork<'a>> {
    parent.prepare_fork()?;
    let start = Instant::now();
    let fork = parent.fork()?;
    let to_answer = first_answer(lab, "fork", start, &*fork.child)?;
    let (pause, copying) = (millis(fork.pause), millis(fork.copying));
    lab.trace(format_args!("  parent: paused {pause:.1} ms, copied its last memory file in {copying:.1} ms"));
    trace_details(lab, "parent ", parent)?;
    Ok(TimedFork { child: fork.child, to_answer, pause, copying })
}

/// Fails a product whose fork was quick because it was wrong. The parent must hold memory and be idle.
pub fn check_child(parent: &dyn Vm, child: &dyn Vm) -> Result<()> {
    ensure!(parent.load(SPOT_CHECK)? == child.load(SPOT_CHECK)?, "the child's memory is not its parent's");
    Ok(())
}

/// Greets a guest whose VMM has just answered, runs a command, and returns the time since `start`.
pub fn first_answer(lab: &Lab, verb: &str, start: Instant, vm: &dyn Vm) -> Result<f64> {
    let started = millis(start.elapsed());
    let mut agent = vm.agent()?;
    agent.hello("bench", "bench")?;
    let greeted = millis(start.elapsed());
    run(&mut agent, Exec::argv([FIRST_COMMAND]))?;
    let answered = millis(start.elapsed());
    lab.trace(format_args!(
        "{} {verb}: {answered:.1} ms = VMM answered {started:.1} + agent's hello {:.1} + command answered {:.1}",
        vm.name(),
        greeted - started,
        answered - greeted
    ));
    trace_details(lab, "", vm)?;
    Ok(answered)
}

pub fn trace_details(lab: &Lab, whose: &str, vm: &dyn Vm) -> Result<()> {
    if lab.is_verbose() {
        vm.details()?.iter().for_each(|line| lab.trace(format_args!("  {whose}{line}")));
    }
    Ok(())
}
