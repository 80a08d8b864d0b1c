//! A full disk is a state that Ramet enters and leaves without harm.

use ramet_protocol::vmm::{State, Status};
use ramet_tests::{MIB, SmallDisk, host, wait_until};
use serde_json::json;

#[test]
fn a_guests_write_waits_with_an_event_and_holds_up_no_pause_and_goes_on_when_there_is_room() {
    let disk = SmallDisk::new("400m");
    let home = &disk.home;
    let vm = home.boot(&[]);
    let snapshot = vm.snapshot();
    vm.note("before");
    let socket = vm.socket();
    socket.settled();

    disk.fill(0);
    let write = vm.begin_sh("dd if=/dev/urandom of=/root/data bs=1M count=4 conv=fsync status=none");
    wait_until("it is announced", || home.count_events(vm.id(), "diskFull") == 1);
    assert_eq!(socket.post::<Status>("/pause", &json!({})).state, State::Paused);
    socket.post::<Status>("/resume", &json!({}));
    home.refuses("POST", "/v1/vms", json!({ "snapshotId": snapshot }), "NO_SPACE");
    for verb in ["fork", "snapshot"] {
        home.refuses("POST", &format!("/v1/vms/{}/{verb}", vm.id()), json!({}), "NO_SPACE");
    }
    let rollback = format!("/v1/vms/{}/rollback", vm.id());
    home.refuses("POST", &rollback, json!({ "snapshotId": snapshot }), "NO_SPACE");

    disk.make_room();
    write.finish().ok();
    wait_until("that is announced", || home.count_events(vm.id(), "diskFreed") == 1);
    vm.note("after");
    assert_eq!((vm.notes()[1].as_str(), socket.status().counters["block.failures"]), ("before after", 0));

    // New work is refused while there is still room to suspend what runs.
    vm.sh("ramet-guest load fill 48M");
    disk.fill(76 * MIB);
    home.refuses("POST", "/v1/vms", json!({ "snapshotId": snapshot }), "NO_SPACE");
    vm.go_through(&["suspend"]);
}

#[test]
#[ignore = "slow"]
fn kill_delete_and_revoke_work_after_records_have_used_up_all_the_room_that_they_may() {
    let disk = SmallDisk::new("400m");
    let home = &disk.home;
    let running = home.boot(&[]);
    let snapshot = running.snapshot();
    let [asleep, old] = running.forks();
    [&asleep, &old].iter().for_each(|vm| vm.go_through(&["suspend"]));
    let token = home.ramet(&["token", "create", "--vm", running.id()]).ok();
    let pid = running.inspect().pid.unwrap();

    let store =
        |number| home.api("PUT", &format!("/v1/secrets/S{number}"), json!({"value": "x".repeat(16_000)}));
    let refusal = (0..3000).find_map(|number| {
        // Whatever the daemon leaves free is taken at once.
        if number % 16 == 0 {
            disk.fill(0);
        }
        Some(store(number)).filter(|(status, _)| *status != 200)
    });
    assert_eq!(refusal.unwrap().1["code"], "NO_SPACE");
    // A daemon starts there too.
    host::kill(home.daemon_pid());

    let urgent: [&[&str]; 5] = [
        &["token", "revoke", &token],
        &["vm", "kill", running.id()],
        &["vm", "kill", asleep.id()],
        &["vm", "delete", old.id()],
        &["snapshot", "delete", &snapshot],
    ];
    for command in urgent {
        disk.fill(0);
        home.ramet(command).ok();
    }
    assert!(!host::is_alive(pid));
    assert_eq!(
        [&running, &asleep, &old].map(|vm| home.state(vm.id())),
        ["stopped", "stopped", "VM_NOT_FOUND"]
    );
    assert_eq!([&running, &asleep].map(|vm| home.count_events(vm.id(), "killed")), [1, 1]);

    disk.make_room();
    wait_until("records are taken again", || store(3000).0 == 200);
    running.go_through(&["start"]);
}
