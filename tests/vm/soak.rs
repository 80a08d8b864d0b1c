//! Random verbs on many VMs for a long time. Every guest keeps its data, and the host gains nothing.

use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use ramet_tests::{Home, MIB, Random, host, id_of, ids_of, wait_until};
use serde_json::{Value, json};

/// The first fills the caches and the pools, and the others are compared with it.
const ROUNDS: u32 = 3;
const WORKERS: usize = 2;
/// What an allocator and SQLite's cache may still take after the first round.
const SLACK_BYTES: u64 = 4 * MIB;
/// Two stacks that upkeep has merged to 12 layers each, a top, the kernel, the initrd, the manifest,
/// the logs and the sockets. The pool links to some of these again.
const MAX_FILES_PER_VM: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SoakVerb {
    Write,
    Snapshot,
    Checkpoint,
    Fork,
    ForkAndReplace,
    Suspend,
    Rollback,
    CreateFromSnapshot,
    PowerCycle,
}

/// The first four keep the VM's process.
const VERBS: [(SoakVerb, usize); 9] = [
    (SoakVerb::Write, 10),
    (SoakVerb::Snapshot, 4),
    (SoakVerb::Checkpoint, 2),
    (SoakVerb::Fork, 2),
    (SoakVerb::ForkAndReplace, 3),
    (SoakVerb::Suspend, 6),
    (SoakVerb::Rollback, 3),
    (SoakVerb::CreateFromSnapshot, 2),
    (SoakVerb::PowerCycle, 1),
];

/// What `md5sum` prints of a file in the guest's memory, if it has one, and of one on its disk.
type Sums = Vec<String>;

struct Subject<'a> {
    home: &'a Home,
    vm: String,
    sums: Sums,
    snapshot: Option<(String, Sums)>,
    /// It keeps one process from start to end, so that a leak there adds up.
    is_steady: bool,
}

impl Subject<'_> {
    /// Checks that `vm` has this subject's data, changes some, and returns the new sums.
    fn rewrite(&self, vm: &str, random: &mut Random) -> Sums {
        let seek = random.below(240);
        let count = 1 + random.below(16);
        let script = format!(
            "sums() {{ echo 1 >/proc/sys/vm/drop_caches; md5sum /run/data /root/data 2>/dev/null || :; }}
             sums; echo now
             for file in /run/data /root/data; do
                 dd if=/dev/urandom of=$file bs=4k seek={seek} count={count} conv=notrunc,fsync status=none
             done
             sums"
        );
        let output = self.home.sh(vm, &script);
        let (before, after) = output.split_once("now\n").unwrap();
        assert_eq!(Vec::from_iter(before.lines()), self.sums, "in {vm}");
        let after: Sums = after.lines().map(String::from).collect();
        assert!(after.len() == 2 && after.iter().all(|sum| !self.sums.contains(sum)), "{after:?}");
        after
    }

    fn forget_snapshot(&mut self) {
        if let Some((snapshot, _)) = self.snapshot.take() {
            self.home.call("DELETE", &format!("/v1/vms/snapshots/{snapshot}"), Value::Null);
        }
    }

    fn perform(&mut self, verb: SoakVerb, random: &mut Random) {
        let home = self.home;
        match (verb, self.snapshot.clone()) {
            (SoakVerb::Write, _) => self.sums = self.rewrite(&self.vm, random),
            (SoakVerb::Snapshot, _) | (SoakVerb::Rollback | SoakVerb::CreateFromSnapshot, None) => {
                self.forget_snapshot();
                self.snapshot = Some((id_of(&home.apply(&self.vm, "snapshot")), self.sums.clone()));
            }
            (SoakVerb::Checkpoint, _) => drop(home.ramet(&["vm", "checkpoint", &self.vm]).ok()),
            (SoakVerb::Fork | SoakVerb::ForkAndReplace, _) => {
                let mut other = ids_of(&home.apply(&self.vm, "fork")["forks"]).remove(0);
                let sums = self.rewrite(&other, random);
                if verb == SoakVerb::ForkAndReplace {
                    mem::swap(&mut self.vm, &mut other);
                    self.sums = sums;
                }
                home.delete(&other);
            }
            (SoakVerb::Suspend, _) => drop(home.apply(&self.vm, "suspend")),
            (SoakVerb::Rollback, Some((snapshot, sums))) => {
                home.call("POST", &format!("/v1/vms/{}/rollback", self.vm), json!({"snapshotId": snapshot}));
                self.sums = sums;
            }
            (SoakVerb::CreateFromSnapshot, Some((snapshot, sums))) => {
                home.delete(&mem::replace(&mut self.vm, home.make(json!({"snapshotId": snapshot}))));
                self.sums = sums;
            }
            (SoakVerb::PowerCycle, _) => {
                let end = *random.pick(&["stop", "kill"]);
                [end, "start"].into_iter().for_each(|verb| drop(home.apply(&self.vm, verb)));
                self.sums.retain(|sum| sum.ends_with("/root/data"));
            }
        }
    }

    /// Leaves it checked and running, with no snapshot and no checkpoint.
    fn rest(&mut self, random: &mut Random) {
        self.perform(SoakVerb::Write, random);
        self.forget_snapshot();
        for checkpoint in ids_of(&self.home.json(&["vm", "checkpoints", &self.vm])) {
            self.home.call("DELETE", &format!("/v1/vms/snapshots/{checkpoint}"), Value::Null);
        }
    }
}

