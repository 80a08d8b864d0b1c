//! The timed steps that the measures are made of. Times are in milliseconds.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use ramet_protocol::size::{GIB, MIB, Size};
use ramet_protocol::vmm::Phase;
use serde_json::{Value, json};

use crate::host;
use crate::lab::Lab;
use crate::products::daemon_vm::DaemonVm;
use crate::products::product::Interface;
use crate::products::product::Product;
use crate::products::ramet::Ramet;
use crate::products::vm::{AnyVm, Vm};
use crate::race::Contestant;
pub use crate::timeline::millis;
use crate::timeline::{Phases, Step, Stopwatch};
use crate::usage::ProcessUsage;

pub const SMALL_GUEST: Size = Size(512 * MIB);
pub const GUEST: Size = Size(2 * GIB);
pub const FIRST_COMMAND: &str = "true";
/// The VMM's counters that each step records, if the VMM has them.
const VCPU_COUNTERS: [&str; 2] = ["vcpu.exits", "vcpu.pageFaults"];

type Counts = BTreeMap<String, u64>;

/// Each of `products` that is installed. Ramet comes first.
pub fn contestants<S: Send>(
    lab: &Lab,
    products: &[Product],
    set_up: impl Fn(Product) -> Result<S> + Sync,
) -> Vec<Contestant<S>> {
    let installed = products.iter().filter(|product| lab.has(**product));
    set_up_at_once(installed.map(|product| (product.name(), *product)), set_up)
}

/// Setting up is off the clock, and much of it is waiting.
pub fn set_up_at_once<'a, T: Send, S: Send>(
    named: impl IntoIterator<Item = (&'a str, T)>,
    set_up: impl Fn(T) -> Result<S> + Sync,
) -> Vec<Contestant<S>> {
    let (names, items): (Vec<_>, Vec<_>) = named.into_iter().unzip();
    names
        .into_iter()
        .zip(each_at_once(items, set_up))
        .map(|(name, state)| Contestant::new(name, state))
        .collect()
}

/// A guest that holds `in_use` of memory, and whose VMM is idle.
pub fn guest<'a>(lab: &'a Lab, product: Product, memory: Size, in_use: &str) -> Result<AnyVm<'a>> {
    let mut vm = product.prepare(lab, memory, lab.scratch())?;
    bring_up(lab, &mut *vm, in_use)?;
    Ok(vm)
}

/// As [`guest`], for what only Ramet's VMM does.
pub fn ramet_guest<'a>(lab: &'a Lab, in_use: &str) -> Result<Ramet<'a>> {
    let mut vm = Ramet::prepare(lab, GUEST, lab.scratch())?;
    bring_up(lab, &mut vm, in_use)?;
    Ok(vm)
}

/// As [`guest`] of the usual size. The daemon's comes from [`idle_snapshot`].
pub fn standard_guest<'a>(lab: &'a Lab, product: Product, in_use: &str) -> Result<AnyVm<'a>> {
    let Product::Daemon(interface) = product else { return guest(lab, product, GUEST, in_use) };
    let mut vm = prepare_standard(lab, interface)?;
    bring_up(lab, &mut vm, in_use)?;
    Ok(Box::new(vm))
}

/// As [`standard_guest`], for what only Ramet's daemon does.
pub fn daemon_guest<'a>(lab: &'a Lab, in_use: &str) -> Result<DaemonVm<'a>> {
    let mut vm = prepare_standard(lab, Interface::Http)?;
    bring_up(lab, &mut vm, in_use)?;
    Ok(vm)
}

pub fn prepare_standard(lab: &Lab, interface: Interface) -> Result<DaemonVm<'_>> {
    Ok(DaemonVm::kept_awake(lab.daemon()?, idle_snapshot(lab)?, interface))
}

/// The body of a create from a snapshot that the measures share. A newly booted guest takes about 20 s
/// to report its free memory, and one from this snapshot has done that.
pub fn idle_snapshot(lab: &Lab) -> Result<Value> {
    let take = || {
        let mut vm = DaemonVm::new(lab.daemon()?, json!({"memory": GUEST}));
        bring_up(lab, &mut vm, "1M")?;
        vm.snapshot()
    };
    lab.idle_snapshot.get_or_make(take).cloned()
}

