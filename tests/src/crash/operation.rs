//! The operations that are crashed, and what each may leave.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::ledger::Ledger;
use crate::{Mark, Random, id_of, ids_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Create,
    Fork,
    Snapshot,
    Suspend,
    Resume,
    Rollback,
    Delete,
    /// The delete of a snapshot, and the freeing of its layers that follows the reply.
    Collect,
}

pub struct Request {
    operation: Operation,
    pub method: &'static str,
    pub route: String,
    pub body: Value,
    /// The VM that it works on.
    pub vm: Option<String>,
    snapshot: String,
    /// Of what it makes, or of the VM once it is rolled back.
    mark: Mark,
}

impl Operation {
    pub const ALL: [Self; 8] = [
        Self::Create,
        Self::Fork,
        Self::Snapshot,
        Self::Suspend,
        Self::Resume,
        Self::Rollback,
        Self::Delete,
        Self::Collect,
    ];

    /// How far its work goes, as a multiple of the time until its reply.
    pub(super) fn span(self) -> f64 {
        if matches!(self, Self::Delete | Self::Collect) { 1.5 } else { 1.0 }
    }

    pub(super) fn prepare(self, ledger: &mut Ledger, random: &mut Random) -> Request {
        ledger.prune(random);
        if self == Self::Collect && ledger.snapshots.len() == 1 {
            let vm = ledger.some_vm(random);
            ledger.take_snapshot(&vm);
        }
        let vm = (!matches!(self, Self::Create | Self::Collect)).then(|| ledger.some_vm(random));
        let (snapshot, mut mark) =
            random.pick(&ledger.snapshots[usize::from(self == Self::Collect)..]).clone();
        if let Some(vm) = vm.as_ref().filter(|_| self != Self::Rollback) {
            mark = ledger.entry(vm).mark;
        }
        if self == Self::Resume {
            ledger.home.apply(vm.as_ref().unwrap(), "suspend");
        }
        let on_vm = |verb| format!("/v1/vms/{}{verb}", vm.as_deref().unwrap());
        let (method, route, body) = match self {
            Self::Create => ("POST", "/v1/vms".to_owned(), json!({ "snapshotId": snapshot })),
            Self::Fork => ("POST", on_vm("/fork"), json!({ "count": 1 + random.below(2) })),
            Self::Snapshot => ("POST", on_vm("/snapshot"), json!({})),
            Self::Suspend => ("POST", on_vm("/suspend"), json!({})),
            Self::Resume => ("POST", on_vm("/start"), json!({})),
            Self::Rollback => ("POST", on_vm("/rollback"), json!({ "snapshotId": snapshot })),
            Self::Delete => ("DELETE", on_vm(""), Value::Null),
            Self::Collect => ("DELETE", format!("/v1/vms/snapshots/{snapshot}"), Value::Null),
        };
        Request { operation: self, method, route, body, vm, snapshot, mark }
    }
}

impl Request {
    /// What was acknowledged has happened, and what was not has happened wholly or not at all. Only
    /// the `exposed` VMs, whose processes may have been killed, may have lost their memory.
    pub fn settle(
        &self,
        ledger: &mut Ledger,
        random: &mut Random,
        reply: Option<Value>,
        exposed: &BTreeSet<String>,
    ) {
        let vms = ledger.listed("/v1/vms", "vms");
        let snapshots = ledger.listed("/v1/vms/snapshots", "snapshots");
        let mut exposed = exposed.clone();
        let vm = self.vm.clone().unwrap_or_default();
        let new_vms = ledger.with_newcomers(std::iter::empty());
        let is_new = |id: &&String| ledger.snapshots.iter().all(|(known, _)| known != *id);
        let new_snapshots: Vec<String> = snapshots.keys().filter(is_new).cloned().collect();

        let has_happened = match self.operation {
            Operation::Create | Operation::Fork => {
                let count = self.body["count"].as_u64().unwrap_or(1) as usize;
                assert!([0, count].contains(&new_vms.len()), "of {count} VMs, there are {new_vms:?}");
                if let Some(reply) = &reply {
                    let named = reply.get("forks").map_or_else(|| vec![id_of(reply)], ids_of);
                    assert_eq!(BTreeSet::from_iter(named), new_vms, "other VMs were acknowledged");
                }
                new_vms.iter().for_each(|id| drop(ledger.add_vm(id.clone(), self.mark)));
                !new_vms.is_empty()
            }
            Operation::Snapshot => new_snapshots.first().is_some_and(|id| {
                assert!(reply.as_ref().is_none_or(|reply| id_of(reply) == *id));
                ledger.home.call("POST", &format!("/v1/vms/snapshots/{id}/verify"), json!({}));
                ledger.snapshots.push((id.clone(), self.mark));
                true
            }),
            Operation::Suspend => {
                exposed.retain(|id| *id != vm || reply.is_none());
                vms[&vm]["state"] == "suspended"
            }
            Operation::Resume => vms[&vm]["state"] == "running" || exposed.contains(&vm),
            Operation::Rollback => {
                let entry = ledger.entry(&vm);
                let has_moved = vms[&vm]["vmInstanceId"] != entry.listed["vmInstanceId"];
                if has_moved {
                    entry.mark = self.mark;
                    ledger.rollbacks += 1;
                }
                has_moved
            }
            Operation::Delete => {
                ledger.vms.retain(|(id, _)| *id != vm || vms.contains_key(id));
                !vms.contains_key(&vm)
            }
            Operation::Collect => {
                ledger.snapshots.retain(|(id, _)| *id != self.snapshot || snapshots.contains_key(id));
                !snapshots.contains_key(&self.snapshot)
            }
        };
        assert!(has_happened || reply.is_none(), "{} was acknowledged, and is undone", self.route);
        let known: BTreeSet<_> = ledger.snapshots.iter().map(|(id, _)| id).collect();
        assert_eq!(snapshots.keys().collect::<BTreeSet<_>>(), known, "the snapshots, and the ledger's");
        let known: BTreeSet<_> = ledger.vms.iter().map(|(id, _)| id).collect();
        assert_eq!(vms.keys().collect::<BTreeSet<_>>(), known, "the VMs, and the ledger's");
        ledger.events.check(ledger.rollbacks);

        // So that later crashes meet suspended VMs too.
        let sleeps_on = random.below(2) == 0 && self.operation == Operation::Suspend && reply.is_some();
        for (id, entry) in ledger.vms.clone() {
            if id == vm && sleeps_on {
                ledger.entry(&id).listed = vms[&id].clone();
            } else if id == vm || new_vms.contains(&id) || exposed.contains(&id) {
                ledger.check(&id, exposed.contains(&id));
            } else {
                let life = |vm: &Value| (vm["state"].clone(), vm["pid"].clone());
                assert_eq!(life(&vms[&id]), life(&entry.listed), "{id} had no part in it");
            }
        }
    }
}
