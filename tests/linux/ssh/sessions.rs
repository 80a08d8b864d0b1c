//! Commands and shells.

use ramet_tests::{MIB, host, wait_until};
use rustix::process::Signal;

use super::{Keyboard, SshClient, after, at, suspended};
use crate::support::home;

#[test]
fn a_command_wakes_its_vm_and_has_its_streams_variables_and_status() {
    let vm = suspended("");
    let person = SshClient::operator(home());
    let bytes = host::random_bytes(3 * MIB);
    let place = at(vm.id());
    let script = r#"cat; echo "$WORD $PWD $RAMET_VM_ID" >&2; sleep 1000 & exit 7"#;
    let ended =
        person.start("ssh", &["-o", "SetEnv=WORD=\"a b\"", &place, script]).feed(bytes.clone()).finish();
    ended.exits(7);
    assert!(ended.stdout == bytes);
    assert_eq!(ended.stderr, format!("a b /root {}\n", vm.id()));
    person.ssh(vm.id(), "kill -TERM $$").exits(143);
    assert_eq!(person.start("ssh", &["-T", &place]).feed("echo $((6 * 7))\n".into()).finish().ok(), "42");
    assert_eq!(home().get(&format!("/v1/vms/{}/commands", vm.id()))["commands"].as_array().unwrap().len(), 0);
}

#[test]
fn a_shell_has_a_terminal_that_follows_the_window_takes_ctrl_c_and_is_hung_up() {
    let vm = suspended("echo export PROFILE=read >/root/.profile");
    let person = SshClient::operator(home());
    let keyboard = Keyboard::new(31, 101);
    let mut ssh = keyboard.start(person.command("sh"), &["ssh", "-F", "config", &at(vm.id())]);
    keyboard.press("echo first=$((1)) $TERM $PROFILE $(stty size)\n");
    assert_eq!(after(&mut ssh, "first=1"), "vt220 read 31 101");

    keyboard.resize(42, 132);
    ssh.signal(Signal::WINCH);
    keyboard.press("until [ \"$(stty size)\" = '42 132' ]; do sleep 1; done; echo resized=$((1))\n");
    after(&mut ssh, "resized=1");

    keyboard.press("sh -c 'echo asleep=$((1)); exec sleep 1000'\n");
    after(&mut ssh, "asleep=1");
    keyboard.press("\x03");
    after(&mut ssh, "^C");
    keyboard.press("echo status=$((1)) $?; sh -c 'echo $$ >/pid; echo last=$((1)); exec sleep 1000'\n");
    assert_eq!(after(&mut ssh, "status=1"), "130");
    after(&mut ssh, "last=1");
    drop(ssh);
    wait_until("the shell's job has ended", || vm.sh("kill -0 $(cat /pid) || echo gone") == "gone");
}

#[test]
fn a_channel_that_is_stuck_both_ways_holds_up_no_other_and_a_suspend_says_so() {
    let vm = suspended("");
    let person = SshClient::operator(home());
    let place = at(vm.id());
    let shared = |options: &[&str], command| {
        person.start("ssh", &[&["-S", "shared"], options, &[&place, command]].concat())
    };
    let mut first = shared(&["-M"], "echo open; sleep 1000");
    assert_eq!(first.line(), "open");
    // Nothing reads its input, and nothing its output.
    let mut stuck = shared(&[], "echo $$; exec cat /dev/zero").feed(vec![0; 64 * MIB as usize]);
    let written =
        format!("grep State /proc/{0}/status; sleep 2; cat /proc/{0}/wchan /proc/{0}/stat", stuck.line());
    let mut last = String::new();
    wait_until("the writer is held back", || {
        let now = shared(&[], &written).finish().ok();
        std::mem::replace(&mut last, now) == last && last.contains("sleeping")
    });
    assert_eq!(shared(&[], "cat").feed("through".into()).finish().ok(), "through");
    drop(stuck);
    vm.go_through(&["suspend"]);
    first.finish().fails(125, &format!("ramet: {} was suspended", vm.id()));
}
