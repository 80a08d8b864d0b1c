//! Admission by the host's memory.

use ramet_protocol::api::VmState;
use ramet_tests::{Home, host};
use serde_json::json;

#[test]
#[ignore = "slow"]
fn a_vm_over_the_memory_budget_takes_an_idle_ones_place_or_is_refused() {
    // Room for two guests of 128 MiB.
    let home = Home::configured("memoryBudget = \"300M\"");
    home.base_taken();
    let idle = home.create(&["--snapshot", "base", "--persistence", "ephemeral"]);
    let count = idle.start_counter();
    let first = home.vm();
    let _first_command = first.begin_sh("sleep 3000");

    let second = home.vm();
    let put_aside = idle.inspect();
    assert_eq!(put_aside.state, VmState::Suspended);
    assert_eq!(put_aside.last_exit.unwrap().message.unwrap(), "the host was short of memory");

    let second_command = second.begin_sh("sleep 3000");
    let (status, failure) = home.api("POST", "/v1/vms", json!({"snapshotId": "base"}));
    assert_eq!((status, failure["code"].as_str()), (429, Some("NO_MEMORY")), "{failure}");
    first.attempt("fork", &[]).fails(1, "memory");
    idle.attempt("start", &[]).fails(1, "memory");
    idle.attempt("exec", &["true"]).fails(125, "memory");
    let states: Vec<_> = home.list().iter().map(|vm| vm.state).collect();
    assert_eq!(states, [VmState::Suspended, VmState::Running, VmState::Running]);
    home.assert_no_orphans();

    drop((second_command, second));
    assert_eq!(idle.count(), count.plus(1));
}

#[test]
fn a_host_that_is_out_of_memory_suspends_even_a_vm_that_never_idles_until_there_is_room() {
    let home = Home::fresh().without_seal_checks();
    let vm = home.boot(&["--idle-timeout", "never"]);
    let count = vm.start_counter();
    let restart = |settings| {
        home.configure(settings);
        host::kill(home.daemon_pid());
    };

    restart("memoryReserve = \"100000G\"");
    vm.wait_for(VmState::Suspended);
    assert_eq!(vm.inspect().last_exit.unwrap().message.unwrap(), "the host was short of memory");
    vm.attempt("start", &[]).fails(1, "available");

    restart("");
    vm.wait_for(VmState::Running);
    assert_eq!(vm.count(), count.plus(1));
}
