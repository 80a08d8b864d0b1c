//! The emulated host loses its power in the middle of an operation.

use std::process::Command;

use ramet_tests::crash::{Operation, Trial, Victim};
use ramet_tests::{Home, Job, Random};

use super::serve;

/// What `run/` holds besides the sockets of VMs.
const DAEMONS_OWN: [&str; 2] = ["fetch", "outer"];

/// Once at a random point of each operation, and once as soon as it is acknowledged.
fn cut_power_during(operations: &[Operation], seed: u64) {
    let home = Home::fresh().without_seal_checks();
    let _first_daemon = serve(&home);
    let mut trial = Trial::new(&home, Random::seeded(seed));
    for at_the_reply in [false, true] {
        operations.iter().for_each(|operation| trial.crash_at(*operation, Victim::Host, at_the_reply));
    }
    trial.finish();
    home.ramet(&["shutdown"]).ok();

    // No process outlives a power cut. The files are on the emulated host's disk.
    let on_disk = |program, args: &[&str]| {
        let mut command = Command::new(program);
        command
            .env("PATH", "/usr/sbin:/sbin:/usr/bin")
            .args(args)
            .arg(home.path().join("emulated/disk.ext4"));
        Job::run(&mut command).ok()
    };
    for directory in ["vms", "snapshots", "pool", "run"] {
        let listing = on_disk("debugfs", &["-R", &format!("ls -p /home/{directory}")]);
        // Each line is /INODE/MODE/OWNER/GROUP/NAME/SIZE/, and an entry with inode 0 is free.
        let entries = listing.lines().filter(|line| !line.starts_with("/0/"));
        let mut names: Vec<_> = entries.filter_map(|line| line.split('/').nth(5)).collect();
        names.retain(|name| directory != "run" || !DAEMONS_OWN.contains(name));
        assert_eq!(names, [".", ".."], "in {directory}");
    }
}

#[test]
fn power_cuts_in_a_fork_lose_nothing_and_orphan_nothing() {
    cut_power_during(&[Operation::Fork], 3);
}

#[test]
#[ignore = "slow"]
fn power_cuts_in_each_operation_lose_nothing_and_orphan_nothing() {
    cut_power_during(&Operation::ALL, 4);
}
