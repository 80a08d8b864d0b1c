//! Booting a VM and restoring one.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use ramet_protocol::avic;
use ramet_protocol::environment::{self, CHECK_SEALS_VARIABLE};
use ramet_protocol::limits::{MAX_KERNEL_ARGS_BYTES, check_machine};
use ramet_protocol::size::{MIB, Size};
use ramet_protocol::vmm::{Boot, EARLIER_NETWORK_BYTES, Restore, State};
use ramet_snapshot::{Capture, Context, Draft, Folder, Layer, Machine, PAGE_SIZE, Stack};

use super::process::Runner;
use super::upkeep::Schedule;
use super::vm::{Vm, descriptors};
use super::{Launcher, disk, network, warn, working_set};
use crate::orders::{Start, StartConditions, Started};
use crate::stopwatch::Stopwatch;
use crate::x86::kernel;
use crate::{Error, Result, lock};

const DEFAULT_MEMORY: Size = Size(512 * MIB);

/// A runner that has been given a VM's files, and those that were made for it.
pub struct Loaded {
    pub runner: Runner,
    top: Option<Draft>,
    memory_top: Draft,
    memory_address: u64,
}

impl Launcher {
    pub(super) fn boot(&self, request: &Boot) -> Result<()> {
        self.boot_into(&mut self.vm(), request)
    }

    pub(super) fn boot_into(&self, slot: &mut Option<Vm>, request: &Boot) -> Result<()> {
        self.start(slot, false, || machine_to_boot(&self.home.folder, request))?;
        *lock(&self.status).counters.entry("boots".to_owned()).or_default() += 1;
        Ok(())
    }

    pub(super) fn restore(&self, request: &Restore) -> Result<()> {
        let mut slot = self.vm();
        if let Some(standby) = self.take_standby(request) {
            return self.finish_standby(&mut slot, standby, request);
        }
        self.start(&mut slot, request.paused, || {
            let path = request.snapshot.as_deref().unwrap_or(self.home.folder.path());
            let capture = network::with_change(load_with_memory(path)?, &request.network)?;
            if request.snapshot.is_some() { self.adopt(&capture) } else { Ok(capture) }
        })
    }

    /// Links another folder's layers into this one. Those in RAM stay there.
    pub(super) fn adopt(&self, capture: &Capture) -> Result<Capture> {
        let folder = &self.home.folder;
        if !folder.is_empty() {
            return Err(Error::wrong_state(format_args!("{} already holds a VM", folder.path().display())));
        }
        Ok(capture
            .try_map(&mut |layer| if layer.is_in_ram() { Ok(layer.clone()) } else { folder.hold(layer) })?)
    }

    /// Runs what `prepare` puts in the folder. On an error the folder is as it was.
    pub(super) fn start(
        &self,
        slot: &mut Option<Vm>,
        paused: bool,
        prepare: impl FnOnce() -> Result<Capture>,
    ) -> Result<()> {
        if slot.is_some() {
            return Err(Error::wrong_state("this process already has a VM"));
        }
        self.dismiss_standby();
        let mut watch = Stopwatch::start();
        // Take the runner first, so that its start-up overlaps the preparation.
        let runner = self.take_runner();
        watch.lap("spawn");
        let started = prepare().and_then(|capture| {
            let conditions = self.start_conditions(&capture, paused)?;
            Ok((self.load(runner, &capture, conditions, false, &mut watch)?, capture))
        });
        self.finish_start(slot, started, paused, watch)
    }

    pub(super) fn take_runner(&self) -> Result<Runner> {
        let spare = lock(&self.spare_runner).take().filter(Runner::is_waiting);
        spare.map_or_else(|| Runner::spawn(self.cgroup.as_ref()), Ok)
    }

    pub(super) fn start_conditions(&self, capture: &Capture, paused: bool) -> Result<StartConditions> {
        let has_allowance = lock(&self.status).network_allowance.is_some();
        Ok(StartConditions { wiring: network::wiring(&capture.machine.network)?, has_allowance, paused })
    }

