//! `ramet vm cp`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use ramet_tests::{Job, MIB, host, shared, text, wait_until};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn odd_file_names_round_trip() {
    let vm = shared().vm();
    let scratch = host::scratch();
    let back = scratch.path().join("back");
    fs::create_dir(&back).unwrap();
    for name in ["two words", "it's \"$(quoted)\"", "100%25 %2F?a=b#c+", "žluťoučký 猫", "-rf", "new\nline"]
    {
        fs::write(scratch.path().join(name), name).unwrap();
        let inside = format!("/root/{name}");
        let copy = |from: &str, to: &str| {
            Job::run(shared().command("ramet").current_dir(&scratch).args(["vm", "cp", "--", from, to])).ok()
        };
        copy(name, &vm.path(&inside));
        assert_eq!(vm.attempt("exec", &["--", "cat", &inside]).ok(), name);
        copy(&vm.path(&inside), "back");
        assert_eq!(fs::read_to_string(back.join(name)).unwrap(), name);
    }
}

#[test]
fn a_directory_round_trips_with_its_bytes_modes_and_links() {
    let vm = shared().vm();
    let scratch = host::scratch();
    let bytes = host::random_bytes(MIB + 1);
    let tree = scratch.path().join("tree");
    let back = scratch.path().join("back");
    fs::create_dir_all(tree.join("empty")).unwrap();
    fs::write(tree.join("data"), &bytes).unwrap();
    fs::set_permissions(tree.join("data"), Permissions::from_mode(0o751)).unwrap();
    symlink("data", tree.join("link")).unwrap();

    shared().ramet(&["vm", "cp", text(&tree), &vm.path("/root")]).ok();
    assert_eq!(vm.sh("cd /root/tree; stat -c %a data; readlink link"), "751\ndata");
    shared().ramet(&["vm", "cp", &vm.path("/root/tree"), text(&back)]).ok();
    assert!(fs::read(back.join("data")).unwrap() == bytes);
    assert_eq!(fs::metadata(back.join("data")).unwrap().permissions().mode() & 0o7777, 0o751);
    assert_eq!(fs::read_link(back.join("link")).unwrap(), Path::new("data"));
    assert!(back.join("empty").is_dir());
}

#[test]
fn an_interrupted_copy_leaves_the_old_file_whole_in_either_direction() {
    let vm = shared().create(&["--memory", "128M"]);
    let scratch = host::scratch();
    let huge = scratch.path().join("huge");
    let old = scratch.path().join("old");
    // Too large to be copied before the interrupt. Holes would not be sent, and allocated zeros are.
    fallocate(fs::File::create(&huge).unwrap(), FallocateFlags::empty(), 0, 1 << 30).unwrap();
    fs::write(&old, "old").unwrap();
    vm.sh("mkdir /root/in; echo old >/root/in/old; fallocate -l 6G /root/huge");

    let socket = vm.socket();
    let interrupt = |from: &str, to: &str, counter: &str| {
        let before = socket.status().counters[counter];
        let copy = shared().start(&["vm", "cp", from, to]);
        wait_until("the copy is under way", || socket.status().counters[counter] > before + 2 * MIB);
        copy.signal(Signal::INT);
        assert!(!copy.finish().status.success());
    };
    interrupt(text(&huge), &vm.path("/root/in/old"), "vsock.bytesToGuest");
    interrupt(&vm.path("/root/huge"), text(&old), "vsock.bytesFromGuest");

    assert_eq!(vm.sh("cat /root/in/old; ls -A /root/in"), "old\nold");
    assert_eq!(fs::read_to_string(&old).unwrap(), "old");
    assert_eq!(host::tree(scratch.path()), [huge, old]);
}

#[test]
fn copying_a_missing_file_names_it_and_makes_nothing() {
    let vm = shared().vm();
    let scratch = host::scratch();
    let absent = scratch.path().join("absent");
    shared().ramet(&["vm", "cp", &vm.path("/no/such"), text(&absent)]).fails(1, "/no/such");
    shared().ramet(&["vm", "cp", text(&absent), &vm.path("/root")]).fails(1, "absent");
    assert!(!absent.exists());
}

#[test]
fn a_file_of_holes_that_is_larger_than_the_disk_round_trips() {
    let vm = shared().vm();
    let scratch = host::scratch();
    let holes = scratch.path().join("holes");
    let back = scratch.path().join("back");
    fs::File::create(&holes).unwrap().write_all_at(b"end", 100 << 30).unwrap();
    shared().ramet(&["vm", "cp", text(&holes), &vm.path("/root")]).ok();
    assert_eq!(vm.sh("tail -c 3 /root/holes"), "end");
    shared().ramet(&["vm", "cp", &vm.path("/root/holes"), text(&back)]).ok();
    let copied = back.metadata().unwrap();
    assert!(copied.len() == (100 << 30) + 3 && copied.blocks() * 512 < MIB);
}

#[test]
fn a_relative_path_and_a_tilde_lead_where_they_do_in_a_command() {
    let home = shared();
    let vm = shared().vm();
    let scratch = host::scratch();
    let file = scratch.path().join("file");
    fs::write(&file, "copied ").unwrap();
    for path in ["one", "~/two"] {
        home.ramet(&["vm", "cp", text(&file), &vm.path(path)]).ok();
    }
    for path in [".%2Fthree", "~/four", "tmp/five"] {
        home.call("PUT", &format!("/v1/vms/{}/files/{path}", vm.id()), json!({"content": "put "}));
    }
    assert_eq!(vm.sh("cat one ~/two three ~/four /tmp/five"), "copied copied put put put");
    home.ramet(&["vm", "cp", &vm.path("three"), text(&file)]).ok();
    assert_eq!(fs::read_to_string(&file).unwrap(), "put ");
}
