//! Webhooks, metrics and the log through an emulated host. They share the host of another test.

use std::fs::{self, File};
use std::process::Command;

use ramet_protocol::api::WebhookList;
use ramet_tests::web::serve_on_host;
use ramet_tests::{Home, Job, Vm, wait_until};
use serde_json::Value;

/// With a receiver on the real host's loopback.
pub fn add_webhook(home: &Home) -> String {
    let created = home.ramet(&["webhook", "create", &format!("http://127.0.0.1:{}/", serve_on_host(""))]);
    assert!(created.stderr.contains("whsec_") && !created.stderr.contains('{'), "{}", created.stderr);
    created.ok()
}

/// The daemon logs JSON, and `vm` is its one VM, made after the webhook.
pub fn check(home: &Home, vm: &Vm, webhook: &str) {
    home.ramet(&["webhook", "test", webhook]).ok();
    wait_until("the VM's events are delivered", || {
        let list: WebhookList = serde_json::from_value(home.get("/v1/webhooks")).unwrap();
        list.webhooks[0].delivered > 0 && list.webhooks[0].backlog == 0
    });
    assert!(home.ramet(&["status"]).ok().ends_with(": 0 waiting"));

    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "--unix-socket"]).arg(home.path().join("ramet.sock"));
    let page = Job::run(curl.arg("http://localhost/metrics")).ok();
    let value = |series: &str| {
        page.lines().find_map(|line| line.strip_prefix(series)?.trim().parse::<f64>().ok()).expect(series)
    };
    assert_eq!(value(r#"ramet_verb_duration_seconds_count{verb="create"}"#), 1.);
    for name in ["memory_bytes", "cpu_seconds_total"] {
        assert!(value(&format!(r#"ramet_vm_{name}{{vm="{}"}}"#, vm.id())) > 0., "{page}");
    }

    let log = home.path().join("daemon.log");
    let has = |kind: &str| {
        let text = fs::read_to_string(&log).unwrap_or_default();
        let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let lines: Vec<Value> = whole.map(|line| serde_json::from_str(line).expect(line)).collect();
        lines.iter().any(|line| line["kind"] == kind && line["vm"] == vm.id() && line["actor"] == "operator")
    };
    wait_until("the log has the VM", || has("created"));
    File::options().write(true).open(&log).unwrap().set_len(5 << 20).unwrap();
    wait_until("the log is set aside", || fs::metadata(&log).is_ok_and(|log| log.len() < 1 << 20));
    vm.go_through(&["kill"]);
    wait_until("the new log is written", || has("killed"));
}
