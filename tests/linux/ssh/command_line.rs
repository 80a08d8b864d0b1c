//! `ramet vm ssh` and `ramet vm create --ssh`.

use std::fs;

use ramet_tests::{Job, Vm, programs, text, wait_until};

use super::{ADD_ANN, Keyboard, SshClient, after, suspended, token};
use crate::support::{home, small};

#[test]
fn vm_ssh_needs_no_client_or_key_and_works_from_afar_with_a_token() {
    let vm = suspended(ADD_ANN);
    let url = home().status().url;
    let secret = token(&vm, &["--user", "ann"]);
    let from_afar = |args: &[&str]| {
        let mut ramet = home().command(programs().join("ramet"));
        ramet.env_clear().env("RAMET_URL", &url).env("RAMET_API_KEY", &secret);
        Job::start(ramet.args(["vm", "ssh", vm.id()]).args(args))
    };
    let ended = from_afar(&["id", "-un;", "cat;", "exit", "3"]).feed("input".into()).finish();
    assert_eq!(ended.exits(3), "ann\ninput");
    from_afar(&["--user", "root", "true"]).finish().fails(125, "may not act as");
    assert_eq!(vm.begin("ssh", &[]).feed("pwd".into()).finish().ok(), "/root");
    home().ramet(&["vm", "ssh", "nowhere"]).fails(125, "no VM");
}

#[test]
fn create_with_ssh_opens_a_shell_that_ends_with_the_command() {
    let keyboard = Keyboard::new(31, 101);
    let ramet = programs().join("ramet");
    let mut job =
        keyboard.start(home().command("sh"), &[text(&ramet), "vm", "create", "--snapshot", small(), "--ssh"]);
    let vm = Vm::new(home(), job.line());
    keyboard.press("echo ready=$((1)) $(stty size) $$\n");
    let found = after(&mut job, "ready=1");
    let shell = found.strip_prefix("31 101 ").expect(&found);
    drop(job);
    wait_until("the shell has ended", || vm.sh(&format!("kill -0 {shell} || echo gone")) == "gone");
}

#[test]
fn the_printed_configuration_leads_to_the_vm_with_no_question() {
    let vm = suspended(ADD_ANN);
    let person = SshClient::operator(home());
    let own = "Host *\nIdentityFile key\nIdentityAgent none\nUserKnownHostsFile none\nGlobalKnownHostsFile none\nBatchMode yes";
    let block = vm.attempt("ssh", &["--user", "ann", "--print-config"]).ok();
    fs::write(person.path("config"), format!("{block}\n{own}\n")).unwrap();
    assert_eq!(person.start("ssh", &[&format!("{}.ramet", vm.id()), "id -un"]).finish().ok(), "ann");
}