/// Returns the number of verbs.
fn work(subjects: &mut [Subject], length: Duration, mut random: Random) -> usize {
    let began = Instant::now();
    let mut count = 0;
    while began.elapsed() < length {
        let subject = &mut subjects[random.below(subjects.len())];
        let verbs = &VERBS[..if subject.is_steady { 4 } else { VERBS.len() }];
        let verbs: Vec<_> = verbs.iter().flat_map(|(verb, weight)| [*verb].repeat(*weight)).collect();
        subject.perform(*random.pick(&verbs), &mut random);
        count += 1;
    }
    subjects.iter_mut().for_each(|subject| subject.rest(&mut random));
    count
}

/// What each open descriptor leads to. Layers are left out, since their number rises and falls with merges.
fn open_files(pid: u32) -> Vec<String> {
    let targets = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let targets = targets.filter_map(|entry| Some(fs::read_link(entry.path()).ok()?.display().to_string()));
    targets
        .filter(|target| ![".layer", "/parts/", "/memfd:"].iter().any(|part| target.contains(part)))
        .collect()
}

#[derive(Clone, Copy, Debug)]
struct Held {
    descriptors: usize,
    heap_bytes: u64,
}

impl Held {
    fn by(pid: u32) -> Self {
        Self { descriptors: open_files(pid).len(), heap_bytes: host::memory_bytes(pid, "RssAnon") }
    }

    /// A request that has been answered may take a moment to be cleared away.
    #[track_caller]
    fn not_grown(self, name: &str, pid: u32) -> Self {
        let mut shown = Vec::new();
        wait_until(&format!("the {name} has at most the descriptors of {self:?}"), || {
            let open = open_files(pid);
            let has_grown = open.len() > self.descriptors;
            if has_grown && open != shown {
                eprintln!("  the {name} has {} open: {open:?}", open.len());
                shown = open;
            }
            !has_grown
        });
        let now = Self::by(pid);
        assert!(now.heap_bytes <= self.heap_bytes + SLACK_BYTES, "the {name} went from {self:?} to {now:?}");
        now
    }
}

fn soak(vms: usize, length: Duration) {
    let home = &Home::fresh().without_seal_checks();
    let mut random = Random::seeded(9);
    let subject = |index| Subject {
        home,
        vm: home.make_small(json!({})),
        sums: vec![],
        snapshot: None,
        is_steady: index == 0,
    };
    let mut subjects: Vec<_> = (0..vms).map(subject).collect();
    home.ramet(&["snapshot", "delete", "base"]).ok();
    let steady = home.get(&format!("/v1/vms/{}", subjects[0].vm))["pid"].as_u64().unwrap() as u32;
    let processes = [("daemon", home.daemon_pid()), ("steady VM's launcher", steady)];
    let mut first: Option<[Held; 2]> = None;
    for round in 1..=ROUNDS {
        let verbs: usize = thread::scope(|scope| {
            let shares = subjects.chunks_mut(vms.div_ceil(WORKERS)).map(|share| (share, random.split()));
            let workers = shares.map(|(share, random)| scope.spawn(|| work(share, length / ROUNDS, random)));
            Vec::from_iter(workers).into_iter().map(|worker| worker.join().unwrap()).sum()
        });
        home.assert_no_orphans();
        wait_until("the files are within bounds", || home.stored_files().len() <= vms * MAX_FILES_PER_VM);
        let first = *first.get_or_insert_with(|| processes.map(|(_, pid)| Held::by(pid)));
        eprintln!("round {round}: {verbs} verbs, {} files", home.stored_files().len());
        for ((name, pid), first) in processes.into_iter().zip(first) {
            eprintln!("  the {name}: {:?}", first.not_grown(name, pid));
        }
    }
    subjects.iter().for_each(|subject| home.delete(&subject.vm));
    home.assert_no_orphans();
    home.assert_nothing_stored();
    assert_eq!(host::tree(&home.path().join("scratch")), [] as [std::path::PathBuf; 0]);
}

#[test]
fn half_a_minute_of_random_verbs_on_three_vms_keeps_their_data_and_leaks_nothing() {
    soak(3, Duration::from_secs(30));
}

#[test]
#[ignore = "takes half an hour"]
fn half_an_hour_of_random_verbs_on_twenty_vms_keeps_their_data_and_leaks_nothing() {
    soak(20, Duration::from_secs(30 * 60));
}
