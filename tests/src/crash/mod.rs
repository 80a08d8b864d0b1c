//! Crashes at seeded points of the daemon's operations.
//!
//! Each round sends one request, and strikes a victim part of the way through it or just after its
//! reply. A [`Ledger`] then holds what the daemon lists, its events, and what the guests remember,
//! against all that was ever acknowledged.
//!
//! The seed fixes each choice, but not how far the host has got by then.

mod events;
mod ledger;
mod operation;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use crate::{Home, Pending, Random, SmallDisk, TIMEOUT, host, id_of, ids_of, wait_until};
use ledger::Ledger;
pub use operation::Operation;
use operation::Request;

/// One crash in this many comes as soon as the reply has.
const AT_THE_REPLY: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Victim {
    Daemon,
    /// The launcher or the runner of the VM that is worked on, or of one that is being made. If
    /// there is none at that moment, the daemon.
    Vmm,
    /// The same, but it is stopped until the reply has come.
    StoppedVmm,
    /// It is full for a while.
    Disk,
    /// The emulated host, with all that runs in it.
    Host,
}

pub struct Trial<'a> {
    home: &'a Home,
    disk: Option<&'a SmallDisk>,
    /// The process that [`Victim::StoppedVmm`] struck.
    stopped: Option<u32>,
    random: Random,
    ledger: Ledger<'a>,
    /// How long each operation took when it last finished before its crash.
    durations: BTreeMap<Operation, Duration>,
    /// The crashes so far, by whether the request was acknowledged.
    tally: BTreeMap<(Operation, Victim), [usize; 2]>,
    /// A runner whose launcher is gone has no other sign of where it belongs.
    runners: BTreeSet<u32>,
}

impl<'a> Trial<'a> {
    /// Times each operation once, with no crash.
    pub fn new(home: &'a Home, random: Random) -> Self {
        let (durations, tally, runners) = Default::default();
        let mut trial = Self {
            home,
            disk: None,
            stopped: None,
            random,
            ledger: Ledger::new(home),
            durations,
            tally,
            runners,
        };
        for operation in Operation::ALL {
            let request = operation.prepare(&mut trial.ledger, &mut trial.random);
            let start = Instant::now();
            let reply = home.call(request.method, &request.route, request.body.clone());
            trial.durations.insert(operation, start.elapsed());
            request.settle(&mut trial.ledger, &mut trial.random, Some(reply), &BTreeSet::new());
        }
        trial
    }

    /// For [`Victim::Disk`].
    pub fn on(self, disk: &'a SmallDisk) -> Self {
        Self { disk: Some(disk), ..self }
    }

    pub fn crash(&mut self, operation: Operation, victim: Victim) {
        let at_the_reply = self.random.below(AT_THE_REPLY) == 0;
        self.crash_at(operation, victim, at_the_reply);
    }

    /// As soon as the reply has come, or else at a random point.
    pub fn crash_at(&mut self, operation: Operation, victim: Victim, at_the_reply: bool) {
        let request = operation.prepare(&mut self.ledger, &mut self.random);
        let bystanders = self.ledger.launchers_except(request.vm.as_deref());
        let daemon = self.home.daemon_pid();
        let start = Instant::now();
        let pending = self.home.send(request.method, &request.route, &[], &request.body).unwrap();

        let share = self.random.fraction();
        let (victim, reply) = if at_the_reply {
            let reply = pending.reply();
            self.durations.insert(operation, start.elapsed());
            (self.strike(victim, daemon, &bystanders), reply)
        } else {
            let delay = self.durations[&operation].mul_f64(share * operation.span());
            sleep(delay);
            if pending.is_answered() {
                self.durations.entry(operation).and_modify(|duration| *duration = delay.min(*duration));
            }
            let victim = self.strike(victim, daemon, &bystanders);
            // A delete works on a full disk, and anything else may wait for room.
            if victim == Victim::Disk && !matches!(operation, Operation::Delete | Operation::Collect) {
                wait_at_most(&pending, 3 * self.durations[&operation]);
                self.disk.unwrap().make_room();
            }
            (victim, pending.reply())
        };
        self.disk.iter().for_each(|disk| disk.make_room());
        self.stopped.take().into_iter().for_each(|pid| _ = host::signal_if_alive(pid, Signal::CONT));
        eprintln!(
            "{} {}: {victim:?} struck at {}, and then {:.200}",
            request.method,
            request.route,
            if at_the_reply { "the reply".to_owned() } else { format!("{share:.2}") },
            reply.as_ref().map_or("no reply".to_owned(), |(status, body)| format!("{status} {body}")),
        );
        let acknowledged = match reply {
            Ok((200, body)) => Some(body),
            Ok((_, failure)) => {
                let is_explained = match victim {
                    Victim::Vmm => true,
                    _ if matches!(operation, Operation::Delete | Operation::Collect) => false,
                    Victim::StoppedVmm => failure["code"] == "VMM_STALLED",
                    Victim::Disk => failure["code"] == "NO_SPACE",
                    Victim::Daemon | Victim::Host => false,
                };
                assert!(is_explained, "{victim:?} is no reason for {failure}");
                None
            }
            Err(error) => {
                assert!(matches!(victim, Victim::Daemon | Victim::Host), "the daemon went down too: {error}");
                None
            }
        };
        self.tally.entry((operation, victim)).or_default()[usize::from(acknowledged.is_some())] += 1;
        self.recover(&request, victim, acknowledged);
    }

