//! A `/dev/kvm` that may not be opened, and the way from an emulated data directory to a native one.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use ramet_tests::{Home, Job, MIB, host, programs, text};
use rustix::process::geteuid;

use super::own_host::on_own_host;

#[test]
fn a_kvm_that_is_closed_to_the_user_is_an_error_that_names_its_group() {
    on_own_host("1G", || {
        chown("/dev/kvm", None, Some(993)).unwrap();
        fs::set_permissions("/dev/kvm", Permissions::from_mode(0o660)).unwrap();
        // The checkout may be in a directory that only its owner can enter.
        fs::create_dir("/run/programs").unwrap();
        rustix::mount::mount_bind(programs(), "/run/programs").unwrap();
        let home = Home::fresh();
        chown(home.path(), Some(65534), None).unwrap();
        let as_user = |groups: &str, verb: &str| {
            let mut command = home.command("setpriv");
            command.args(["--reuid=65534", "--regid=65534", groups, "/run/programs/ramet", verb]);
            Job::run(command.current_dir("/"))
        };
        as_user("--clear-groups", "status").fails(1, "may not open /dev/kvm; run sudo usermod -aG 993");
        assert!(!home.path().join("emulated").exists());
        assert!(as_user("--clear-groups", "doctor").exits(1).contains("supplementalGroups"));
        as_user("--groups=993", "status").ok();
    });
}

#[test]
fn an_emulated_directory_becomes_a_native_one_with_all_that_it_holds() {
    let home = Home::fresh();
    let daemon = super::serve(&home);
    let parent = home.boot(&["--name", "parent"]);
    parent.note("before");
    home.ramet(&["vm", "snapshot", "parent", "--name", "kept"]).ok();
    let child = parent.fork();
    child.note("child");
    let child_id = child.id().to_owned();
    let key = home.status().api_key;
    // They are to outlive their daemon.
    std::mem::forget((parent, child));
    let move_it = |emulate: &str| {
        // Like any other user, root is to be refused a write to a read-only file.
        let limits = if geteuid().is_root() { &["--bounding-set=-dac_override"][..] } else { &[] };
        let mut command = home.command("setpriv");
        Job::run(
            command.args(limits).args(["ramet", "move-to-native", "--force"]).env("RAMET_EMULATE", emulate),
        )
    };
    move_it("0").fails(1, "ramet shutdown");
    home.ramet(&["shutdown"]).ok();
    daemon.finish().ok();

    move_it("1").fails(1, "unset RAMET_EMULATE");
    assert!(move_it("0").ok().contains("was-emulated-"));
    move_it("0").fails(1, "not an emulated data directory");
    let layers = home.stored_files().into_iter().filter(|path| path.extension() == Some("layer".as_ref()));
    assert!(layers.into_iter().any(|path| path.metadata().unwrap().nlink() > 1));
    assert!(home.layer_bytes() < 150 * MIB, "the holes were filled");

    // To a daemon in there, KVM is the host's own. Its sockets need a local file system.
    let script = format!(
        r#"mkdir "$TMPDIR/home"; cd "$RAMET_HOME"; cp -a $(ls | grep -v was-emulated) "$TMPDIR/home"
           export RAMET_HOME=$TMPDIR/home
           ramet snapshot verify kept >&2
           for vm in parent {child_id}; do ramet vm exec $vm 'echo $(cat /run/notes /root/notes)'; done
           cat $RAMET_HOME/api-key"#
    );
    let scratch = host::scratch();
    let mut native = home.command(programs().join("ramet"));
    native.args(["on-kvm", "--emulate", "--", "sh", "-ec", &script]).current_dir(text(scratch.path()));
    assert_eq!(Job::run(&mut native).ok(), format!("before before\nbefore child before child\n{key}"));
}
