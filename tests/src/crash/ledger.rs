//! The VMs and snapshots that must exist, and what each must hold.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::events::Events;
use crate::{Home, Mark, Random, id_of};

/// Beyond these, some are checked one last time and deleted.
const MAX_VMS: usize = 2;
const MAX_SNAPSHOTS: usize = 3;

#[derive(Clone, Debug)]
pub struct Entry {
    pub mark: Mark,
    /// As the daemon last listed it.
    pub listed: Value,
}

pub struct Ledger<'a> {
    pub home: &'a Home,
    /// Oldest first, so that a seed picks the same ones whatever their ids.
    pub vms: Vec<(String, Entry)>,
    /// The first is never deleted.
    pub snapshots: Vec<(String, Mark)>,
    pub events: Events<'a>,
    pub rollbacks: usize,
    last_mark: u32,
}

impl<'a> Ledger<'a> {
    pub fn new(home: &'a Home) -> Self {
        let events = Events::follow(home);
        let mut ledger =
            Self { home, vms: Vec::new(), snapshots: Vec::new(), events, rollbacks: 0, last_mark: 0 };
        let vm = ledger.add_vm(home.make(json!({"memory": "128M", "disk": "64M"})), Mark::default());
        ledger.check(&vm, false);
        ledger.take_snapshot(&vm);
        ledger.retire_vm(&vm);
        ledger
    }

    pub fn entry(&mut self, vm: &str) -> &mut Entry {
        &mut self.vms.iter_mut().find(|(id, _)| id == vm).unwrap().1
    }

    pub fn add_vm(&mut self, vm: String, mark: Mark) -> String {
        self.vms.push((vm.clone(), Entry { mark, listed: Value::Null }));
        vm
    }

    /// A running VM that has just flushed a write.
    pub fn some_vm(&mut self, random: &mut Random) -> String {
        if self.vms.is_empty() {
            let (snapshot, mark) = random.pick(&self.snapshots).clone();
            self.add_vm(self.home.make(json!({ "snapshotId": snapshot })), mark);
        }
        let (vm, entry) = random.pick(&self.vms).clone();
        if entry.listed["state"] != "running" {
            self.check(&vm, false);
        }
        vm
    }

    pub fn take_snapshot(&mut self, vm: &str) {
        let mark = self.entry(vm).mark;
        self.snapshots.push((id_of(&self.home.apply(vm, "snapshot")), mark));
    }

    /// Starts a VM, sees that it has its mark, and gives it the next.
    pub fn check(&mut self, vm: &str, may_have_booted: bool) {
        let listed = self.home.apply(vm, "start");
        self.last_mark += 1;
        let found = self.home.swap_mark(vm, self.last_mark);
        let mark = Mark::both(self.last_mark);
        let expected = std::mem::replace(self.entry(vm), Entry { mark, listed }).mark;
        let is_kept = found == expected || may_have_booted && found == expected.booted();
        assert!(is_kept, "{vm} has {found:?}, not {expected:?}");
    }

    pub fn running(&self) -> impl Iterator<Item = String> {
        self.vms.iter().filter(|(_, entry)| entry.listed["state"] == "running").map(|(id, _)| id.clone())
    }

    pub fn launchers_except(&self, vm: Option<&str>) -> BTreeSet<u32> {
        let others = self.vms.iter().filter(|(id, _)| Some(id.as_str()) != vm);
        others.filter_map(|(_, entry)| Some(entry.listed["pid"].as_u64()? as u32)).collect()
    }

    /// `vms`, and those that are listed but not in the ledger yet.
    pub fn with_newcomers(&self, vms: impl Iterator<Item = String>) -> BTreeSet<String> {
        let is_new = |id: &String| self.vms.iter().all(|(known, _)| known != id);
        self.listed("/v1/vms", "vms").into_keys().filter(is_new).chain(vms).collect()
    }

    pub fn listed(&self, route: &str, field: &str) -> BTreeMap<String, Value> {
        self.home.get(route)[field].as_array().unwrap().iter().map(|one| (id_of(one), one.clone())).collect()
    }

    pub fn prune(&mut self, random: &mut Random) {
        while self.vms.len() > MAX_VMS {
            let vm = random.pick(&self.vms).0.clone();
            self.retire_vm(&vm);
        }
        while self.snapshots.len() > MAX_SNAPSHOTS {
            self.retire_snapshot(1 + random.below(MAX_SNAPSHOTS));
        }
    }

    fn retire_vm(&mut self, vm: &str) {
        // One that runs was checked when it was last touched, and has had the same process since.
        if self.entry(vm).listed["state"] != "running" {
            self.check(vm, false);
        }
        self.home.delete(vm);
        self.vms.retain(|(id, _)| id != vm);
    }

    fn retire_snapshot(&mut self, index: usize) {
        let (snapshot, mark) = self.snapshots.remove(index);
        let vm = self.add_vm(self.home.make(json!({ "snapshotId": snapshot })), mark);
        self.retire_vm(&vm);
        self.home.call("DELETE", &format!("/v1/vms/snapshots/{snapshot}"), Value::Null);
    }

    pub fn close(&mut self) {
        while let Some((vm, _)) = self.vms.first().cloned() {
            self.retire_vm(&vm);
        }
        while let Some((snapshot, _)) = self.snapshots.first() {
            self.home.call("POST", &format!("/v1/vms/snapshots/{snapshot}/verify"), json!({}));
            self.retire_snapshot(0);
        }
        self.events.check(self.rollbacks);
        self.events.check_webhook();
    }
}
