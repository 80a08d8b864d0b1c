//! The egress policy and rate limits, as the CLI sets them and the daemon keeps them.

use ramet_protocol::net::{Base, HOST_NAME};
use ramet_protocol::size::Size;
use ramet_tests::web::serve_on_host;
use ramet_tests::{Vm, shared};

fn change(vm: &Vm, options: &[&str]) -> String {
    vm.attempt("network", options).ok()
}

#[test]
fn a_policy_that_is_changed_while_a_vm_runs_takes_effect_and_is_inherited() {
    let parent = shared().vm();
    let port = serve_on_host("host");
    let rule = format!("{HOST_NAME}:{port}");
    let reaches = |vm: &Vm| vm.fetch_from_host(port).is_some();
    assert!(!reaches(&parent));
    let has_logged = || parent.attempt("logs", &["--network"]).ok().contains(&format!(":{port}"));
    ramet_tests::wait_until("the refusal is logged", has_logged);

    assert!(change(&parent, &["--egress", "none", "--allow", &rule]).contains(&rule));
    let child = parent.fork();
    assert!(reaches(&parent) && reaches(&child));
    assert_eq!(child.inspect().network.egress.base, Base::None);

    change(&parent, &["--deny", &format!(":{port}")]);
    assert!(!reaches(&parent) && reaches(&child));
    let traffic = parent.inspect().traffic;
    assert!(traffic.refusals >= 2 && traffic.received_bytes > 0, "{traffic:?}");
}

#[test]
fn a_vm_has_its_present_policy_after_a_resume_and_a_rollback() {
    let vm = shared().vm();
    let port = serve_on_host("host");
    let rule = format!("{HOST_NAME}:{port}");
    let reaches = |vm: &Vm| vm.fetch_from_host(port).is_some();
    change(&vm, &["--allow", &rule]);
    let snapshot = vm.snapshot();
    vm.go_through(&["suspend"]);
    change(&vm, &["--remove", &rule, "--network-rate", "5M", "--disk-iops", "900"]);
    assert!(!reaches(&vm.fork()));
    vm.go_through(&["start"]);
    assert!(!reaches(&vm));

    vm.attempt("rollback", &[&snapshot]).ok();
    assert!(!reaches(&vm));
    let limits = vm.socket().status().network.rate_limits;
    assert_eq!((limits.network_bytes_per_second, limits.disk_operations_per_second), (Size(5 << 20), 900));
    assert!(reaches(&shared().create(&["--snapshot", &snapshot])));
}

#[test]
fn a_guest_reaches_neither_the_api_nor_the_gateway_nor_a_published_port() {
    let vm = shared().vm();
    let other = shared().vm();
    let status = shared().status();
    other.serve_page("80", "other");
    other.attempt("publish", &["80"]).ok();
    let api = status.url.rsplit(':').next().unwrap().parse().unwrap();
    for port in [api, status.gateway.unwrap().port, other.host_port(80)] {
        assert_eq!(vm.fetch_from_host(port), None);
    }
    change(&vm, &["--allow", &format!("{HOST_NAME}:{}", other.host_port(80))]);
    assert_eq!(vm.fetch_from_host(other.host_port(80)).unwrap(), "other");
}

#[test]
fn a_bad_rule_is_named() {
    let refused = shared().ramet(&["vm", "create", "--allow", "https://example.com"]);
    refused.exits(2);
    assert!(refused.stderr.contains("\"https://example.com\" is not an egress rule"), "{}", refused.stderr);
}
