//! OCI images, from a registry and from archives.

use std::fs::{self, File};

use ramet_protocol::api::Image as Listed;
use ramet_tests::web::get;
use ramet_tests::{Ended, Vm, host, text, wait_until};
use serde_json::json;

use crate::support::image::{Image, Layer};
use crate::support::{REGISTRY, busybox, home, sh_as};

const PATH: &str = "/opt/tools:/bin";
/// `cap_net_raw`, permitted and effective.
const CAPABILITY: [u8; 20] = [1, 0, 0, 2, 0, 0x20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

fn boot(image: &str, options: &[&str]) -> Vm<'static> {
    home().boot(&[&["--image", image], options].concat())
}

/// The label gives each test an image with an id of its own, so that none is spared its unpacking.
fn layered(compression: &str) -> Image {
    let first = Layer::base()
        .file("data/gone", 0o644, "gone")
        .file("data/tree/gone", 0o644, "gone")
        .file("data/opaque/gone", 0o644, "gone")
        .file("data/changed", 0o644, "old")
        .file("data/first-name", 0o644, "linked")
        .file("data/retyped/gone", 0o644, "gone")
        .attribute("security.capability", &CAPABILITY)
        .file("opt/capable/grep", 0o755, fs::read(busybox()).unwrap())
        .file("opt/tools/greet", 0o4755, "#!/bin/sh\necho \"$GREETING\"");
    let second = Layer::new()
        .file("data/.wh.gone", 0, "")
        .file("data/.wh.tree", 0, "")
        .file("data/opaque/early", 0o644, "")
        .file("data/opaque/.wh..wh..opq", 0, "")
        .file("data/opaque/late", 0o644, "")
        .hard_link("data/second-name", "data/first-name")
        .symlink("data/retyped", "changed")
        .owner(70_000, 80_000)
        .file("data/changed", 0o604, "new")
        .owner(1234, 2345)
        .directory("srv/a b", 0o2775);
    let env = [&format!("PATH={PATH}"), "GREETING=it's \"$HOME\" = here"];
    let config =
        json!({ "Env": env, "User": "app", "WorkingDir": "/srv/a b", "Labels": { "made": compression } });
    Image::new().layer(first).compressed(compression, second).configured(config)
}

#[track_caller]
fn check_layered(vm: &Vm) {
    let script = "id; pwd; echo $PATH; greet; /opt/capable/grep CapEff /proc/self/status
        stat -c '%a %u:%g' . /opt/tools/greet /data/changed /tmp
        cd /data; echo $(find . | sort); cat retyped; echo; stat -c '%h %i' first-name second-name | uniq | cut -c1";
    let expected = [
        "uid=1234(app) gid=2345(app) groups=2345(app),3456(extra)",
        "/srv/a b",
        PATH,
        "it's \"$HOME\" = here",
        "CapEff:\t0000000000002000",
        "2775 1234:2345",
        "4755 0:0",
        "604 70000:80000",
        "1777 0:0",
        ". ./changed ./first-name ./opaque ./opaque/early ./opaque/late ./retyped ./second-name",
        "new",
        "2",
    ];
    let found = vm.sh(script).replace(":/run/ramet/bin", "");
    assert_eq!(found.lines().collect::<Vec<_>>(), expected);
}

fn is_listed(name: &str) -> bool {
    home().json::<Vec<Listed>>(&["image", "list"]).iter().any(|image| image.name.contains(name))
}

/// Lines of progress may come before the error.
#[track_caller]
fn assert_refused(ended: &Ended, cause: &str) {
    ended.exits(1);
    assert!(ended.stderr.lines().last().unwrap().contains(cause), "no {cause:?} in: {}", ended.stderr);
}

#[test]
fn an_image_from_the_registry_has_its_files_owners_and_environment_even_after_a_stop() {
    let reference = REGISTRY.push(&layered("zstd"), "team/layered:1");
    let vm = boot(&reference, &[]);
    check_layered(&vm);
    home().ramet(&["image", "delete", &reference]).ok();
    assert!(!is_listed("team/layered"));

    vm.go_through(&["stop", "start"]);
    check_layered(&vm);
    for user in ["root", "4321"] {
        assert!(sh_as(&vm, user, "echo $PATH").ok().starts_with(PATH));
    }
}

#[test]
fn the_same_image_runs_alike_from_a_docker_archive_and_an_oci_archive() {
    let image = layered("gzip");
    let docker = image.docker_archive("saved:1");
    let oci = image.oci_archive();
    for arguments in [&[text(&docker)][..], &[text(&oci), "--name", "saved:1"]] {
        let name = home().ramet(&[&["image", "import"], arguments].concat()).ok();
        assert!(name.ends_with("saved:1"), "{name}");
        check_layered(&boot("saved:1", &[]));
        home().ramet(&["image", "delete", "saved:1"]).ok();
    }
}

