//! The first test of the image `debian`. Tests start in the order of their names, so it boots that
//! image while those of small images run, and the ones in `systemd` find it ready.

use crate::support::debian_vm;

#[test]
fn systemd_is_running_and_apt_installs_a_package() {
    let vm = debian_vm();
    assert_eq!(vm.sh("cat /proc/1/comm; systemctl is-system-running"), "systemd\nrunning");
    vm.sh("command -v git curl; test -s /etc/ssl/certs/ca-certificates.crt");
    assert_eq!(vm.sh("(apt-get update && apt-get install --yes greeter) >&2; greeter"), "hello from apt");
}
