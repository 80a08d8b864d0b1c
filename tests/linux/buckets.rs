//! Snapshots and VMs that move between daemons through a real S3 server.

use std::thread;

use ramet_protocol::api::{BucketContents, BucketStatus, Pruned, Pushed, VmState};
use ramet_tests::{Home, Job, MIB, Vm, wait_until};

use crate::support::own_home;
use crate::support::s3::{ID, S3, SECRET};

fn replicating(s3: &S3, name: &str) -> Home {
    own_home(&(s3.config(name) + "replicate = true"))
}

fn bucket_of(home: &Home) -> BucketStatus {
    home.status().bucket.unwrap()
}

fn await_replication(home: &Home) {
    wait_until("the bucket has everything", || bucket_of(home).pending == 0);
}

#[test]
fn a_vm_outlives_its_data_directory_and_one_of_two_daemons_gets_it() {
    let s3 = S3::start();
    let first = own_home(&s3.config("first"));
    let id = first.make(serde_json::json!({"name": "mover", "memory": "128M", "disk": "64M"}));
    let vm = Vm::new(&first, id.clone());
    let count = vm.start_counter();
    vm.note("first");
    let push = |snapshot: &str| first.json::<Pushed>(&["snapshot", "push", snapshot]);
    assert!(push(&vm.snapshot()).encrypted);
    let sum = vm.sh("head -c 8388608 /dev/urandom | tee /dev/shm/change | md5sum");
    let snapshot = vm.snapshot();
    let sent = push(&snapshot).sent_bytes;
    eprintln!("the second push sent {sent} bytes");
    assert!((8 * MIB..24 * MIB).contains(&sent), "{sent}");
    vm.go_through(&["suspend", "push"]);
    // It is not to be deleted.
    std::mem::forget(vm);
    let directory = first.path().to_owned();
    drop(first);
    assert!(!directory.exists());

    let homes = [replicating(&s3, "second"), replicating(&s3, "third")];
    thread::scope(|scope| homes.iter().for_each(|home| drop(scope.spawn(|| home.status()))));
    let ends = homes.each_ref().map(|home| home.start(&["vm", "start", &id])).map(Job::finish);
    let won = usize::from(ends[1].status.success());
    let winner = &homes[won];
    let loser = &homes[1 - won];
    ends[won].ok();
    ends[1 - won].fails(1, "holds its lease");
    assert!(loser.list().is_empty());
    let moved = Vm::new(winner, id.clone());
    assert_eq!(moved.inspect().name.unwrap().as_str(), "mover");
    assert_eq!((moved.count(), moved.sh("md5sum </dev/shm/change")), (count.plus(1), sum));

    // With replication, a suspend is enough to hand it on.
    moved.note("winner");
    moved.go_through(&["suspend"]);
    await_replication(winner);
    let again = Vm::new(loser, id);
    again.go_through(&["start"]);
    assert_eq!(again.count(), count.plus(2));
    assert_eq!(again.notes(), ["first winner", "first winner"]);
    moved.attempt("exec", &["true"]).fails(125, "has moved to");
    assert_eq!(moved.inspect().state, VmState::Suspended);

    assert_eq!(winner.create(&["--snapshot", &snapshot]).count(), count.plus(1));
}

#[test]
#[ignore = "starts two emulated hosts"]
fn a_bucket_that_is_down_delays_no_vm_and_a_lost_host_s_vm_goes_on_from_its_checkpoint() {
    let mut s3 = S3::start();
    let lost = replicating(&s3, "lost");
    let other = replicating(&s3, "other");
    let vm = lost.boot(&["--budget", "commands=1000"]);
    let count = vm.start_counter();
    await_replication(&lost);

    s3.stop();
    vm.go_through(&["suspend", "start", "checkpoint"]);
    wait_until("the outage shows", || bucket_of(&lost).reachable == Some(false));
    assert!(bucket_of(&lost).pending > 0 && lost.ramet(&["status"]).ok().contains("NOT REACHABLE"));
    assert!(lost.get("/metrics").as_str().unwrap().contains("\nramet_bucket_up 0\n"));
    assert_eq!(vm.count(), count.plus(1));
    s3.resume();
    await_replication(&lost);

    let taken = Vm::new(&other, vm.id().to_owned());
    taken.attempt("start", &[]).fails_at_last(1, "holds its lease");
    taken.attempt("start", &["--force"]).ok();
    assert_eq!(taken.count(), count.plus(1));
    assert!(taken.sh("ramet-guest status").contains("restored"));
    assert_eq!(taken.inspect().budget.unwrap().limits.commands, Some(1000));
    vm.wait_for(VmState::Suspended);
    vm.attempt("start", &[]).fails(1, "holds its lease");
}

#[test]
#[ignore = "starts an emulated host"]
fn a_daemon_with_no_bucket_pushes_and_pulls_with_its_client_s_credentials() {
    let s3 = S3::start();
    let home = own_home("");
    let url = "s3://ramet/by hand";
    let vm = home.boot(&[]);
    let count = vm.start_counter();
    let snapshot = vm.snapshot();
    drop(vm);
    let with = |secret: &str, args: &[&str]| {
        let variables = [("AWS_ACCESS_KEY_ID", ID), ("AWS_SECRET_ACCESS_KEY", secret)];
        let mut ramet = home.command("ramet");
        Job::run(ramet.envs(variables).env("AWS_ENDPOINT_URL", s3.endpoint()).args(args))
    };
    let key = s3.key_file();
    let ramet = |args: &[&str]| with(SECRET, &[args, &["--key-file", &key]].concat());
    with("wrong", &["snapshot", "push", &snapshot, url]).fails(1, "check the credentials");
    let pushed = ramet(&["snapshot", "push", &snapshot, url]).ok();
    home.ramet(&["snapshot", "delete", &snapshot]).ok();
    with(SECRET, &["snapshot", "pull", &pushed]).fails(1, "give its key");
    assert_eq!(ramet(&["snapshot", "pull", url]).ok(), snapshot);
    assert_eq!(home.create(&["--snapshot", &snapshot]).count(), count.plus(1));

    ramet(&["bucket", "delete", &snapshot, url]).ok();
    let pruned: Pruned = serde_json::from_str(&ramet(&["--json", "bucket", "prune", url]).ok()).unwrap();
    assert!(pruned.deleted_bytes > MIB && pruned.kept_bytes == 0);
    let left: BucketContents = serde_json::from_str(&ramet(&["--json", "bucket", "list", url]).ok()).unwrap();
    assert!(left.snapshots.is_empty());
}
