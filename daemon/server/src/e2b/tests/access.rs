use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use futures_util::stream;
use sha2::{Digest, Sha256};

use super::*;
use crate::e2b::{api, envd};
use ramet_access::refusal;

const METHODS: [&str; 4] = ["GET", "POST", "PUT", "DELETE"];

fn each_operation(paths: Vec<&str>, id: &str) -> Vec<(&'static str, String)> {
    let routes = paths.into_iter().map(|path| path.replace("{id}", id).replace(['{', '*', '}'], ""));
    routes.flat_map(|route| METHODS.map(|method| (method, route.clone()))).collect()
}

/// A wrong, a revoked and an expired one.
async fn dead_tokens(api: &Api, id: &str) -> [String; 3] {
    let (revoked, token_id) = api.token(json!({ "vms": [id] })).await;
    api.daemon.server.access.revoke_token(&token_id, None).await.unwrap();
    let (expired, _) = api.token(json!({ "vms": [id], "expiresInSeconds": 1 })).await;
    std::thread::sleep(std::time::Duration::from_millis(1100));
    ["wrong".into(), revoked, expired]
}

fn assert_refused(reply: Reply, what: impl std::fmt::Debug) {
    let expected = json!({ "code": 401, "message": refusal().message });
    assert_eq!((reply.status, reply.body), (401, expected), "{what:?}");
}

#[tokio::test(start_paused = true)]
async fn every_route_of_the_control_api_needs_the_api_key() {
    let api = Api::new();
    let id = api.add("a", |_, _| {});
    let dead = dead_tokens(&api, &id).await;
    let own = api.own_token(&id);
    let (scoped, _) = api.token(json!({ "vms": [id] })).await;
    let paths = api::supported().map(|(path, _)| path).into_iter().chain(api::UNSUPPORTED).collect();
    for (method, route) in each_operation(paths, &id) {
        assert_refused(api.send(method, &route, &[], "").await, (method, &route));
        for key in dead.iter().chain([&own]) {
            assert_refused(api.send(method, &route, &[(KEY.0, key)], "").await, (method, &route, key));
        }
        assert_eq!(api.send(method, &route, &[(KEY.0, &scoped)], "").await.status, 403, "{method} {route}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_route_of_envd_needs_a_token_for_its_sandbox_and_user() {
    let api = Api::new();
    let id = api.add("a", |_, _| {});
    let other = api.add("b", |_, _| {});
    let wrong =
        [&dead_tokens(&api, &id).await[..], &[api.own_token(&other), KEY.1.into(), String::new()]].concat();
    let (of_other_vm, _) = api.token(json!({ "vms": [other] })).await;
    let (of_ann, _) = api.token(json!({ "vms": [id], "users": ["ann"] })).await;
    let as_root = format!("Basic {}", BASE64_STANDARD.encode("root:"));
    for (method, route) in each_operation(envd::served().into_iter().map(|(path, _)| path).collect(), &id) {
        let route = format!("{route}?username=root");
        let send = async |token: &str| {
            let headers = [("E2b-Sandbox-Id", &*id), ("X-Access-Token", token), ("Authorization", &as_root)];
            api.send(method, &route, &headers, "").await
        };
        assert_refused(api.send(method, &route, &[("E2b-Sandbox-Id", &id), KEY], "").await, (method, &route));
        for token in &wrong {
            assert_refused(send(token).await, (method, &route, token));
        }
        for token in [&of_other_vm, &of_ann] {
            assert_eq!(send(token).await.status, 403, "{method} {route}");
        }
    }
    for token in [&api.own_token(&id), &of_ann] {
        assert_eq!(api.health(&id, token).await, 204);
    }
}

#[tokio::test]
async fn revoking_a_token_ends_its_open_call() {
    let api = Api::new();
    let id = api.add("a", |_, _| {});
    let (token, token_id) = api.token(json!({ "vms": [id] })).await;
    let headers =
        [("E2b-Sandbox-Id", &*id), ("X-Access-Token", &token), ("Content-Type", "application/connect+json")];
    let silence = Body::from_stream(stream::pending::<std::io::Result<Vec<u8>>>());
    let call = api.send("POST", "/process.Process/StreamInput", &headers, silence);
    let mut call = std::pin::pin!(call);
    assert!(futures_util::future::poll_immediate(&mut call).await.is_none());
    api.daemon.server.access.revoke_token(&token_id, None).await.unwrap();
    assert_eq!(call.await.body["error"], json!({ "code": "unauthenticated", "message": refusal().message }));
}

#[tokio::test]
async fn a_signature_holds_for_one_path_user_and_direction_until_it_expires() {
    let api = Api::new();
    // It has no guest, so a request that gets in is answered 502.
    let id = api.add("a", |_, vm| vm.state = VmState::Stopped);
    let status = async |method, query: &str, signed: &str, expiry: &str| {
        let hash = Sha256::digest(format!("{signed}:{}{expiry}", api.own_token(&id)));
        let signature = BASE64_STANDARD_NO_PAD.encode(hash).replace('+', "%2B");
        api.send(method, &format!("/files?{query}&signature=v1_{signature}"), &[], "").await.status
    };
    assert_eq!(status("GET", "path=a", "a:read:", "").await, 502);
    assert_eq!(status("POST", "path=a&username=root", "a:write:root", "").await, 502);
    assert_eq!(status("GET", "path=a&signature_expiration=9999999999", "a:read:", ":9999999999").await, 502);
    assert_eq!(status("POST", "path=a", "a:read:", "").await, 401);
    assert_eq!(status("GET", "path=b", "a:read:", "").await, 401);
    assert_eq!(status("GET", "path=a&username=root", "a:read:", "").await, 401);
    assert_eq!(status("GET", "path=a&signature_expiration=5", "a:read:", ":5").await, 401);
    assert_eq!(status("GET", "path=a", "a:read:", ":5").await, 401);
    assert_eq!(status("POST", "path=a&username=root:read:", "a:write:root:read:", "").await, 400);
}
