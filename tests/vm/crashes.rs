//! In the middle of an operation, the daemon or a VMM is killed, a VMM stops, or the disk fills up.
//! `emulated` cuts the host's power.

use ramet_tests::crash::{Operation, Trial, Victim};
use ramet_tests::{Random, SmallDisk, host};

/// A VM whose VMM was killed has to boot before it can be checked, and one that is stopped keeps its verb
/// waiting, so those are fewer.
const VICTIMS: [Victim; 7] = [
    Victim::Daemon,
    Victim::Vmm,
    Victim::Disk,
    Victim::Daemon,
    Victim::StoppedVmm,
    Victim::Daemon,
    Victim::Disk,
];

/// Eight and seven have no factor in common, so each operation meets each victim.
fn crash(points: usize, seed: u64, check: impl FnOnce(&Trial)) {
    let disk = SmallDisk::new("1g").without_seal_checks();
    let home = &disk.home;
    home.configure("vmmTimeoutSeconds = 10");
    let mut trial = Trial::new(home, Random::seeded(seed)).on(&disk);
    for (operation, victim) in Operation::ALL.iter().cycle().zip(VICTIMS.iter().cycle()).take(points) {
        trial.crash(*operation, *victim);
    }
    check(&trial);
    trial.finish();
    home.assert_nothing_stored();
    assert!(host::vmms_under(home.daemons_path()).is_empty());
}

#[test]
fn a_crash_in_each_operation_loses_nothing_and_orphans_nothing() {
    crash(Operation::ALL.len(), 1, |_| ());
}

#[test]
#[ignore = "slow"]
fn two_hundred_crashes_lose_nothing_and_orphan_nothing() {
    crash(200, 2, |trial| {
        for operation in Operation::ALL {
            assert!(trial.cut_short(operation) > 0, "no crash came before the reply to a {operation:?}");
        }
    });
}
