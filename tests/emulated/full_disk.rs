//! The real disk under an emulated host fills up.

use ramet_tests::{SmallDisk, wait_until};
use serde_json::json;

use super::serve;

#[test]
fn a_guests_write_waits_for_room_on_the_real_disk_and_a_delete_does_not() {
    let disk = SmallDisk::new("800m").without_seal_checks();
    let home = &disk.home;
    let _daemon = serve(home);
    let vm = home.boot(&[]);
    let other = vm.fork();
    vm.note("before");

    disk.fill(0);
    wait_until("the daemon knows", || home.get("/metrics").as_str().unwrap().contains("\nramet_disk_full 1"));
    let write = vm.begin_sh("dd if=/dev/urandom of=/root/data bs=1M count=4 conv=fsync status=none");
    wait_until("it is announced", || home.count_events(vm.id(), "diskFull") == 1);
    home.refuses("POST", "/v1/vms", json!({}), "NO_SPACE");
    drop(other);

    disk.make_room();
    write.finish().ok();
    vm.note("after");
    vm.go_through(&["suspend"]);
    assert_eq!(vm.notes(), ["before after"; 2]);
}
