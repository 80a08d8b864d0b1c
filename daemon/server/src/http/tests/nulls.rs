//! The fields whose null takes a setting away.

use super::*;

#[tokio::test]
async fn a_null_takes_away_each_limit_of_a_budget() {
    let api = Api::new();
    api.add_stopped_vm("web");
    let change = async |body: Value| {
        let (status, budget) = api.call("PATCH", "/v1/vms/web/budget", &body.to_string()).await;
        assert_eq!(status, 200, "{budget}");
        budget["limits"].as_object().unwrap().values().filter(|limit| !limit.is_null()).count()
    };
    let all = json!({"time": "1h", "cpu": "1h", "commands": 5, "forks": 5, "network": "1G", "cost": "1"});
    assert_eq!(change(all.clone()).await, 6);
    for (kind, left) in all.as_object().unwrap().keys().zip((0..6).rev()) {
        assert_eq!(change(json!({kind: null, "grace": null})).await, left, "{kind}");
    }
}

#[tokio::test]
async fn a_null_ends_each_rule_of_time() {
    let api = Api::new();
    api.add_stopped_vm("web");
    for seconds in [json!(60), Value::Null] {
        let rules = json!({"everySeconds": seconds, "maxAgeSeconds": seconds, "keep": null});
        let body = json!({"idleTimeoutSeconds": seconds, "checkpoints": rules}).to_string();
        let (status, vm) = api.call("PATCH", "/v1/vms/web", &body).await;
        assert_eq!(status, 200, "{vm}");
        for field in ["/idleTimeoutSeconds", "/checkpoints/everySeconds", "/checkpoints/maxAgeSeconds"] {
            assert_eq!(vm.pointer(field), Some(&seconds), "{field}");
        }
    }
}
