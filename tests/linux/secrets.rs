//! Secrets and a repository's password, and where they must not end up.

use std::process::Command;

use ramet_tests::{Home, Job, host, text};
use serde_json::{Value, json};

use crate::support::build::SpecFile;
use crate::support::server::{PASSWORD, Server, USER};
use crate::support::{base64, own_home};

const SECRET: &str = "secret-7d793037a0 'with' $pecials";
const CODE: &str = "code-that-a-layer-holds";

#[test]
fn commands_get_secrets_and_no_layer_log_or_reply_holds_one() {
    let git = Server::start();
    let home = own_home("");
    git.commit("private/app", "code", CODE);
    let set = |name, value: &str| home.start(&["secret", "set", name]).feed(value.into()).finish().ok();
    set("API_KEY", SECRET);
    set("GIT_TOKEN", "wrong");
    let url = git.url("private/app");
    let repos = json!([
        { "repo": url, "path": "/app", "secret": "GIT_TOKEN", "username": USER },
        { "repo": url.replace("://", &format!("://{USER}:{PASSWORD}@")), "path": "/again" },
    ]);
    let spec =
        json!({ "image": "default", "memory": "128M", "disk": "64M", "repos": repos, "setup": ["env"] });
    let file = SpecFile::json(&home, &spec);
    let refused = file.attempt(&[]);
    refused.exits(1);
    file.attempt(&["--secret", "UNSET"]).fails(1, "UNSET");

    set("GIT_TOKEN", PASSWORD);
    let built = file.create(&["--secret", "API_KEY", "--recreate"]);
    let vm = built.vm;
    assert_eq!(vm.sh("cat /app/code /again/code"), CODE.repeat(2));
    assert_eq!(vm.sh("echo \"$API_KEY\"; echo ${GIT_TOKEN-unset}"), format!("{SECRET}\nunset"));
    let routes = ["secrets", "vms", "vms/snapshots", "events/history", &format!("vms/{}/commands", vm.id())];
    let replies: Vec<Value> = routes.iter().map(|route| home.get(&format!("/v1/{route}"))).collect();
    let shown = format!("{} {} {replies:?} {}", refused.stderr, built.output, vm.attempt("logs", &[]).ok());
    assert!(!shown.contains("secret-7d79") && !shown.contains(PASSWORD), "{shown}");
    set("API_KEY", "rotated");
    assert_eq!(vm.fork().sh("echo $API_KEY"), "rotated");
    set("API_KEY", SECRET);
    drop(vm);

    home.ramet(&["shutdown"]).ok();
    let holders = files_with(&home, &[CODE, SECRET, PASSWORD, &base64(&format!("{USER}:{PASSWORD}"))]);
    assert!(holders[0].iter().any(|path| path.contains("/snapshots/")), "{holders:?}");
    assert!(holders[1..].concat().iter().all(|path| path.contains("ramet.db")), "{holders:?}");
}

/// For each text, the files of the data directory that hold it, an emulated host's among them.
fn files_with(home: &Home, texts: &[&str]) -> Vec<Vec<String>> {
    let disk = home.path().join("emulated/disk.ext4");
    let copy = host::scratch();
    if disk.exists() {
        let mut debugfs = Command::new("debugfs");
        debugfs.env("PATH", "/usr/sbin:/sbin:/usr/bin").current_dir(&copy);
        Job::run(debugfs.args(["-R", "rdump / ."]).arg(disk)).ok();
    }
    let search = |wanted: &&str| {
        let mut grep = Command::new("grep");
        grep.args(["-rlaF", "--exclude=disk.ext4", wanted, text(home.path()), text(copy.path())]);
        Job::run(&mut grep).text().lines().map(str::to_owned).collect()
    };
    texts.iter().map(search).collect()
}
