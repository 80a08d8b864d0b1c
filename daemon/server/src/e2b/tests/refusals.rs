use ramet_protocol::limits::{MAX_API_BODY_BYTES, MAX_RPC_MESSAGE_BYTES};

use super::*;

const STREAM: &str = "application/connect+json";

fn envelope(text: &str) -> Vec<u8> {
    [&[0][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

#[tokio::test]
async fn the_control_api_names_what_it_refuses() {
    let api = Api::new();
    let id = api.add("a", |_, _| {});
    let both = json!({ "allowOut": ["192.0.2.1"], "denyOut": ["192.0.2.0/24"] });
    for (operation, body, status, words) in [
        ("POST /v2/sandboxes", json!({ "mcp": {} }), 400, "\"mcp\""),
        ("POST /v2/sandboxes", json!({ "network": { "rules": {} } }), 400, "\"network.rules\""),
        ("POST /v2/sandboxes", json!({ "network": both }), 400, "allowOut with denyOut"),
        ("POST /v2/sandboxes", json!({ "network": { "denyOut": ["a b"] } }), 400, "denyOut: "),
        ("POST /v2/sandboxes", json!({ "timeout": u64::MAX }), 400, "timeout is at most"),
        ("POST /v2/sandboxes", json!({ "timeout": -1 }), 400, "timeout: "),
        ("POST /v2/sandboxes", json!({ "autoResume": { "enabled": true } }), 400, "needs autoPause"),
        ("POST /v2/sandboxes", json!({ "metadata": { "a": "b".repeat(70_000) } }), 400, "metadata is over"),
        ("POST /v2/sandboxes", json!({ "templateID": "a".repeat(MAX_API_BODY_BYTES) }), 413, "at most"),
        ("POST /v2/sandboxes", json!({ "templateID": "snap-000000000000" }), 404, "no snapshot"),
        ("POST /v2/sandboxes?dry=1", json!({}), 400, "\"dry\""),
        ("POST /v2/sandboxes/ID/connect", json!({ "cpuCount": 2 }), 400, "\"cpuCount\""),
        ("POST /v2/sandboxes/none/connect", json!({}), 404, "no sandbox \"none\""),
        ("POST /sandboxes/ID/fork", json!({ "count": 0 }), 400, "count is 1 to"),
        ("POST /sandboxes/ID/snapshots", json!({ "memory": false }), 400, "memory: false"),
        ("POST /sandboxes/ID/snapshots", json!({ "name": "team/a:v2" }), 400, "name: "),
        ("GET /v2/sandboxes?state=odd", Value::Null, 400, "not \"odd\""),
        ("GET /v2/sandboxes?limit=101", Value::Null, 400, "limit is 1 to 100"),
        ("GET /v2/sandboxes?nextToken=a", Value::Null, 400, "nextToken"),
        ("GET /sandboxes/ID/metrics?start=1", Value::Null, 501, "/metrics"),
        ("GET /templates/a", Value::Null, 501, "GET /templates/a"),
        ("POST /v3/templates", json!({}), 501, "POST /v3/templates"),
    ] {
        let (method, route) = operation.split_once(' ').unwrap();
        let reply = api.control(method, &route.replace("ID", &id), body).await;
        let message = reply.body["message"].as_str().unwrap_or_default();
        assert!(reply.body["code"] == status && message.contains(words), "{operation}: {}", reply.body);
        assert_eq!(reply.status, status);
    }
    assert_eq!(api.daemon.database.due_sandboxes(u64::MAX >> 1).unwrap().len(), 1, "none was left behind");
}

#[tokio::test]
async fn a_call_that_cannot_be_read_is_refused_before_its_guest_is_woken() {
    let api = Api::new();
    let id = api.add("a", |_, _| {});
    let token = api.own_token(&id);
    let json = "application/json";
    let huge = [0, 255, 255, 255, 255].to_vec();
    for (method, kind, body, code, words) in [
        ("List", "application/proto", Vec::new(), "unimplemented", "application/proto"),
        ("List", json, b"{".to_vec(), "invalid_argument", "not valid JSON"),
        ("SendInput", json, vec![b' '; MAX_RPC_MESSAGE_BYTES + 1], "invalid_argument", "at most"),
        ("SendSignal", json, br#"{"process":{"tag":"a"}}"#.to_vec(), "invalid_argument", "process.tag"),
        ("Start", STREAM, envelope(r#"{"process":{},"tag":"a"}"#), "invalid_argument", "\"tag\""),
        ("Start", STREAM, envelope(r#"{"pty":{"size":{"cols":70000}}}"#), "invalid_argument", "cols"),
        ("Start", STREAM, Vec::new(), "invalid_argument", "no message"),
        ("Start", STREAM, envelope("{}")[..6].to_vec(), "invalid_argument", "cut short"),
        ("Start", STREAM, [1, 0, 0, 0, 0].to_vec(), "invalid_argument", "flags 1"),
        ("Start", STREAM, huge, "invalid_argument", "at most"),
        ("StreamInput", STREAM, envelope(r#"{"keepalive":{}}"#), "invalid_argument", "must be start"),
    ] {
        let headers = [("E2b-Sandbox-Id", &*id), ("X-Access-Token", &token), ("Content-Type", kind)];
        let reply = api.send("POST", &format!("/process.Process/{method}"), &headers, body).await.body;
        let error = reply.get("error").unwrap_or(&reply);
        assert!(
            error["code"] == code && error["message"].as_str().unwrap().contains(words),
            "{words}: {reply}"
        );
    }
    for (header, words) in [
        (("X-Metadata-Owner", "a"), "x-metadata-owner"),
        (("Content-Encoding", "br"), "Content-Encoding: br"),
        (("Content-Type", "text/plain"), "multipart"),
        (("E2b-Sandbox-Port", "8080"), "E2b-Sandbox-Port"),
        (("Connect-Timeout-Ms", "soon"), "Connect-Timeout-Ms"),
    ] {
        let headers = [("E2b-Sandbox-Id", &*id), ("X-Access-Token", &token), header];
        let reply = api.send("POST", "/files?path=a", &headers, "").await;
        assert!(
            reply.status == 400 && reply.body["message"].as_str().unwrap().contains(words),
            "{}",
            reply.body
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_request_is_read_to_its_end_or_its_connection_is_closed() {
    use futures_util::stream;
    let api = Api::new();
    let closes = async |body: Body| {
        api.send("GET", "/sandboxes/ghost", &[("X-API-Key", "key")], body)
            .await
            .headers
            .contains_key("Connection")
    };
    let chunk = || std::io::Result::Ok(vec![0; 1 << 16]);
    assert!(!closes(Body::from_stream(stream::iter([chunk(), chunk()]))).await);
    assert!(api.send("POST", "/files", &[], Body::empty()).await.headers.contains_key("Connection"));
    assert!(closes(Body::from_stream(stream::repeat_with(chunk))).await);
    assert!(closes(Body::from_stream(stream::pending::<std::io::Result<Vec<u8>>>())).await);
}