    /// The last step of a start, whether that has succeeded or not.
    pub(super) fn finish_start(
        &self,
        slot: &mut Option<Vm>,
        started: Result<(Loaded, Capture)>,
        paused: bool,
        watch: Stopwatch,
    ) -> Result<()> {
        let (loaded, capture) = started.inspect_err(|_| self.home.folder.prune([]).unwrap_or_else(warn))?;
        let vm = self.vm_of(loaded, capture, paused);
        self.home.clear_exit();
        let mut status = lock(&self.status);
        status.state = if paused { State::Paused } else { State::Running };
        if status.frozen {
            self.freezer.tell(true).unwrap_or_else(warn);
        }
        status.runner_pid = Some(vm.runner.pid());
        status.cpus = vm.machine.cpus;
        status.memory_bytes = vm.machine.memory_pages * PAGE_SIZE;
        status.disk_bytes = vm.disk.as_ref().map_or(0, |disk| disk.all().bytes());
        status.network = vm.machine.network.clone();
        status.network_allowance = status.network_allowance.and(Some(0));
        // Drop the old runner's network counters, which after a reboot would be mistaken for the new one's.
        status.counters.retain(|name, _| !name.starts_with("net."));
        status
            .counters
            .extend(lock(&self.earlier_network_bytes).map(|bytes| (EARLIER_NETWORK_BYTES.to_owned(), bytes)));
        status.last_start = watch.finish();
        *slot = Some(vm);
        self.upkeep.reschedule();
        Ok(())
    }

    pub(super) fn load(
        &self,
        runner: Result<Runner>,
        capture: &Capture,
        conditions: StartConditions,
        is_standby: bool,
        watch: &mut Stopwatch,
    ) -> Result<Loaded> {
        check_limits(capture)?;
        self.cgroup.iter().try_for_each(|cgroup| cgroup.limit(&capture.machine))?;
        // A runner that failed to start is reported only now, since an error in the request is the more
        // useful one.
        let runner = runner?;
        let top = capture.disk.as_ref().map(|disk| self.home.folder.top(disk.all().count())).transpose()?;
        let memory_top = Draft::in_ram(capture.machine.memory_pages)?;
        let tap = network::open_tap(&capture.machine.network)?;
        watch.lap("openLayers");

        let order = Start {
            manifest: capture.manifest(),
            top: top.as_ref().map(|top| top.id),
            memory_top: memory_top.id,
            conditions,
            is_standby,
            check_seals: std::env::var_os(CHECK_SEALS_VARIABLE).is_some(),
            is_emulated: environment::is_emulated(),
            may_pre_fault: capture.memory.is_some() && avic::may_pre_fault(),
        };
        let fixed = [
            self.console.guest_end(),
            self.home.vsock.listener.as_fd(),
            self.upkeep.attention(),
            self.freezer.runners_end(),
            tap.as_ref().map_or(self.upkeep.refusals.runners_end(), AsFd::as_fd),
        ];
        let drafts = top.iter().chain([&memory_top]).map(|draft| draft.file.as_fd());
        let files: Vec<_> = fixed.into_iter().chain(descriptors(capture.layers())).chain(drafts).collect();
        let started: Started = runner.ask(&order, &files)?;
        watch.lap_around("handOver", started.phases);
        lock(&self.status).landlock = started.landlock;
        Ok(Loaded { runner, top, memory_top, memory_address: started.memory_address })
    }

    fn vm_of(
        &self,
        Loaded { runner, top, memory_top, memory_address }: Loaded,
        capture: Capture,
        paused: bool,
    ) -> Vm {
        let schedule =
            if capture.memory.is_some() { Schedule::after_restore() } else { Schedule::after_boot() };
        let (memory, working_set) = capture.memory.map(|saved| (saved.stack, saved.working_set)).unzip();
        Vm {
            runner,
            cgroup: self.cgroup.clone(),
            memory: memory.unwrap_or_else(|| Stack::zeros(capture.machine.memory_pages)),
            machine: capture.machine,
            disk: capture.disk,
            top,
            memory_top,
            memory_address,
            working_set: working_set.unwrap_or_default(),
            paused,
            merging: Vec::new(),
            next_child: None,
            settle_lacks_space: false,
            schedule,
        }
    }
}

