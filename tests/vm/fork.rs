//! Forks: what they share with their parent, and what they do not.

use std::collections::HashSet;
use std::io::Write;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;

use ramet_protocol::agent::Command;
use ramet_protocol::api::VmState;
use ramet_tests::{MIB, host, shared};

#[test]
fn parent_and_children_never_see_each_others_later_writes() {
    let parent = shared().boot(&[]);
    let mut common = String::new();
    // A booted VM's first seal works otherwise than its later ones.
    for round in ["first", "second"] {
        parent.note(round);
        common += round;
        let [left, right] = parent.forks();
        let family = [(&parent, "parent"), (&left, "left"), (&right, "right")];
        family.iter().for_each(|(vm, word)| vm.note(word));
        for (vm, word) in family {
            assert_eq!(vm.notes(), [(); 2].map(|()| format!("{common} {word}")));
        }
        common += " parent ";
    }
}

#[test]
fn a_child_outlives_its_deleted_parent() {
    let parent = shared().boot(&[]);
    let count = parent.start_counter();
    parent.note("inherited");
    let child = parent.fork();
    drop(parent);
    assert_eq!(child.count(), count.plus(1));
    child.go_through(&["suspend", "start"]);
    assert_eq!(child.count(), count.plus(2));
    assert_eq!(child.notes(), ["inherited"; 2]);
}

#[test]
fn forks_of_forks_each_go_on_from_their_own_parent() {
    let root = shared().vm();
    let count = root.start_counter();
    root.note("root");
    let child = root.fork();
    child.note("child");
    assert_eq!(child.count(), count.plus(1));
    let grandchild = child.fork();
    grandchild.note("grandchild");
    assert_eq!([grandchild.count(), root.count()], [count.plus(2), count.plus(1)]);
    assert_eq!(grandchild.notes(), ["root child grandchild"; 2]);
    assert_eq!(child.notes(), ["root child"; 2]);
    assert_eq!(root.notes(), ["root"; 2]);
    assert_eq!(grandchild.inspect().parent_id.unwrap().as_str(), child.id());
}

#[test]
fn a_2_vcpu_guest_forked_under_load_has_right_checksums_and_a_clean_file_system() {
    let parent = shared().boot(&["--cpus", "2"]);
    parent.start_load();
    let first = parent.fork();
    let later = parent.fork();
    let family = [&parent, &first, &later];
    thread::scope(|scope| family.iter().for_each(|vm| drop(scope.spawn(|| vm.check_load()))));
    parent.check_file_system();
    later.check_file_system();
}

#[test]
fn eight_forks_have_their_own_random_bytes_and_host_name_and_the_right_time() {
    let parent = shared().vm();
    let children = parent.forks::<8>();
    let mut seen = HashSet::new();
    for vm in children.iter().chain([&parent]) {
        let answer = vm.sh("head -c 16 /dev/urandom | xxd -p; hostname; cat /run/ramet/vm-id");
        let (random, names) = answer.split_once('\n').unwrap();
        assert!(seen.insert(random.to_owned()), "two VMs read {random}");
        assert_eq!(names, [vm.id(); 2].join("\n"));
        vm.check_clock();
    }
}

#[test]
fn the_host_name_of_a_fork_resolves() {
    let address = shared().vm().fork().sh("hostname -i");
    assert!(address.starts_with("127."), "{address}");
}

#[test]
fn a_command_in_the_parent_is_not_disturbed_by_a_fork_and_goes_on_in_the_child() {
    let parent = shared().vm();
    let mut command =
        parent.begin_sh("mkfifo /run/go; echo waiting; read -r word </run/go; echo $word; exit 7");
    assert_eq!(command.line(), "waiting");
    let child = parent.fork();
    let inherited: Vec<Command> = shared().json(&["vm", "commands", child.id()]);
    let attached = child.begin("exec", &["--attach", &inherited.last().unwrap().id]);

    parent.sh("echo parent >/run/go");
    child.sh("echo child >/run/go");
    assert_eq!(command.finish().exits(7), "parent");
    assert_eq!(attached.finish().exits(7), "running\nwaiting\nchild");
}

#[test]
fn every_child_answers_after_a_fork_while_data_flows_each_way() {
    let parent = shared().vm();
    let block = host::random_bytes(MIB / 4);
    let mut echo = parent.begin("exec", &["-i", "--", "cat"]);
    let mut input = echo.take_input();
    thread::scope(|scope| {
        let (stop, stopped) = mpsc::channel::<()>();
        let block = &block;
        let writer = scope.spawn(move || {
            let mut blocks = 0;
            while stopped.try_recv() == Err(TryRecvError::Empty) {
                input.write_all(block).unwrap();
                blocks += 1;
            }
            blocks
        });
        assert!(echo.read_more());
        let reader = scope.spawn(|| echo.finish());
        let children = [parent.forks::<2>(), parent.forks::<2>()];
        drop(stop);
        for child in children.iter().flatten() {
            assert_eq!(child.sh("echo here"), "here");
        }
        let blocks = writer.join().unwrap();
        let echoed = reader.join().unwrap();
        assert!(echoed.status.success(), "{}", echoed.stderr);
        assert!(echoed.stdout == block.repeat(blocks), "the parent's stream lost or changed bytes");
    });
}

#[test]
fn a_fork_and_a_snapshot_of_a_suspended_vm_resume() {
    let parent = shared().vm();
    let count = parent.start_counter();
    parent.go_through(&["suspend"]);
    for copy in [parent.fork(), shared().create(&["--snapshot", &parent.snapshot()])] {
        assert_eq!(copy.count(), count.plus(1));
    }
    assert_eq!(parent.inspect().state, VmState::Suspended);
    parent.go_through(&["start"]);
    assert_eq!(parent.count(), count.plus(1));
}

#[test]
fn a_fork_and_a_snapshot_of_a_stopped_vm_boot_its_disk() {
    let parent = shared().vm();
    parent.note("parent");
    parent.go_through(&["stop"]);
    let child = parent.fork();
    child.note("child");
    assert_eq!(child.notes(), ["child", "parent child"]);
    assert_eq!(shared().create(&["--snapshot", &parent.snapshot()]).notes(), ["", "parent"]);
    assert_eq!(parent.inspect().state, VmState::Stopped);
}
