//! A VM or a snapshot that asked for it is rebuilt from its spec on its next use.

use std::{fs, thread};

use ramet_tests::{Home, Vm, host, text, wait_until};

const SPEC: &str = r#"
image = "default"
memory = "128M"
disk = "64M"
setup = ["echo built >/root/notes"]
"#;

fn notes(vm: &Vm) -> String {
    vm.sh("cat /root/notes")
}

#[test]
fn a_deleted_or_evicted_vm_or_snapshot_is_rebuilt_under_its_id() {
    let home = Home::fresh().without_seal_checks();
    let scratch = host::scratch();
    let spec = scratch.path().join("spec.toml");
    fs::write(&spec, SPEC).unwrap();
    let vm = home.create(&["--spec", text(&spec), "--recreate", "--name", "phoenix", "--label", "team=a"]);
    let plain = home.create(&["--spec", text(&spec)]);
    let snapshot = home.ramet(&["snapshot", "create", "--spec", text(&spec), "--recreate"]).ok();
    fs::remove_file(spec).unwrap();

    vm.sh("echo changed >>/root/notes");
    vm.go_through(&["delete"]);
    plain.go_through(&["delete"]);
    assert!(home.list().is_empty());
    plain.attempt("exec", &["true"]).fails(125, "deleted");
    thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| assert_eq!(home.sh(vm.id(), "cat /root/notes"), "built"))));
    });
    assert_eq!(home.count_events(vm.id(), "recreated"), 1);
    let again = vm.inspect();
    assert_eq!((again.name.unwrap().as_str(), again.labels["team"].as_str()), ("phoenix", "a"));

    home.ramet(&["snapshot", "delete", &snapshot]).ok();
    let child = home.create(&["--snapshot", &snapshot]);
    assert_eq!(
        (notes(&child), child.inspect().snapshot_id.unwrap().to_string()),
        ("built".into(), snapshot.clone())
    );
    drop(child);

    // This takes the cached layers too, so the spec has to be built again.
    vm.sh("echo changed >>/root/notes");
    vm.go_through(&["suspend"]);
    let without_layers = home.status().data_bytes - home.layer_bytes();
    home.restart_an_hour_later(&format!("storageBudget = {}", without_layers + (512 << 10)));
    wait_until("everything is evicted", || home.stored_files().is_empty());
    assert_eq!([home.count_events(vm.id(), "evicted"), home.count_events(&snapshot, "evicted")], [1, 1]);
    home.ramet(&["shutdown"]).ok();
    home.configure("");
    assert_eq!(home.sh("phoenix", "cat /root/notes"), "built");
    assert_eq!(home.list()[0].id.as_str(), vm.id());
    assert_eq!(notes(&home.create(&["--snapshot", &snapshot])), "built");

    vm.attempt("delete", &["--forget"]).ok();
    vm.attempt("exec", &["true"]).fails(125, "deleted");
}