pub fn bring_up(lab: &Lab, vm: &mut dyn Vm, in_use: &str) -> Result<()> {
    boot(lab, vm)?;
    work(lab, vm, &format!("fill {in_use}"))?;
    settle(lab, vm)
}

/// Gives an order to the guest's load, and returns its answer.
pub fn work(lab: &Lab, vm: &dyn Vm, order: &str) -> Result<String> {
    Ok(observe(lab, vm, order, || vm.load(order))?.1)
}

/// For an order that answers with a time by the guest's clock.
pub fn timed_work(lab: &Lab, vm: &dyn Vm, order: &str) -> Result<f64> {
    Ok(millis(Duration::from_nanos(work(lab, vm, order)?.parse()?)))
}

/// Times something that a running VM does, by the host's clock.
pub fn observe<T>(
    lab: &Lab,
    vm: &dyn Vm,
    name: &str,
    action: impl FnOnce() -> Result<T>,
) -> Result<(f64, T)> {
    let before = counts(vm)?;
    let mut watch = Stopwatch::start();
    let result = action()?;
    watch.lap("command");
    let mut step = step(lab, vm.name(), name, watch);
    step.counts = counts(vm)?;
    for (name, count) in &mut step.counts {
        *count = count.saturating_sub(before.get(name).copied().unwrap_or_default());
    }
    Ok((lab.record(step), result))
}

pub fn settle(lab: &Lab, vm: &mut dyn Vm) -> Result<()> {
    let start = Instant::now();
    vm.settle()?;
    if start.elapsed() > Duration::from_millis(100) {
        lab.log(format_args!("{} settled in {:.0} ms", vm.name(), millis(start.elapsed())));
    }
    Ok(())
}

/// Comes before a run, so that no product's background work falls into it.
pub fn rest(lab: &Lab) -> Result<()> {
    let start = Instant::now();
    if !host::await_idle()? {
        lab.note("The host did not always come to rest between runs.");
    }
    if start.elapsed() > Duration::from_secs(2) {
        lab.log(format_args!("the host came to rest in {:.1?}", start.elapsed()));
    }
    Ok(())
}

pub fn boot(lab: &Lab, vm: &mut dyn Vm) -> Result<f64> {
    let watch = Stopwatch::start();
    vm.boot()?;
    first_answer(lab, "create", watch, vm)
}

pub fn resume(lab: &Lab, vm: &mut dyn Vm) -> Result<f64> {
    let watch = Stopwatch::start();
    vm.resume()?;
    first_answer(lab, "resume", watch, vm)
}

/// Takes a running VM through one cycle, in which Ramet learns its working set, and suspends it.
pub fn prepare_resumes(lab: &Lab, vm: &mut dyn Vm) -> Result<()> {
    vm.suspend()?;
    resume(lab, vm)?;
    vm.suspend()
}

/// After a rest.
pub fn resume_and_suspend(lab: &Lab, vm: &mut dyn Vm) -> Result<f64> {
    rest(lab)?;
    let time = resume(lab, vm)?;
    vm.suspend()?;
    Ok(time)
}

pub struct TimedFork<'a> {
    pub child: AnyVm<'a>,
    pub to_answer: f64,
    /// Not a number, if the interface does not say.
    pub pause: f64,
}

/// Forks an idle guest, after a rest. The parent's VMM may still be busy afterwards.
pub fn fork<'a>(lab: &Lab, parent: &mut dyn Vm<'a>) -> Result<TimedFork<'a>> {
    prepare_fork(lab, parent)?;
    fork_now(lab, parent)
}

/// Does what a fork is not charged for, and rests. The guest may then change its memory, but not its disk.
pub fn prepare_fork(lab: &Lab, parent: &mut dyn Vm) -> Result<()> {
    settle(lab, parent)?;
    parent.prepare_fork()?;
    rest(lab)
}

