//! The file routes.

use std::collections::BTreeSet;
use std::process::Command;

use ramet_tests::{Job, text};
use serde_json::{Value, json};

use crate::support::{home, small, vm_from};

#[test]
fn files_are_made_read_listed_described_and_removed() {
    let vm = vm_from(small());
    let route = |verb: &str, path: &str| format!("/v1/vms/{}/{verb}/%2Fsrv%2Fa%20b{path}", vm.id());
    let file = "%2F-100%25%20%C3%A9";
    home().refuses("POST", &route("mkdir", ""), json!({}), "NOT_FOUND");
    home().call("POST", &route("mkdir", "%2Finner"), json!({ "recursive": true }));
    home().call("PUT", &route("files", file), json!({ "content": "text", "mode": "600", "owner": "12:0" }));
    assert_eq!(vm.sh("cat '/srv/a b/-100% é'"), "text");
    assert_eq!(home().get(&route("files", file))["content"], "text");
    let entries = json!([{ "name": "-100% é", "kind": "file" }, { "name": "inner", "kind": "directory" }]);
    assert_eq!(home().get(&route("files", ""))["files"], entries);
    let status = home().get(&route("stat", file));
    let found = ["size", "isFile", "permissions", "owner", "group"].map(|field| &status[field]);
    assert_eq!(json!(found), json!([4, true, "600", "12", "root"]));

    let as_user = |user, method| {
        home()
            .api_with(method, &route("files", file), &[("X-Freestyle-Vm-Linux-User-Id", user)], Value::Null)
            .0
    };
    assert_eq!([as_user("12", "GET"), as_user("13", "GET"), as_user("13", "DELETE")], [200, 403, 403]);

    home().refuses("DELETE", &route("files", ""), Value::Null, "BAD_REQUEST");
    home().call("DELETE", &route("files", file), Value::Null);
    home().refuses("GET", &route("stat", file), Value::Null, "NOT_FOUND");
    home().call("DELETE", &route("files", "?recursive=true"), Value::Null);
    assert_eq!(vm.sh("ls /srv"), "");
}

#[test]
fn a_watch_reports_changes_in_directories_that_are_made_after_it() {
    let vm = vm_from(small());
    vm.sh("mkdir /watched");
    let socket = home().path().join("ramet.sock");
    let url = format!("http://ramet/v1/vms/{}/watch-files", vm.id());
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--no-buffer", "--unix-socket", text(&socket), &url]);
    let mut watch = Job::start(curl.args([
        "--header",
        "Content-Type: application/json",
        "--data",
        r#"{"path":"/watched"}"#,
    ]));
    let _changes = vm.begin_sh("cd /watched; while :; do mkdir d; sleep 0.3; echo >d/f; rm -r d; done");
    let mut seen = BTreeSet::new();
    for line in (0..100).map(|_| watch.line()).filter(|line| !line.is_empty()) {
        let change: Value = serde_json::from_str(&line).unwrap();
        if change["filename"] == "/watched/d/f" {
            seen.insert(change["eventType"].as_str().unwrap().to_owned());
        }
        if seen.len() == 3 {
            break;
        }
    }
    assert_eq!(Vec::from_iter(seen), ["create", "modify", "remove"]);
}
