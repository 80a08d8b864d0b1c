//! Growing a disk through `ramet-vmm` alone.

use ramet_protocol::size::MIB;
use ramet_protocol::vmm::{Forked, Saved, Status, client};
use ramet_tests::{Vmm, host, wait_until};
use serde_json::json;

/// Tells the disk's size in MiB, the CPUs, and the word in the last sector of 100 MiB, which it
/// writes and flushes on growing to that size.
const WATCHER: &str = "mount -t sysfs sys /sys; while :; do \
    size=$(($(cat /sys/block/vda/size) / 2048)); \
    [ $last-$size = 64-100 ] && echo mark | dd of=/dev/vda seek=204799 conv=sync,fsync status=none; \
    last=$size; \
    echo sees $size $(nproc) $(dd if=/dev/vda skip=204799 count=1 iflag=direct 2>/dev/null | head -c 4).; \
    sleep 0.2; done";

fn grow(vmm: &Vmm, size: &str) -> Result<u64, String> {
    let status = client::put::<Status>(&vmm.socket.0, "/disk", &json!({ "size": size }));
    status.map(|status| status.disk_bytes / MIB).map_err(|error| error.to_string())
}

#[track_caller]
fn sees(vmm: &Vmm, what: &str) {
    let before = vmm.socket.console().len();
    let line = format!("sees {what}.");
    wait_until(&line, || vmm.socket.console()[before..].contains(&line));
}

#[test]
fn a_disk_grows_under_its_guest_and_stays_grown_through_fork_snapshot_suspend_and_kill() {
    let scratch = host::scratch();
    let parent = Vmm::start(scratch.path(), "parent");
    let child = Vmm::planned(scratch.path(), "child");
    parent.socket.post::<Status>("/boot", &Vmm::machine(WATCHER));
    sees(&parent, "64 1 ");
    for (size, cause) in [("32M", "cannot shrink"), ("70000001", "4 KiB"), ("2T", "at most")] {
        assert!(grow(&parent, size).unwrap_err().contains(cause), "{size}");
    }
    assert_eq!([grow(&parent, "100M"), grow(&parent, "100M")], [Ok(100), Ok(100)]);
    sees(&parent, "100 1 mark");

    let snapshot = scratch.path().join("snapshot");
    parent.socket.post::<Saved>("/snapshot", &json!({ "path": snapshot }));
    parent.socket.post::<Forked>("/fork", &json!({ "children": [child.as_child()] }));
    assert_eq!(grow(&child, "110M"), Ok(110));
    sees(&child, "110 1 mark");
    let restored = Vmm::start(scratch.path(), "restored");
    restored.socket.post::<Status>("/restore", &json!({ "snapshot": snapshot }));
    sees(&restored, "100 1 mark");
    drop((child, restored));

    // The guest learns of this only after its resume.
    parent.socket.post::<Status>("/pause", &json!({}));
    assert_eq!(grow(&parent, "120M"), Ok(120));
    parent.socket.post::<Saved>("/suspend", &json!({}));
    let resumed = Vmm::start(scratch.path(), "parent");
    resumed.socket.post::<Status>("/restore", &json!({}));
    sees(&resumed, "120 1 mark");

    let pid = resumed.socket.status().pid;
    assert_eq!(grow(&resumed, "130M"), Ok(130));
    host::kill(pid);
    let booted = Vmm::start(scratch.path(), "parent");
    booted.socket.refuses("/boot", json!({ "diskSize": "120M" }), 400, "at least 130");
    let status: Status =
        booted.socket.post("/boot", &json!({ "cpus": 2, "memory": "96M", "diskSize": "140M" }));
    assert_eq!(status.memory_bytes, 96 * MIB);
    sees(&booted, "140 2 mark");
}