/// After [`prepare_fork`].
pub fn fork_now<'a>(lab: &Lab, parent: &mut dyn Vm<'a>) -> Result<TimedFork<'a>> {
    let watch = Stopwatch::start();
    let fork = parent.fork()?;
    let mut step = first_step(lab, "fork", watch, &*fork.child)?;
    if let Some(status) = parent.status()? {
        step.vmm_phases.insert("lastFork".to_owned(), phases(&status.last_fork));
    }
    let to_answer = lab.record(step);
    let pause = fork.pause.map_or(f64::NAN, millis);
    if fork.pause.is_some() {
        lab.log(format_args!("  the parent paused for {pause:.1} ms"));
    }
    log_counters(lab, "child's", &*fork.child)?;
    log_counters(lab, "parent's", parent)?;
    Ok(TimedFork { child: fork.child, to_answer, pause })
}

/// Fails a product whose fork was quick because it was wrong. The parent must be idle.
pub fn check_child(parent: &dyn Vm, child: &dyn Vm) -> Result<()> {
    ensure!(parent.load("sample")? == child.load("sample")?, "the child's memory is not its parent's");
    Ok(())
}

/// Runs the first command in a guest that has just been started, and returns the time on `watch`.
pub fn first_answer(lab: &Lab, verb: &str, watch: Stopwatch, vm: &dyn Vm) -> Result<f64> {
    let time = lab.record(first_step(lab, verb, watch, vm)?);
    log_counters(lab, "its", vm)?;
    Ok(time)
}

fn first_step(lab: &Lab, verb: &str, mut watch: Stopwatch, vm: &dyn Vm) -> Result<Step> {
    first_command(vm, &mut watch)?;
    let mut step = step(lab, vm.name(), verb, watch);
    step.counts = counts(vm)?;
    if let Some(status) = vm.status()? {
        step.vmm_phases.insert("lastStart".to_owned(), phases(&status.last_start));
    }
    Ok(step)
}

pub fn first_command(vm: &dyn Vm, watch: &mut Stopwatch) -> Result<()> {
    watch.lap("reply");
    let mut commands = vm.connect()?;
    if commands.greet()? {
        watch.lap("greeting");
    }
    commands.run(&[FIRST_COMMAND])?;
    watch.lap("command");
    Ok(())
}

pub fn step(lab: &Lab, product: &str, name: &str, watch: Stopwatch) -> Step {
    Step {
        product: product.to_owned(),
        name: name.to_owned(),
        start_micros: (watch.start - lab.start).as_micros() as u64,
        parts: watch.laps,
        ..Step::default()
    }
}

/// Does `work` on each item, each on a thread of its own.
pub fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    each_at_once(items, work).into_iter().collect()
}

fn each_at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Vec<Result<R>> {
    thread::scope(|scope| {
        let work = &work;
        let workers: Vec<_> = items.into_iter().map(|item| scope.spawn(move || work(item))).collect();
        workers.into_iter().map(|worker| worker.join().map_err(|_| anyhow!("a thread panicked"))?).collect()
    })
}

/// Since the VMM's processes started.
fn counts(vm: &dyn Vm) -> Result<Counts> {
    let usage = ProcessUsage::of(&vm.pids()?)?;
    let mut counts = vm.status()?.map(|status| status.counters).unwrap_or_default();
    counts.retain(|name, _| VCPU_COUNTERS.contains(&name.as_str()));
    counts.insert("minorFaults".to_owned(), usage.minor_faults);
    counts.insert("majorFaults".to_owned(), usage.major_faults);
    Ok(counts)
}

fn phases(phases: &[Phase]) -> Phases {
    Phases(phases.iter().map(|phase| (phase.name.clone(), phase.micros)).collect())
}

pub fn log_counters(lab: &Lab, whose: &str, vm: &dyn Vm) -> Result<()> {
    if lab.is_verbose()
        && let Some(status) = vm.status()?
    {
        let shown = status.counters.iter().filter(|(name, value)| **value > 0 || name.starts_with("memory."));
        let text: String = shown.map(|(name, value)| format!(" {name}={value}")).collect();
        lab.log(format_args!("  {whose} counters:{text}"));
    }
    Ok(())
}
