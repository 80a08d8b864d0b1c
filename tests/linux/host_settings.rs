//! Giving a guest what the host uses to reach packages.

use ramet_tests::Job;

use crate::support::own_home;
use crate::support::server::Server;

#[test]
fn a_guest_that_asks_for_the_hosts_settings_goes_through_its_proxy() {
    let proxy = Server::start();
    let home = own_home("");
    proxy.commit("site", "page", "through the proxy");
    Job::run(home.command("ramet").arg("status").env("http_proxy", proxy.url(""))).ok();
    let vm = home.boot(&["--host-settings", "--egress", "none"]);
    assert!(vm.sh("echo $http_proxy").contains(&proxy.in_guest()));
    assert_eq!(vm.sh("wget -qO- http://packages.test/site/page"), "through the proxy");
    assert_eq!(home.boot(&[]).sh("echo ${http_proxy-unset}"), "unset");
}
