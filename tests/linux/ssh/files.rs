//! scp, sftp, rsync and git, each to a VM that is suspended.

use std::fs;

use ramet_protocol::api::VmState;
use ramet_tests::{MIB, Vm, host, text};

use super::{ADD_ANN, SshClient, at, suspended, token};
use crate::support::image::{Image, Layer};
use crate::support::{debian_home, debian_vm, home};

/// Prints what must survive a copy of the tree in the present directory.
const DESCRIBE: &str = r"find . -type f -exec stat -c '%n %a %Y' {} + -exec md5sum {} + | LC_ALL=C sort";

impl SshClient {
    /// Makes the directory `tree`, and describes it.
    fn plant(&self) -> String {
        fs::create_dir_all(self.path("tree/a b")).unwrap();
        fs::write(self.path("tree/a b/-100% 'é'"), host::random_bytes(MIB)).unwrap();
        self.sh(&format!("cd tree; echo true >run; chmod 750 run; touch -d @1000000000 run; {DESCRIBE}"))
    }

    fn describe(&self, directory: &str) -> String {
        self.sh(&format!("cd {directory}; {DESCRIBE}"))
    }
}

fn describe_in(vm: &Vm, directory: &str) -> String {
    vm.sh(&format!("cd {directory}; {DESCRIBE}"))
}

#[test]
fn scp_copies_a_tree_both_ways_in_either_protocol() {
    let vm = suspended("");
    let person = SshClient::operator(home());
    let tree = person.plant();
    for (flags, name) in [("-rp", "new"), ("-Orp", "old")] {
        let there = format!("{}:{name}", at(vm.id()));
        person.start("scp", &[flags, "tree", &there]).finish().ok();
        assert_eq!(describe_in(&vm, &format!("/root/{name}")), tree);
        vm.go_through(&["suspend"]);
        person.start("scp", &[flags, &there, name]).finish().ok();
        assert_eq!(person.describe(name), tree);
    }
}

#[test]
fn sftp_has_the_rights_of_its_user() {
    let vm = suspended(ADD_ANN);
    let person = SshClient::new(home(), "ed25519");
    let tree = person.plant();
    let user = format!("User={}:{}", vm.id(), token(&vm, &["--user", "ann"]));
    let batch = "pwd\nput -rp tree\nls -l tree\nget -rp tree back\n-put config /etc/new\n-ls /root\n";
    let ended = person.start("sftp", &["-o", &user, "-b", "-", "gateway"]).feed(batch.into()).finish();
    let output = ended.ok();
    assert!(output.contains("directory: /home/ann") && output.contains("-rwxr-x---    1 ann"), "{output}");
    assert_eq!(ended.stderr.matches("Permission denied").count(), 2, "{}", ended.stderr);
    assert_eq!([describe_in(&vm, "/home/ann/tree"), person.describe("back")], [&*tree; 2]);
}

#[test]
fn rsync_works_with_an_image_that_has_none() {
    let vm = suspended(&format!("! which rsync; {ADD_ANN}"));
    let person = SshClient::operator(home());
    let tree = person.plant();
    let there = format!("{}+ann@gateway:copy", vm.id());
    let at_once = format!("seq 5 | xargs -P 5 -I N rsync -e 'ssh -F config' config {there}N");
    person.sh(&at_once);
    person.sh(&format!("ln -s run tree/link; touch tree/old; rsync -az -e 'ssh -F config' tree/ {there}"));
    vm.go_through(&["suspend"]);
    person.sh(&format!("rm tree/old; rsync -a --delete -e 'ssh -F config' tree/ {there}"));
    assert_eq!(describe_in(&vm, "/home/ann/copy"), tree);
    assert_eq!(vm.sh("stat -c %U /home/ann/copy/run; readlink /home/ann/copy/link"), "ann\nrun");
    person.sh(&format!("rsync -a -e 'ssh -F config' {there}/ back"));
    assert_eq!(person.describe("back"), tree);
}

#[test]
fn an_image_with_no_program_at_all_has_a_shell_sftp_and_rsync() {
    let image =
        Image::new().layer(Layer::new().file("only", 0o644, "one file")).configured(serde_json::json!({}));
    home().ramet(&["image", "import", text(&image.docker_archive("empty:ssh"))]).ok();
    let vm = home().boot(&["--image", "empty:ssh"]);
    let person = SshClient::operator(home());
    vm.go_through(&["suspend"]);
    let place = at(vm.id());
    person.sh(&format!("scp -F config {place}:/only . && rsync -e 'ssh -F config' only {place}:/again"));
    assert_eq!(person.start("ssh", &["-T", &place]).feed("cat /again".into()).finish().ok(), "one file");
}

#[test]
fn git_clones_and_pushes() {
    let vm = debian_vm();
    let person = SshClient::operator(debian_home());
    let git = "git -c user.name=n -c user.email=n@example.com";
    vm.sh(&format!("git init -q -b main work; {git} -C work commit -q --allow-empty -m first; git clone -q --bare work repo"));
    let with_ssh =
        "export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 GIT_SSH_COMMAND=\"ssh -F '$PWD/config'\"";
    vm.go_through(&["suspend"]);
    person.sh(&format!("{with_ssh}; git clone {}:repo clone", at(vm.id())));
    vm.go_through(&["suspend"]);
    assert_eq!(vm.inspect().state, VmState::Suspended);
    fs::write(person.path("clone/file"), host::random_bytes(200_000)).unwrap();
    let pushed = person.sh(&format!(
        "{with_ssh}; cd clone; git add .; {git} commit -qm second; git push -q; git rev-parse @"
    ));
    assert_eq!(
        vm.sh("git -C repo log --format=%s; git -C repo rev-parse main"),
        format!("second\nfirst\n{pushed}")
    );
}
