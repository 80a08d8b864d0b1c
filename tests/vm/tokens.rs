//! What a scoped token can do in a real guest. The refusals that need none are tested in `control`.

use std::fs;
use std::io::Read;

use ramet_client::{Client, Endpoint, Remote, Request};
use ramet_tests::{Job, TIMEOUT, Vm, host, shared, text, wait_until};
use serde_json::{Value, json};

use crate::terminals::TerminalClient;

fn start(token: &str, args: &[&str]) -> Job {
    let mut command = shared().command("ramet");
    Job::start(command.env("RAMET_URL", shared().status().url).env("RAMET_API_KEY", token).args(args))
}

#[test]
fn a_token_has_its_users_rights_and_sees_no_other_users_commands() {
    let vm = shared().vm();
    vm.sh("echo ann:x:1000:1000::/home/ann:/bin/sh >> /etc/passwd; echo ann:x:1000: >> /etc/group");
    vm.sh("mkdir -p /home/ann; chown ann /home/ann; echo private > /root/note; chmod 700 /root");
    let roots = vm.attempt("exec", &["--detach", "echo private; sleep 900"]).ok();
    let mut roots_terminal = TerminalClient::of(vm.begin("terminal", &[]));
    roots_terminal.ask("echo I am $(id -un)", "I am root");
    let token = shared().ramet(&["token", "create", "--vm", vm.id(), "--user", "ann"]).ok();
    let run = |verb, args: &[&str]| start(&token, &[&["vm", verb, vm.id()], args].concat()).finish();

    assert_eq!(run("exec", &["id -un; id -Gn"]).ok(), "ann\nann");
    run("exec", &["--user", "root", "id"]).fails(125, "may not act as");
    run("terminal", &["--user", "root"]).fails(125, "may not act as");
    run("exec", &["--attach", &roots]).fails(125, "no command");
    run("fork", &[]).fails(1, "needs the API key");
    let listed = run("commands", &[]).ok();
    assert!(listed.contains("id -un") && listed.lines().count() == 2, "{listed}");
    TerminalClient::of(start(&token, &["vm", "terminal", vm.id()])).ask("echo I am $(id -un)", "I am ann");

    let bearer = format!("Bearer {token}");
    let status = |method, route: &str, body| {
        shared()
            .api_with(method, &format!("/v1/vms/{}/{route}", vm.id()), &[("Authorization", &bearer)], body)
            .0
    };
    assert_eq!(status("GET", &format!("commands/{roots}"), Value::Null), 404);
    assert_eq!(status("POST", &format!("commands/{roots}/signal"), json!({"signal": 9})), 404);
    assert_eq!(status("GET", "files/root/note", Value::Null), 403);
    assert_eq!(status("PUT", "files/etc/passwd", json!({"content": ""})), 403);
    assert_eq!(
        status("PUT", "files/tmp/given", json!({"content": "", "owner": "root", "mode": "4755"})),
        403
    );
    assert_eq!(status("PUT", "files/home/ann/own", json!({"content": "mine"})), 200);
    assert_eq!(vm.sh("stat -c %U /home/ann/own; test ! -e /tmp/given"), "ann");

    let scratch = host::scratch();
    let copy = |from| start(&token, &["vm", "cp", &vm.path(from), text(scratch.path())]).finish();
    copy("/root/note").fails(1, "denied");
    copy("/home/ann/own").ok();
    assert_eq!(fs::read_to_string(scratch.path().join("own")).unwrap(), "mine");
}