#[test]
fn an_image_with_no_shell_or_init_runs_the_program_of_this_platform() {
    let only_program = Layer::new().file("env", 0o755, fs::read(busybox()).unwrap());
    let configs =
        ["arm64", "amd64", "s390x"].map(|name| (name, json!({ "Env": [format!("BUILT_FOR={name}")] })));
    let vm = boot(&REGISTRY.push(&Image::new().layer(only_program).for_platforms(&configs), "bare"), &[]);
    assert!(vm.attempt("exec", &["--", "/env"]).ok().lines().any(|line| line == "BUILT_FOR=amd64"));
    let script = vm.attempt("exec", &["true"]);
    assert!(!script.status.success() && script.stderr.contains("sh"), "{}", script.stderr);
    assert_eq!(home().apply(vm.id(), "stop")["forced"], false);
}

#[test]
fn the_entry_point_starts_as_a_service_unless_it_is_turned_off() {
    let serve = "cat /proc/sys/kernel/random/uuid >/tmp/start; echo \"$0 $(id -un) $PWD $WORD\" >index.html; echo serving; exec httpd -f -p 8080";
    let config = json!({
        "Entrypoint": ["sh", "-c", serve], "Cmd": ["argument"],
        "Env": ["WORD=image"], "User": "app", "WorkingDir": "/home/app",
    });
    let reference = REGISTRY.push(&Image::new().layer(Layer::base()).configured(config), "served");
    let vm = boot(&reference, &["--publish", "8080", "--env", "WORD=given"]);
    let check = || {
        vm.sh("until nc 127.0.0.1 8080 </dev/null; do sleep 0.2; done");
        assert_eq!(get(vm.host_port(8080)), "argument app /home/app given");
        vm.sh("cat /tmp/start")
    };
    let first = check();
    wait_until("its output is in the log", || vm.attempt("logs", &[]).ok().contains("serving"));
    assert_eq!(vm.fork().sh("pidof httpd >&2; cat /tmp/start"), first);
    vm.sh(&format!("killall -9 httpd; while grep -q {first} /tmp/start; do sleep 0.1; done"));
    assert_ne!(check(), first);

    let quiet = boot(&reference, &["--no-entrypoint"]);
    assert_eq!(quiet.sh("sleep 1; ls /tmp /home/app"), "/home/app:\n\n/tmp:");
}

#[test]
fn a_layer_with_a_wrong_digest_is_refused() {
    let image =
        Image::new().layer(Layer::new().file("file", 0o644, host::random_bytes(5000))).configured(json!({}));
    let reference = REGISTRY.push(&image, "damaged");
    let digest = image.layers[0]["digest"].as_str().unwrap();
    // The time in gzip's header, so that nothing but the digest can tell.
    for blob in [REGISTRY.blob(digest), image.layout().join("blobs").join(digest.replace(':', "/"))] {
        host::flip_bit(&File::options().read(true).write(true).open(blob).unwrap(), 4);
    }
    assert_refused(&home().ramet(&["image", "pull", &reference]), "digest");
    assert_refused(
        &home().ramet(&["image", "import", text(&image.oci_archive()), "--name", "damaged"]),
        "digest",
    );
    assert!(!is_listed("damaged"));
}

#[test]
fn a_path_that_leaves_the_root_is_refused() {
    let layers = [Layer::new().file("a/../../outside", 0o644, ""), Layer::new().hard_link("a", "../outside")];
    for layer in layers {
        let image = Image::new().layer(layer).configured(json!({}));
        let import = home().ramet(&["image", "import", text(&image.oci_archive()), "--name", "leaving"]);
        assert_refused(&import, "../outside");
    }
    assert!(!is_listed("leaving"));
}

#[test]
fn a_missing_image_or_password_is_named() {
    let image = Image::new().layer(Layer::new().file("guarded", 0o644, "")).configured(json!({}));
    let reference = REGISTRY.push(&image, "guarded:1");
    assert_refused(
        &home().ramet(&["vm", "create", "--image", &reference.replace("guarded:1", "guarded:2")]),
        "guarded:2",
    );

    let registry = format!("localhost:{}", REGISTRY.port);
    let unknown = format!("{registry}/guarded:1");
    assert_refused(&home().ramet(&["image", "pull", &unknown]), "credentials");
    let credentials = json!({ "registry": registry, "username": "tester", "password": "registry-password" });
    home().call("POST", "/v1/images/pull", json!({ "reference": unknown, "dockerCredentials": credentials }));
    assert!(is_listed(&unknown));
}
