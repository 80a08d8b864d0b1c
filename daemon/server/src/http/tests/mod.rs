//! The API through its router, with no VMM: everything here is refused, or needs no process.

mod access;
mod description;
mod events;
mod history;
mod idempotency;
mod metrics;
mod nulls;
mod recovery;
mod revocations;
mod usage;
mod webhooks;

use std::fs;
use std::slice::from_ref;

use axum::body::{Body, to_bytes};
use axum::http::Request;
use ramet_protocol::api::VmState;
use serde_json::{Value, json};
use tower::ServiceExt;

use super::*;
use crate::http::auth::ListenerKind;
use crate::tests::TestDaemon;
use ramet_base::config::Config;
use ramet_protocol::api::SnapshotId;
use ramet_store::{SnapshotRecord, VmRecord, samples};
use std::time::Duration;

struct Api {
    daemon: TestDaemon,
    home: tempfile::TempDir,
}

impl Api {
    fn new() -> Self {
        Self::at(tempfile::tempdir().unwrap())
    }

    fn at(home: tempfile::TempDir) -> Self {
        Self::configured(home, Config::default())
    }

    fn configured(home: tempfile::TempDir, config: Config) -> Self {
        let daemon = TestDaemon::open(home.path(), config);
        Self { daemon, home }
    }

    /// Another daemon on the same directory.
    async fn restarted(self) -> Self {
        self.daemon.end().await;
        Self::at(self.home)
    }

    async fn call(&self, method: &str, route: &str, body: &str) -> (u16, Value) {
        let request = Request::builder().method(method).uri(route).body(Body::from(body.to_owned()));
        answer(self.daemon.api(), request.unwrap()).await
    }

    /// Checks that a request fails with this code and one line that holds `words`.
    async fn refuses(&self, method: &str, route: &str, body: &str, code: &str, words: &str) {
        let (status, reply) = self.call(method, route, body).await;
        let message = reply["message"].as_str().unwrap_or_default();
        assert!(
            (400..500).contains(&status) && reply["code"] == code,
            "{route} {body:.80}: {status} {reply}"
        );
        assert!(message.contains(words) && !message.contains('\n'), "{route} {body:.80}: {message}");
    }

    /// Records a VM as a create does, with a folder that holds these files.
    fn add_vm(&self, name: &str, files: &[&str]) -> VmRecord {
        let vm = samples::vm(name);
        self.daemon.database.add_vms(from_ref(&vm)).unwrap();
        let dir = self.daemon.home.vm_paths(&vm.folder).dir;
        fs::create_dir(&dir).unwrap();
        files.iter().for_each(|file| fs::write(dir.join(file), "text").unwrap());
        vm
    }

    fn add_stopped_vm(&self, name: &str) -> VmRecord {
        let vm = VmRecord { state: VmState::Stopped, ..self.add_vm(name, &["manifest", "console.log"]) };
        self.daemon.database.finish_vms(from_ref(&vm)).unwrap();
        vm
    }

    fn entries(&self, directory: &str) -> usize {
        fs::read_dir(self.daemon.home.path().join(directory)).unwrap().count()
    }
}

fn sample_snapshot(name: &str) -> SnapshotRecord {
    let id = SnapshotId::from_random(ramet_base::random().unwrap());
    SnapshotRecord { name: Some(name.parse().unwrap()), ..SnapshotRecord::new(id, &samples::vm("source")) }
}

async fn answer(router: Router, request: Request<Body>) -> (u16, Value) {
    let (head, body) = router.oneshot(request).await.unwrap().into_parts();
    (head.status.as_u16(), serde_json::from_slice(&to_bytes(body, usize::MAX).await.unwrap()).unwrap())
}

#[tokio::test]
async fn tcp_needs_the_key_everywhere_but_healthz() {
    let api = Api::new();
    let status = async |route: &str, authorization: Option<&str>| {
        let mut request = Request::get(route);
        if let Some(value) = authorization {
            request = request.header("Authorization", value);
        }
        let router = api.daemon.listener(ListenerKind::Tcp);
        answer(router, request.body(Body::empty()).unwrap()).await.0
    };
    for route in ["/v1/vms", "/v1/status", "/openapi.json", "/no-such-route"] {
        for wrong in
            [None, Some("Bearer "), Some("Bearer ke"), Some("Bearer keys"), Some("key"), Some("Basic key")]
        {
            assert_eq!(status(route, wrong).await, 401, "{route} {wrong:?}");
        }
    }
    assert_eq!(status("/v1/vms", Some("bearer key")).await, 200);
    assert_eq!(status("/healthz", None).await, 200);
}

