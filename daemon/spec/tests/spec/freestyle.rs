//! Bodies in the shapes that Freestyle's clients send.

use ramet_protocol::api::Code;
use ramet_protocol::size::{MIB, Size};
use ramet_spec::Base;
use serde_json::json;

use super::*;

#[test]
fn their_names_give_the_same_plan_as_ours() {
    let files = json!({"/a": {"content": "b"}});
    let repos = json!([{"repo": "c/d", "path": "/d", "rev": null}]);
    let services = json!([{"name": "e", "mode": "service", "exec": ["f"], "after": null}]);
    let ours = plan(json!({
        "cpus": 2, "memory": "512M", "disk": "16G", "publish": [{"port": 3000}],
        "apt": ["jq"], "files": files, "repos": repos, "services": services,
    }));
    let theirs = json!({
        "vcpuCount": 2, "memSizeGb": 0.5, "rootfsSizeGb": 16, "ports": [{"port": 443, "targetPort": 3000}],
        "aptDeps": ["jq"], "additionalFiles": files, "git": {"config": {}, "repos": repos},
        "systemd": {"services": services}, "domains": [],
    });
    assert_eq!(ours.memory, Some(Size(512 * MIB)));
    for body in [json!({"spec": {"snapshot": theirs, "name": null}}), json!({"template": theirs}), theirs] {
        assert_eq!(plan(body), ours);
    }
}

#[test]
fn a_snapshot_named_at_any_depth_is_under_all_layers() {
    let inner = json!({"snapshot": {"aptDeps": ["a"]}, "skipCache": true, "idleTimeoutSeconds": null});
    let plan = plan(json!({"snapshotId": "base", "spec": {"snapshot": inner}, "users": [{"name": "b"}]}));
    assert_eq!((&plan.base, titles(&plan)), (&Base::Snapshot("base".into()), vec!["packages", "users"]));
    assert_eq!((plan.skip_cache, plan.life().idle_timeout_seconds), (true, Some(None)));
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (body, name) in [
        (json!({"domains": [{"domain": "a.example"}]}), "domains"),
        (json!({"ports": [{"port": 443, "targetPort": 1, "protocol": "udp"}]}), "udp"),
        (json!({"ports": [{"port": 80, "targetPort": 1}]}), "not 80"),
        (json!({"gitRepos": [{"repo": "0b1c2d3e-aaaa", "path": "/a"}]}), "hosted repository"),
    ] {
        assert_refused(&body, name);
        assert_eq!(try_plan(body.to_string()).unwrap_err().code, Code::UnsupportedOption);
    }
    assert_refused(json!({"nics": []}), "`nics`");
}
