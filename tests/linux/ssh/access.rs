//! Who gets in, as whom, and for how long.

use std::fs;

use ramet_protocol::api::VmState;

use super::{ADD_ANN, SshClient, at, suspended, token};
use crate::support::home;

#[test]
fn each_form_of_name_and_kind_of_key_logs_in_as_its_user() {
    let vm = suspended(ADD_ANN);
    let person = SshClient::new(home(), "rsa");
    let id = vm.id();
    let for_all = token(&vm, &[]);
    let for_ann = token(&vm, &["--user", "ann"]);
    let who = |person: &SshClient, name: &str| person.ssh(name, "echo $(id -un) $PWD").ok();
    assert_eq!(who(&person, &format!("{id}:{for_all}")), "root /root");
    assert_eq!(who(&person, &format!("{id}+ann:{for_all}")), "ann /home/ann");
    assert_eq!(who(&person, &format!("{id}:{for_ann}")), "ann /home/ann");
    let [woken, by_all, .., by_ann] = &home().history(id, "started,commandExited")[1..] else { panic!() };
    assert!(
        woken["actor"] == by_all["actor"] && by_all["actor"] != by_ann["actor"],
        "{woken} {by_all} {by_ann}"
    );
    assert!(
        by_ann["user"] == "ann" && by_ann["actor"] != "operator" && by_ann["mode"] == "session",
        "{by_ann}"
    );
    person.ssh(&format!("{id}+bob:{for_all}"), "true").fails(125, "no user \"bob\"");

    person.sh(&format!("printf '#!/bin/sh\\necho {for_ann}' >askpass; chmod +x askpass"));
    assert_eq!(who(&person, &format!("{id}+ann")), "ann /home/ann");
    fs::remove_file(person.path("askpass")).unwrap();
    for person in [person, SshClient::new(home(), "ecdsa")] {
        person.add_key(&["--vm", id, "--user", "ann"]);
        assert_eq!(who(&person, id), "ann /home/ann");
    }
    assert!(!fs::read_to_string(home().path().join("daemon.log")).unwrap().contains("ramet_t_"));
}

#[test]
fn a_refusal_is_always_the_same_asks_nothing_and_wakes_nothing() {
    let vm = suspended("");
    let person = SshClient::new(home(), "ed25519");
    let id = vm.id();
    let good = token(&vm, &["--user", "ann"]);
    let revoked = token(&vm, &[]);
    home().ramet(&["token", "revoke", &revoked]).ok();
    person.sh("printf '#!/bin/sh\\ntouch asked' >askpass; chmod +x askpass");
    for name in [
        format!("{id}:ramet_t_0"),
        format!("{id}:{revoked}"),
        format!("{id}+root:{good}"),
        format!("other:{good}"),
    ] {
        let refused = person.ssh(&name, "true");
        refused.exits(255);
        assert_eq!(refused.stderr.trim(), format!("{name}@127.0.0.1: Permission denied (publickey)."));
    }
    assert!(!person.path("asked").exists());
    person.ssh(id, "true").exits(255);
    assert!(person.path("asked").exists());
    assert_eq!(vm.inspect().state, VmState::Suspended);
}

#[test]
fn revoking_a_token_or_deleting_a_key_ends_its_session() {
    let vm = suspended("");
    let person = SshClient::new(home(), "ed25519");
    let secret = token(&vm, &[]);
    let key = person.add_key(&[]);
    let ways = [
        (format!("{}:{secret}", vm.id()), ["token", "revoke", &secret]),
        (vm.id().into(), ["ssh-key", "delete", &key]),
    ];
    for (name, revoke) in ways {
        let mut ssh = person.start("ssh", &[&at(&name), "echo open; sleep 1000"]);
        assert_eq!(ssh.line(), "open");
        assert_eq!(home().ramet(&["ssh-key", "list"]).ok().matches(&key).count(), 1);
        home().ramet(&revoke).ok();
        let ended = ssh.finish();
        ended.exits(255);
        assert!(ended.stderr.contains("access was revoked"), "{}", ended.stderr);
    }
}
