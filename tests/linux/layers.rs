//! The cache of a spec's layers, on the small image.

use ramet_tests::Vm;
use serde_json::{Value, json};

use crate::support::build::{SpecFile, UNIQUE, layers};
use crate::support::{assert_no_vm_named, base64, home, small};

/// Each step leaves a word in `/words`. No two tests use the same `marks`.
fn steps(marks: &[&str]) -> Value {
    let setup: Vec<_> =
        marks.iter().map(|mark| format!("{UNIQUE} >>/words; echo {mark} is' 'built")).collect();
    json!({ "snapshotId": small(), "setup": setup })
}

#[track_caller]
fn words(vm: &Vm) -> Vec<String> {
    vm.sh("cat /words").lines().map(str::to_owned).collect()
}

#[test]
fn a_change_rebuilds_its_layer_and_those_after_it_and_no_cache_rebuilds_all() {
    let create = |marks, options| {
        let built = SpecFile::json(home(), &steps(marks)).create(options);
        (built.layers(), words(&built.vm), built.output)
    };
    let (told, first, output) = create(&["a", "b", "c"], &[]);
    assert_eq!(told, "building building building");
    assert!(output.contains("b is built"), "{output}");

    let (told, again, output) = create(&["a", "b", "c"], &[]);
    assert_eq!((told.as_str(), &again), ("cached cached cached", &first));
    assert!(!output.contains("is built"), "{output}");

    let (told, changed, _) = create(&["a", "other", "c"], &[]);
    assert_eq!(told, "cached building building");
    assert!(changed[0] == first[0] && changed[1] != first[1] && changed[2] != first[2]);

    let (told, forced, _) = create(&["a"], &["--no-cache"]);
    assert_eq!(told, "building");
    assert_ne!(forced[0], first[0]);
    assert_eq!(create(&["a"], &[]).1, forced);
}

#[test]
fn identical_builds_at_once_run_once() {
    let mut spec = steps(&["shared"]);
    spec["setup"].as_array_mut().unwrap().insert(0, "sleep 3".into());
    let file = SpecFile::json(home(), &spec);
    let built = [(); 3].map(|()| file.begin(&[])).map(|create| file.finish(create));
    let told = built.each_ref().map(|built| built.layers()).join(" ");
    assert_eq!(told.matches("building").count(), 2, "{told}");
    let [first, second, third] = built.each_ref().map(|built| words(&built.vm));
    assert!(first == second && second == third);
}

#[test]
fn a_failed_step_shows_its_command_and_output_and_is_not_cached() {
    let mut spec = steps(&["before a failure"]);
    spec["setup"].as_array_mut().unwrap().push("echo out of $((6 * 7)) >&2; exit 3".into());
    let file = SpecFile::json(home(), &spec);
    for told in ["building building", "cached building"] {
        let failed = file.attempt(&["--name", "failed"]);
        assert_eq!((failed.exits(1).as_str(), layers(&failed.stderr).as_str()), ("", told));
        assert!(failed.stderr.contains("out of 42") && failed.stderr.contains("exit 3"), "{}", failed.stderr);
    }
    let (status, reply) = home().api("POST", "/v1/vms", spec);
    let message = reply["message"].as_str().unwrap();
    assert!(status == 422 && message.contains("out of 42") && message.contains("exit 3"), "{status} {reply}");
    assert_no_vm_named(home(), "failed");
}

#[test]
fn files_environment_and_directory_arrive_as_written_even_from_a_windows_editor() {
    let spec = format!(
        r#"snapshotId = "{}"
workdir = "/srv/my app"
env = {{ ODD = "it's $HOME `x` %n" }}
setup = ['echo "$ODD" >seen']

[files."-a b.txt"]
content = """
one
two
"""

[files."/opt/deep/key"]
content = "{}"
encoding = "base64"
mode = "640"
owner = "12:34"
"#,
        small(),
        base64("\0\r\n")
    );
    let vm = SpecFile::named(home(), "spec.toml", &spec).create(&[]).vm;
    let found =
        vm.sh(r#"pwd; echo "$ODD"; cat seen ./-a*; stat -c '%a %u:%g' /opt/deep/key; xxd -p /opt/deep/key"#);
    assert_eq!(found, "/srv/my app\nit's $HOME `x` %n\nit's $HOME `x` %n\none\ntwo\n640 12:34\n000d0a");
    let windows = SpecFile::named(home(), "spec.toml", &format!("\u{feff}{}", spec.replace('\n', "\r\n")));
    assert!(!windows.create(&[]).layers().contains("building"));
}

#[test]
fn a_dockerfile_is_a_base_image() {
    let dockerfile = "FROM default\nENV WORD=set\nWORKDIR /app\nRUN echo $WORD >made";
    let spec = json!({ "baseImage": { "dockerfileContent": dockerfile }, "memory": "128M", "disk": "64M" });
    assert_eq!(
        SpecFile::json(home(), &spec).create(&[]).vm.sh("echo $PWD $WORD $(cat made)"),
        "/app set set"
    );
}

#[test]
fn a_size_is_the_same_however_it_is_spelled() {
    let told = [("1G", "128M"), ("1GiB", "128MiB"), ("1gb", "128mb")].map(|(disk, memory)| {
        let spec = json!({ "image": "default", "disk": disk, "memory": memory, "setup": ["true"] });
        let built = SpecFile::json(home(), &spec).create(&[]);
        let vm = built.vm.inspect();
        assert_eq!((vm.disk_bytes, vm.memory_bytes), (1 << 30, 128 << 20));
        built.layers()
    });
    assert_eq!(told, ["building", "cached", "cached"]);
}

#[test]
fn a_deleted_vm_that_asked_for_it_is_recreated_under_its_id() {
    let vm = SpecFile::json(home(), &steps(&["for a VM"])).create(&["--recreate", "--name", "phoenix"]).vm;
    let built = words(&vm);
    vm.sh("echo later >>/words");
    vm.go_through(&["delete"]);
    assert_no_vm_named(home(), "phoenix");
    assert_eq!(words(&vm), built);
    assert_eq!(home().get("/v1/vms/phoenix")["id"], vm.id());

    vm.attempt("delete", &["--forget"]).ok();
    vm.attempt("exec", &["true"]).fails(125, vm.id());
}

#[test]
fn a_deleted_snapshot_that_asked_for_it_is_recreated_under_its_id() {
    let file = SpecFile::json(home(), &steps(&["for a snapshot"]));
    let id = home().ramet(&["snapshot", "create", "--spec", file.path(), "--recreate"]).ok();
    let built = words(&home().create(&["--snapshot", &id]));
    home().ramet(&["snapshot", "delete", &id]).ok();
    let vm = home().create(&["--snapshot", &id]);
    assert_eq!(words(&vm), built);
    assert_eq!(vm.inspect().snapshot_id.unwrap().as_str(), id);
    home().ramet(&["snapshot", "verify", &id]).ok();
}
