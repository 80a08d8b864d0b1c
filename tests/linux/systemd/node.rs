//! A spec with a repository and a service: built once, and answering from then on.

use ramet_tests::host;
use ramet_tests::web::get;
use serde_json::{Value, json};

use crate::support::build::SpecFile;
use crate::support::server::Server;
use crate::support::{debian, debian_home, fixture};

/// Each answers with `$WORD`, its user and a word that it chose as it started.
const IN_SHELL: &str = r#"
    echo "$WORD $(id -un) $(cat /proc/sys/kernel/random/uuid)" >index.html
    exec busybox httpd -f -p 3000"#;
const IN_NODE: &str = r#"
    const page = `${process.env.WORD} ${require("os").userInfo().username} ${Math.random()}`;
    require("http").createServer((_, reply) => reply.end(page)).listen(3000);"#;

fn check_built_once(mut spec: Value, interpreter: &str, program: &str) {
    let git = Server::start();
    let commit = git.commit("app", "server", program);
    spec["users"] = json!([{ "name": "web" }]);
    spec["repos"] = json!([{ "repo": git.url("app"), "path": "/srv/app", "owner": "web" }]);
    spec["services"] = json!([{
        "name": "web", "exec": [format!("{interpreter} server")], "readyPort": 3000,
        "user": "web", "workdir": "/srv/app", "env": { "WORD": "first" },
    }]);
    let create = |spec: &Value| {
        let built = SpecFile::json(debian_home(), spec).create(&["--publish", "3000"]);
        (built.layers(), get(built.vm.host_port(3000)), built.vm)
    };
    let (told, page, vm) = create(&spec);
    assert!(
        told == "building building building building" && page.starts_with("first web "),
        "{told}: {page}"
    );
    let script = "cd /srv/app; git rev-parse HEAD; git branch --show-current";
    assert_eq!(vm.attempt("exec", &["--user", "web", script]).ok(), format!("{commit}\nmain"));
    drop(vm);

    git.set_down(true);
    let (told, same_page, _) = create(&spec);
    assert_eq!((told.as_str(), same_page), ("cached cached cached cached", page));

    spec["services"][0]["env"]["WORD"] = "second".into();
    let (told, page, _) = create(&spec);
    assert!(told == "cached cached cached building" && page.starts_with("second web "), "{told}: {page}");
}

#[test]
fn a_spec_with_a_repository_and_a_service_builds_once() {
    check_built_once(json!({ "snapshotId": debian(), "apt": ["greeter"] }), "sh", IN_SHELL);
}

#[test]
#[ignore = "installs Node.js in a guest"]
fn a_spec_with_a_repository_and_a_node_service_builds_once() {
    let apt = Server::start();
    host::tree(&fixture("node")).iter().for_each(|package| apt.offer(package));
    // The real one is hundreds of packages, which would take an emulated guest hours.
    apt.offer_script("npm", "nodejs", "exit 1");
    let base = debian_home().create(&["--snapshot", debian(), "--allow", &apt.in_guest()]);
    base.sh(&apt.as_only_source());
    check_built_once(json!({ "snapshotId": base.snapshot(), "with": ["node"] }), "node", IN_NODE);
}