/// Also begins to read its working set.
pub(super) fn load_with_memory(path: &Path) -> Result<Capture> {
    let capture = Folder::open(path)?.load()?;
    let no_memory =
        || Error::wrong_state(format_args!("{} holds a disk but no memory; boot it", path.display()));
    working_set::read_ahead(capture.memory.as_ref().ok_or_else(no_memory)?);
    Ok(capture)
}

/// The machine to boot: the request's settings, applied over those of the VM in the folder, if any.
fn machine_to_boot(folder: &Folder, request: &Boot) -> Result<Capture> {
    let before = (!folder.is_empty()).then(|| folder.load_without_memory()).transpose()?;
    let (old, old_disk) = before.map_or((None, None), |before| (Some(before.machine), before.disk));
    let cpus = request.cpus.or(old.as_ref().map(|old| old.cpus)).unwrap_or(1);
    let cpu_baseline = request.cpu_baseline.or(old.as_ref().map(|old| old.cpu_baseline)).unwrap_or_default();
    let old_memory = old.as_ref().map(|old| Size(old.memory_pages.saturating_mul(PAGE_SIZE)));
    let memory = request.memory.or(old_memory).unwrap_or(DEFAULT_MEMORY);
    check_machine(cpus, memory).map_err(Error::bad_request)?;
    let network = old.as_ref().map(|old| old.network.clone()).unwrap_or_default();
    let network = network::changed(&network, &request.network)?;

    let kernel = match (&request.kernel, &old) {
        (Some(path), _) => import_kernel(folder, path)?,
        (None, Some(old)) => old.kernel.clone(),
        (None, None) => return Err(Error::bad_request("a first boot needs a kernel")),
    };
    let initrd = request.initrd.as_deref().map(|path| folder.import(path)).transpose()?;
    let disk = match &request.disk {
        Some(_) if old.is_some() => {
            return Err(Error::wrong_state(format_args!(
                "{} already holds a VM; leave the disk out to boot it",
                folder.path().display()
            )));
        }
        Some(path) => Some(folder.import_disk(path)?),
        None => old_disk,
    };
    let (old_initrd, old_args) = old.map_or((None, None), |old| (old.initrd, Some(old.args)));
    let args = request.args.clone().or(old_args).unwrap_or_default();
    let machine = Machine {
        cpus,
        cpu_baseline,
        memory_pages: memory.0 / PAGE_SIZE,
        kernel,
        initrd: initrd.or(old_initrd),
        args,
        network,
    };
    let disk = match request.disk_size {
        Some(size) => Some(disk::grown(&disk.unwrap_or_else(|| Stack::zeros(0)), size)?),
        None => disk,
    };
    Ok(Capture { machine, disk, memory: None })
}

fn import_kernel(folder: &Folder, path: &Path) -> Result<Arc<Layer>> {
    // Check the file before importing it, since the import would copy all of a wrong one.
    let checked = ramet_snapshot::open_regular(path)
        .doing("read it")
        .map_err(Error::from)
        .and_then(|file| kernel::recognise(&file));
    checked.map_err(|error| {
        Error::new(error.0.code, format_args!("{} is not a usable kernel: {error}", path.display()))
    })?;
    Ok(folder.import(path)?)
}

/// Applies the same limits to a stored VM as to a new one.
fn check_limits(capture: &Capture) -> Result<()> {
    let Machine { cpus, memory_pages, args, .. } = &capture.machine;
    check_machine(*cpus, Size(memory_pages.saturating_mul(PAGE_SIZE))).map_err(Error::bad_request)?;
    if args.len() > MAX_KERNEL_ARGS_BYTES || args.contains('\0') {
        return Err(Error::bad_request(format_args!(
            "kernel arguments are at most {MAX_KERNEL_ARGS_BYTES} bytes, none of them zero"
        )));
    }
    if let Some(disk) = &capture.disk {
        disk::check_size(Size(disk.all().bytes()))?;
    }
    Ok(())
}