    /// Returns what it struck.
    fn strike(&mut self, victim: Victim, daemon: u32, bystanders: &BTreeSet<u32>) -> Victim {
        let choice = self.random.number() as usize;
        match victim {
            Victim::Daemon => host::kill(daemon),
            Victim::Disk => self.disk.unwrap().fill(0),
            Victim::Vmm | Victim::StoppedVmm => {
                let vmms = self.note_runners().into_iter().filter(|(pid, _)| !bystanders.contains(pid));
                let pids: Vec<u32> = vmms.flat_map(|(pid, runner)| runner.into_iter().chain([pid])).collect();
                let is_struck = |pid: &u32| match victim {
                    Victim::Vmm => host::kill_if_alive(*pid),
                    _ => host::signal_if_alive(*pid, Signal::STOP),
                };
                let Some(pid) = pids.get(choice % pids.len().max(1)).copied().filter(is_struck) else {
                    return self.strike(Victim::Daemon, daemon, bystanders);
                };
                self.stopped = (victim == Victim::StoppedVmm).then_some(pid);
            }
            Victim::Host => {
                host::kill(self.home.qemu_pid());
                wait_until("the daemon ends with its host", || !host::is_alive(daemon));
            }
        }
        victim
    }

    fn note_runners(&mut self) -> BTreeMap<u32, Option<u32>> {
        let vmms = host::vmm_processes(self.home.daemons_path());
        self.runners.extend(vmms.values().flatten());
        vmms
    }

    fn recover(&mut self, request: &Request, victim: Victim, acknowledged: Option<Value>) {
        if victim != Victim::Host {
            self.note_runners();
        }
        // The first call starts a daemon, if there is none.
        wait_until("no VM is half made", || self.home.get("/v1/vms")["startingCount"] == 0);
        let exposed = match victim {
            Victim::Daemon | Victim::StoppedVmm | Victim::Disk => BTreeSet::new(),
            Victim::Vmm => self.ledger.with_newcomers(request.vm.iter().cloned()),
            Victim::Host => self.ledger.with_newcomers(self.ledger.running()),
        };
        if victim != Victim::Host {
            self.assert_no_orphans();
        }
        request.settle(&mut self.ledger, &mut self.random, acknowledged, &exposed);
    }

    /// Clearing up may go on after the daemon has begun to answer.
    fn assert_no_orphans(&mut self) {
        let deadline = Instant::now() + TIMEOUT;
        while let orphans @ [_, ..] = &self.orphans()[..] {
            assert!(Instant::now() < deadline, "these have no owner: {orphans:?}");
            sleep(Duration::from_millis(50));
        }
    }

    fn orphans(&mut self) -> Vec<String> {
        let vms = self.home.get("/v1/vms")["vms"].as_array().unwrap().clone();
        let pids: BTreeSet<u32> = vms.iter().filter_map(|vm| Some(vm["pid"].as_u64()? as u32)).collect();
        let launchers = host::vmms_under(self.home.daemons_path());
        self.runners.retain(|pid| host::is_alive(*pid));
        let is_stray = |runner: &&u32| host::parent_of(**runner).is_some_and(|pid| !pids.contains(&pid));
        let processes = launchers.symmetric_difference(&pids).chain(self.runners.iter().filter(is_stray));

        let folder = |vm: &Value| vm["vmInstanceId"].as_str().unwrap().to_owned();
        let checkpoints = |vm: &Value| self.home.get(&format!("/v1/vms/snapshots?checkpoints={}", id_of(vm)));
        let lists = vms.iter().map(checkpoints).chain([self.home.get("/v1/vms/snapshots")]);
        let snapshots = lists.flat_map(|list| ids_of(&list["snapshots"]));
        let owners = [
            ("vms", vms.iter().map(folder).collect()),
            ("run", vms.iter().filter(|vm| !vm["pid"].is_null()).map(folder).collect()),
            ("snapshots", snapshots.collect()),
            ("pool", Vec::new()),
        ];
        let files = owners.iter().flat_map(|(directory, owners)| {
            self.home.path().join(directory).read_dir().unwrap().flatten().filter(move |entry| {
                let name = entry.file_name().into_string().unwrap();
                match *directory {
                    "pool" => entry.metadata().is_ok_and(|layer| layer.nlink() == 1),
                    "run" => !owners.iter().any(|owner| name.starts_with(&format!("{owner}."))),
                    _ => !owners.contains(&name),
                }
            })
        });
        let files = files.map(|entry| entry.path().display().to_string());
        processes.map(|pid| format!("process {pid}")).chain(files).collect()
    }

    /// How many requests of this kind a crash has cut short.
    pub fn cut_short(&self, operation: Operation) -> usize {
        self.tally.iter().filter(|((kind, _), _)| *kind == operation).map(|(_, counts)| counts[0]).sum()
    }

    /// Checks all that is left, and deletes it.
    pub fn finish(mut self) {
        for ((operation, victim), [cut, acknowledged]) in &self.tally {
            eprintln!("{operation:?}, {victim:?}: {cut} cut short, {acknowledged} acknowledged");
        }
        self.ledger.close();
    }
}

fn wait_at_most(pending: &Pending, time: Duration) {
    let deadline = Instant::now() + time;
    wait_until("the reply comes or the time is up", || pending.is_answered() || Instant::now() > deadline);
}