#[test]
fn a_token_wakes_its_vm_is_not_for_a_fork_and_loses_its_connections_when_revoked() {
    let vm = shared().vm();
    let token = shared().ramet(&["token", "create", "--vm", vm.id(), "--expires", "1d"]).ok();
    let child = vm.fork();
    start(&token, &["vm", "exec", child.id(), "true"]).finish().fails(125, "not for the VM");

    vm.go_through(&["suspend"]);
    let mut command = start(&token, &["vm", "exec", vm.id(), "echo running; sleep 900"]);
    assert_eq!(command.line(), "running");
    let mut terminal = TerminalClient::of(start(&token, &["vm", "terminal", vm.id()]));
    terminal.ask("echo $((6 * 7))", "42");

    shared().ramet(&["token", "revoke", &token]).ok();
    let mut local = shared().command("ramet");
    local.env("RAMET_API_KEY", &token).args(["vm", "exec", vm.id(), "true"]);
    for ended in [command.finish(), terminal.end(), Job::run(&mut local)] {
        ended.fails(125, "missing, wrong, expired or revoked");
    }
}

#[test]
fn a_user_can_neither_reach_the_agents_open_files_nor_stop_the_agent() {
    let vm = shared().vm();
    let token = shared().ramet(&["token", "create", "--vm", vm.id(), "--user", "nobody"]).ok();
    let bearer = format!("Bearer {token}");
    let get = |path| {
        shared().api_with(
            "GET",
            &format!("/v1/vms/{}/files/{path}", vm.id()),
            &[("Authorization", &bearer)],
            Value::Null,
        )
    };
    let (status, open) = get("proc/self/fd");
    assert!(
        status == 200 && open["files"].as_array().unwrap().len() == 2,
        "only its socket and this listing: {open}"
    );

    // A long search for the program widens the moment in which the new process can be stopped.
    let path = format!("PATH={}/bin", "/no/such:".repeat(300));
    vm.attempt("exec", &["-d", "-u", "nobody", "while :; do kill -STOP -1; done"]).ok();
    for _ in 0..3 {
        start(&token, &["vm", "exec", vm.id(), "-d", "-e", &path, "--", "true"]).finish().ok();
    }
    assert_eq!(vm.sh("echo alive"), "alive");
}

#[test]
fn a_download_is_cut_when_its_token_is_revoked() {
    const BYTES: usize = 5_000_000;
    let vm = shared().vm();
    vm.sh(&format!("head -c {BYTES} /dev/zero > /run/zeros"));
    let token = shared().ramet(&["token", "create", "--vm", vm.id()]).ok();
    let endpoint = Endpoint::Remote(Remote::parse(&shared().status().url, None).unwrap());
    let client = Client::new(endpoint).with_api_key(Some(token.clone())).with_timeout(TIMEOUT);
    let mut reply =
        client.send(Request::new("GET", &format!("/v1/vms/{}/files/run/zeros", vm.id()))).unwrap();
    assert_eq!(reply.status, 200);
    shared().ramet(&["token", "revoke", &token]).ok();
    let mut body = Vec::new();
    let _ = reply.read_to_end(&mut body);
    // In JSON, each zero takes six bytes.
    assert!(body.len() < 6 * BYTES);
}

#[test]
fn revoking_a_token_ends_all_that_it_started_in_running_suspended_and_later_copies() {
    let vm = shared().vm();
    let [token, other] = [(); 2].map(|()| shared().ramet(&["token", "create", "--vm", vm.id()]).ok());
    let run = |token, args: &[&str]| start(token, &[&["vm", "exec", vm.id()], args].concat()).finish().ok();
    run(&token, &["setsid sleep 4001 >/dev/null 2>&1 &"]);
    run(&token, &["--detach", "--", "sleep", "4002"]);
    run(&other, &["--detach", "--", "sleep", "4003"]);
    let sleepers = |vm: &Vm| vm.sh("ps -o args | sed -n 's/^sleep 400//p' | sort | xargs");
    wait_until("all have started", || sleepers(&vm) == "1 2 3");
    let snapshot = vm.snapshot();
    let child = vm.fork();
    child.go_through(&["suspend"]);

    shared().ramet(&["token", "revoke", &token]).ok();
    assert_eq!([sleepers(&vm), sleepers(&child)], ["3", "3"]);
    vm.attempt("rollback", &[&snapshot]).ok();
    assert_eq!(sleepers(&vm), "3");
}