#[tokio::test]
async fn a_bad_create_is_refused_by_its_cause_and_leaves_nothing() {
    let api = Api::new();
    for (body, code, words) in [
        ("{", "BAD_REQUEST", "not valid JSON"),
        ("[]", "BAD_REQUEST", "JSON object"),
        (r#"{"cpus": "two"}"#, "BAD_REQUEST", "cpus"),
        (r#"{"cpus": 0}"#, "BAD_REQUEST", "1 to 32 vCPUs"),
        (r#"{"memory": "1M"}"#, "BAD_REQUEST", "not 1 MiB"),
        (r#"{"memory": "lots"}"#, "BAD_REQUEST", "is not a size"),
        (r#"{"disk": "9T"}"#, "BAD_REQUEST", "not 9 TiB"),
        (r#"{"name": "Not\nA Label"}"#, "BAD_REQUEST", "DNS label"),
        (r#"{"env": {"A=B": ""}}"#, "BAD_REQUEST", "A=B"),
        (r#"{"kernel": "/no/such\nkernel"}"#, "BAD_REQUEST", "/no/such kernel"),
        (r#"{"kernel": "vmlinux"}"#, "BAD_REQUEST", "absolute"),
        (r#"{"kernel": "/"}"#, "BAD_REQUEST", "regular file"),
        (r#"{"snapshotId": "../vms"}"#, "SNAPSHOT_NOT_FOUND", "../vms"),
        (r#"{"colour": [], "template": null}"#, "UNSUPPORTED_OPTION", "\"colour\""),
        (r#"{"idleTimeoutSeconds": 0}"#, "BAD_REQUEST", "idle timeout"),
        (r#"{"persistence": {"type": "sticky", "x": 1}}"#, "UNSUPPORTED_OPTION", "\"persistence.x\""),
        (r#"{"publish": [{"port": 0}]}"#, "BAD_REQUEST", "publish[0].port"),
        (r#"{"publish": [{"port": 53, "udp": true}]}"#, "UNSUPPORTED_OPTION", "udp"),
        (r#"{"network": {"allow": ["a.com", "a..com"]}}"#, "BAD_REQUEST", "\"a..com\" is not an egress rule"),
        (r#"{"network": {"egress": "all"}}"#, "BAD_REQUEST", "network.egress"),
    ] {
        api.refuses("POST", "/v1/vms", body, code, words).await;
    }
    assert_eq!(api.call("GET", "/v1/vms", "").await.1["totalCount"], 0);
    assert_eq!(api.entries("vms") + api.entries("run"), 0);
}

#[tokio::test]
async fn every_fault_of_a_request_has_a_code_and_a_message() {
    let api = Api::new();
    api.refuses("POST", "/v1/vms/a/fork", &" ".repeat(2 << 20), "TOO_LARGE", "1048576").await;
    let many = ",0".repeat(100_000);
    api.refuses("PUT", "/v1/vms/a/files/b", &format!(r#"{{"a": [0{many}]}}"#), "TOO_LARGE", "100000 values")
        .await;
    api.refuses("PUT", "/v1/vms/a/files/b", &format!(r#"{{"content": "\"{many}"}}"#), "VM_NOT_FOUND", "a")
        .await;
    api.refuses("GET", "/v2", "", "NOT_FOUND", "/v2").await;
    api.refuses("PUT", "/v1/vms", "", "METHOD_NOT_ALLOWED", "PUT").await;
    api.refuses("GET", "/v1/vms/%ff", "", "BAD_REQUEST", "UTF-8").await;
    api.refuses("GET", "/v1/vms?colour=red", "", "UNSUPPORTED_OPTION", "\"colour\"").await;
    api.refuses("GET", "/v1/vms/a?state=running", "", "UNSUPPORTED_OPTION", "\"state\"").await;
    api.refuses("GET", "/v1/vms?limit=many", "", "BAD_REQUEST", "limit").await;
    api.refuses("GET", "/v1/vms?limit=1&limit=2", "", "BAD_REQUEST", "limit").await;
    api.refuses("POST", "/v1/vms/a/kill", r#"{"signal": 9}"#, "UNSUPPORTED_OPTION", "\"signal\"").await;
    api.refuses("POST", "/v1/vms/a/rollback", "", "BAD_REQUEST", "snapshotId").await;
    api.refuses("POST", "/v1/vms/a/fork", r#"{"count": 0}"#, "BAD_REQUEST", "1 to 256").await;
    api.refuses("GET", "/v1/vms/%73napshots", "", "VM_NOT_FOUND", "snapshots").await;
    api.refuses("DELETE", "/v1/vms/ghost", "", "VM_NOT_FOUND", "ghost").await;
    api.refuses("DELETE", "/v1/vms/snapshots/ghost", "", "SNAPSHOT_NOT_FOUND", "ghost").await;
    for verb in ["fork", "snapshot", "suspend", "start", "stop", "kill"] {
        api.refuses("POST", &format!("/v1/vms/ghost/{verb}"), "", "VM_NOT_FOUND", "ghost").await;
    }
}

#[tokio::test]
async fn a_damaged_vm_is_named_as_such_and_can_be_deleted_twice() {
    let api = Api::new();
    let vm = api.add_stopped_vm("a");
    for verb in ["start", "fork", "snapshot"] {
        api.refuses("POST", &format!("/v1/vms/a/{verb}"), "", "DAMAGED", &format!("cannot {verb} a")).await;
    }
    assert_eq!(api.call("GET", "/v1/vms", "").await.1["totalCount"], 1);
    assert_eq!(api.call("GET", "/v1/vms/a/logs", "").await.1, json!({"console": "text"}));
    for _ in 0..2 {
        assert_eq!(api.call("DELETE", "/v1/vms/a", "").await, (200, json!({"id": vm.id})));
    }
    api.refuses("GET", "/v1/vms/a", "", "VM_NOT_FOUND", "was deleted").await;
    assert_eq!(api.entries("vms") + api.entries("snapshots"), 0);
}

#[tokio::test]
async fn a_command_for_a_stopped_vm_is_told_to_start_it() {
    let api = Api::new();
    api.add_stopped_vm("a");
    let error = api.daemon.engine.guest("a", "run a command in").await.err().unwrap();
    assert_eq!(error.message, "cannot run a command in a: it is stopped; start it with `ramet vm start a`");
}

#[tokio::test]
async fn the_policy_of_a_vm_at_rest_is_changed_whole_or_not_at_all() {
    let api = Api::new();
    api.add_stopped_vm("a");
    let change = r#"{"egress": "none", "allow": ["a.com:443"], "networkBytesPerSecond": "1M"}"#;
    let policy = api.call("POST", "/v1/vms/a/network", change).await.1;
    assert_eq!(policy["egress"], json!({"base": "none", "allow": ["a.com:443"], "deny": []}));
    assert_eq!(policy["rateLimits"]["networkBytesPerSecond"], 1 << 20);
    let bad = r#"{"egress": "internet", "remove": ["b.com"]}"#;
    api.refuses("POST", "/v1/vms/a/network", bad, "BAD_REQUEST", "b.com").await;
    assert_eq!(api.call("GET", "/v1/vms/a", "").await.1["network"], policy);
}

#[tokio::test]
async fn a_snapshot_decides_the_size_of_a_vm_made_from_it() {
    let api = Api::new();
    let snapshot = sample_snapshot("s");
    api.daemon.database.begin_snapshot(&snapshot).unwrap();
    api.daemon.database.finish_snapshot(&snapshot.id).unwrap();
    api.refuses("POST", "/v1/vms", r#"{"snapshotId": "s", "cpus": 3}"#, "BAD_REQUEST", "\"cpus\"").await;
}

#[tokio::test]
async fn recovery_undoes_what_a_dead_daemon_left_half_done() {
    let api = Api::new();
    api.add_vm("half-made", &["manifest"]);
    api.daemon.database.delete_vm(&api.add_stopped_vm("half-deleted"), None).unwrap();
    let snapshot = sample_snapshot("half-written");
    api.daemon.database.begin_snapshot(&snapshot).unwrap();
    fs::create_dir(api.daemon.home.snapshot(&snapshot.id)).unwrap();

    api.daemon.engine.recover().await.unwrap().await.unwrap();
    assert_eq!(api.call("GET", "/v1/vms", "").await.1["totalCount"], 0);
    assert_eq!(api.daemon.database.garbage().unwrap(), [""; 0]);
    assert_eq!(api.daemon.database.partial_snapshots().unwrap(), []);
    assert_eq!(api.entries("vms") + api.entries("snapshots"), 0);
}

#[tokio::test]
async fn a_null_is_absent_at_any_depth_but_means_never_as_an_idle_timeout() {
    let api = Api::new();
    api.add_stopped_vm("a");
    let change = async |body| api.call("PATCH", "/v1/vms/a", body).await.1["idleTimeoutSeconds"].clone();
    assert_eq!(change("\u{feff}{\"idleTimeoutSeconds\": 5}").await, 5);
    assert_eq!(change(r#"{"persistence": {"type": "persistent", "priority": null}}"#).await, 5);
    assert_eq!(change(r#"{"idleTimeoutSeconds": null}"#).await, Value::Null);
}

#[tokio::test]
async fn a_bad_request_about_a_guest_is_refused_before_its_vm_is_woken() {
    let api = Api::new();
    let many = json!({"services": vec![json!({"id": "a"}); 33]}).to_string();
    for (method, route, body, code, words) in [
        ("PUT", "files/a", r#"{"content": "!", "encoding": "base64"}"#, "BAD_REQUEST", "base64"),
        ("PUT", "files/a", r#"{"content": "", "mode": "rw"}"#, "BAD_REQUEST", "octal"),
        ("PUT", "files/a", r#"{"content": "", "append": true}"#, "UNSUPPORTED_OPTION", "append"),
        ("GET", "files/a?recursive=true", "", "UNSUPPORTED_OPTION", "recursive"),
        ("DELETE", "files/a?recursive=1", "", "BAD_REQUEST", "recursive"),
        ("DELETE", "files/a/b?recursive=true", "", "VM_NOT_FOUND", "ghost"),
        ("POST", "watch-files", r#"{"timeoutSeconds": 0}"#, "BAD_REQUEST", "timeoutSeconds"),
        ("POST", "systemd/start", r#"{"services": [{"id": "*"}]}"#, "BAD_REQUEST", "cannot name a service"),
        ("POST", "systemd/stop", &many, "BAD_REQUEST", "at most 32"),
        ("POST", "systemd/services", r#"{"name": "a"}"#, "BAD_REQUEST", "exec"),
        ("DELETE", "systemd/services/..%2Fa", "", "BAD_REQUEST", "cannot name a service"),
        ("GET", "systemd/services/a/logs?lines=0", "", "BAD_REQUEST", "lines"),
    ] {
        api.refuses(method, &format!("/v1/vms/ghost/{route}"), body, code, words).await;
    }
}

#[tokio::test]
async fn an_error_is_repeated_where_a_freestyle_client_looks_for_it() {
    let api = Api::new();
    let request = Request::get("/v1/vms/ghost").header("X-Freestyle-SDK", "js").body(Body::empty());
    let (status, reply) = answer(api.daemon.listener(ListenerKind::Unix), request.unwrap()).await;
    let plain = api.call("GET", "/v1/vms/ghost", "").await.1;
    assert_eq!((status, &reply["description"], plain.get("description")), (404, &plain["message"], None));
}

#[tokio::test]
async fn an_error_that_quotes_much_loses_its_middle() {
    let body = json!({"vms": ["é".repeat(100_000)]}).to_string();
    let reply = Api::new().call("POST", "/v1/tokens", &body).await.1;
    let message = reply["message"].as_str().unwrap();
    assert!(
        message.len() < 20_000 && message.starts_with("there is no VM") && message.ends_with("shows them")
    );
}

#[tokio::test]
async fn no_verb_is_admitted_after_a_shutdown() {
    let api = Api::new();
    assert_eq!(api.call("POST", "/v1/shutdown", "").await, (200, json!({"suspended": []})));
    let (status, reply) = api.call("POST", "/v1/vms", "").await;
    assert_eq!((status, &reply["code"]), (503, &json!("SHUTTING_DOWN")));
}
