//! Tokens and origins, at the TCP port.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::{FutureExt, StreamExt, stream};
use ramet_protocol::limits::{MAX_PROMPT_REFUSALS, MAX_TOKEN_REQUESTS, REFUSAL_DELAY_SECONDS};
use tokio::time::Instant;

use super::*;
use ramet_access::{ActiveGrant, PermitKind};
use ramet_protocol::api::USER_HEADER;

const EXEC: &str = r#"{"command": "id"}"#;

impl Api {
    fn listener(&self, listener: ListenerKind) -> Router {
        self.daemon.listener(listener)
    }

    async fn over_port(
        &self,
        method: &str,
        route: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> (u16, Value) {
        answer(self.listener(ListenerKind::Tcp), request(method, route, headers, body)).await
    }

    async fn with_token(&self, token: &str, route: &str, body: &str) -> (u16, Value) {
        self.over_port("POST", route, &[("Authorization", &format!("Bearer {token}"))], body).await
    }

    /// The secret, and the whole reply.
    pub(super) async fn token(&self, asked: Value) -> (String, Value) {
        let (status, reply) = self.call("POST", "/v1/tokens", &asked.to_string()).await;
        assert_eq!(status, 200, "{reply}");
        (reply["token"].as_str().unwrap().to_owned(), reply)
    }

    pub(super) async fn grant(&self, token: &str, vm: &str) -> ActiveGrant {
        self.daemon
            .server
            .authenticator
            .authenticate(token)
            .await
            .unwrap()
            .admit(&self.daemon.server.access, vm, None)
            .unwrap()
    }
}

fn request(method: &str, route: &str, headers: &[(&str, &str)], body: &str) -> Request<Body> {
    let request = Request::builder().method(method).uri(route);
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    request.body(body.to_owned().into()).unwrap()
}

/// Each operation of the checked-in OpenAPI file, aimed at this VM.
fn operations(vm: &str) -> Vec<(String, String)> {
    let file: Value = serde_json::from_str(include_str!("../../../../../docs/openapi.json")).unwrap();
    let paths = file["paths"].as_object().unwrap().iter().filter(|(path, _)| *path != "/healthz");
    let each = paths.flat_map(|(path, item)| {
        let route = path.replace("{id}", vm).replace("{port}", "1").replace(['{', '}'], "");
        item.as_object().unwrap().keys().map(move |method| (method.to_uppercase(), route.clone()))
    });
    each.collect()
}

#[tokio::test]
async fn every_route_refuses_no_token_another_vms_and_another_users() {
    let api = Api::new();
    let web = api.add_stopped_vm("web");
    let _other = api.add_stopped_vm("other");
    let (of_other_vm, _) = api.token(json!({"vms": ["other"]})).await;
    let (of_bob, _) = api.token(json!({"vms": ["web"], "users": ["bob"]})).await;
    let of_other_vm = format!("Bearer {of_other_vm}");
    let of_bob = format!("Bearer {of_bob}");
    let all = [operations("web"), operations(web.id.as_str())].concat();
    assert!(all.len() > 2 * 80, "{}", all.len());
    for (method, route) in all {
        for (headers, status) in [
            (&[][..], 401),
            (&[("Authorization", &*of_other_vm)], 403),
            (&[("Authorization", &*of_bob), (USER_HEADER, "ann")], 403),
            (&[("Authorization", &*of_bob), (USER_HEADER, "root")], 403),
        ] {
            let (got, reply) = api.over_port(&method, &route, headers, EXEC).await;
            assert_eq!(got, status, "{method} {route} {headers:?}: {reply}");
        }
    }
}

#[tokio::test]
async fn a_token_opens_commands_terminals_and_files_and_nothing_else() {
    let api = Api::new();
    api.add_stopped_vm("web");
    let bearer = format!("Bearer {}", api.token(json!({"vms": ["web"]})).await.0);
    let mut open = std::collections::BTreeSet::new();
    for (method, route) in operations("web") {
        if api.over_port(&method, &route, &[("Authorization", &bearer)], "").await.0 != 403 {
            open.insert(route.trim_start_matches("/v1/vms/web/").split('/').next().unwrap().to_owned());
        }
    }
    let expected = "commands exec exec-await files mkdir pack pty stat terminals unpack watch-files";
    assert_eq!(Vec::from_iter(open).join(" "), expected);
    for route in
        ["/v1/vms/web/files/../fork", "/v1/vms/web/exec/../kill", "/v1/vms/web%2Ffork%3F/exec", "//v1/vms"]
    {
        let (status, reply) = api.over_port("POST", route, &[("Authorization", &bearer)], "").await;
        assert!(matches!(status, 403..=405), "{route}: {reply}");
    }
    assert_eq!(api.call("GET", "/v1/vms", "").await.1["totalCount"], 1);
}

#[tokio::test]
async fn a_user_in_a_body_is_checked_and_one_that_is_left_out_is_never_root() {
    let api = Api::new();
    api.add_stopped_vm("web");
    let (token, _) = api.token(json!({"vms": ["web"], "users": ["ann", "bob"]})).await;
    for route in ["/v1/vms/web/exec-await", "/v1/vms/web/commands"] {
        // A stopped VM answers 409 to whoever gets as far as that.
        for (user, status) in [("bob", 409), ("root", 403), ("0", 403), ("ann:root", 403), ("", 403)] {
            let body = json!({"command": "id", "user": user}).to_string();
            assert_eq!(api.with_token(&token, route, &body).await.0, status, "{route} {user}");
        }
    }
    assert_eq!(api.grant(&token, "web").await.user.as_deref(), Some("ann"));
    let (token, _) = api.token(json!({"vms": ["web"], "users": ["ann", "root"]})).await;
    assert_eq!(api.grant(&token, "web").await.user.as_deref(), Some("root"));
}

#[tokio::test]
async fn wrong_expired_and_revoked_tokens_get_one_refusal_wherever_they_are_put() {
    let api = Api::new();
    api.add_stopped_vm("web");
    let (good, _) = api.token(json!({"vms": ["web"]})).await;
    let (revoked, _) = api.token(json!({"vms": ["web"]})).await;
    let (expired, _) = api.token(json!({"vms": ["web"], "expiresInSeconds": 1})).await;
    assert_eq!(api.call("DELETE", &format!("/v1/tokens/{revoked}"), "").await.0, 200);
    if let Ok(grant) = api
        .daemon
        .server
        .authenticator
        .authenticate(&expired)
        .await
        .and_then(|who| who.admit(&api.daemon.server.access, "web", None))
    {
        assert_eq!(grant.revoked().await.code, Code::Unauthorized);
    }

    let route = "/v1/vms/web/exec-await";
    let refusal = api.over_port("POST", route, &[], EXEC).await;
    for (name, prefix) in [
        ("Authorization", "Bearer "),
        ("X-Freestyle-Identity-Access-Token", ""),
        ("Sec-WebSocket-Protocol", "ramet, ramet.bearer."),
    ] {
        for listener in [ListenerKind::Tcp, ListenerKind::Unix] {
            let ask = |token: &str| {
                answer(
                    api.listener(listener),
                    request("POST", route, &[(name, &format!("{prefix}{token}"))], EXEC),
                )
            };
            assert_eq!(ask(&good).await.1["code"], "WRONG_STATE");
            for bad in [&revoked, &expired, &good[..good.len() - 1], &good[1..], "", "a b"] {
                assert_eq!(ask(bad).await, refusal, "{name}");
            }
        }
    }
    assert_eq!(api.call("GET", "/v1/tokens", "").await.1["tokens"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn a_token_cannot_tell_which_vms_exist_and_does_not_follow_a_name() {
    let api = Api::new();
    api.add_stopped_vm("web");
    let (token, _) = api.token(json!({"vms": ["web"]})).await;
    api.call("DELETE", "/v1/vms/web", "").await;
    let absent = api.with_token(&token, "/v1/vms/web/exec-await", EXEC).await;
    api.add_stopped_vm("web");
    assert_eq!(api.with_token(&token, "/v1/vms/web/exec-await", EXEC).await, absent);
    assert_eq!(absent.0, 403);
    assert_eq!(api.call("GET", "/v1/tokens", "").await.1["tokens"][0]["grants"], json!([]));
}

#[tokio::test]
async fn a_token_outlasts_a_restart_and_is_on_no_disk() {
    let api = Api::new();
    api.add_stopped_vm("web");
    let asked = || request("POST", "/v1/tokens", &[("Idempotency-Key", "k")], r#"{"vms": ["web"]}"#);
    let token =
        answer(api.listener(ListenerKind::Unix), asked()).await.1["token"].as_str().unwrap().to_owned();
    assert_eq!(answer(api.listener(ListenerKind::Unix), asked()).await.1["code"], "KEY_CONFLICT");
    for name in ["ramet.db", "ramet.db-wal"] {
        let stored = fs::read(api.home.path().join(name)).unwrap();
        assert!(!String::from_utf8_lossy(&stored).contains(&token[8..]), "{name}");
    }
    assert_eq!(api.restarted().await.with_token(&token, "/v1/vms/web/exec-await", EXEC).await.0, 409);
}

#[tokio::test]
async fn each_way_to_take_a_right_away_ends_an_open_grant_and_no_other_change_does() {
    let api = Api::new();
    api.add_stopped_vm("web");
    for (method, rest, body) in [
        ("DELETE", "", ""),
        ("DELETE", "/tokens/TOKEN", ""),
        ("DELETE", "/permissions/vm/web", ""),
        ("PUT", "/permissions/vm/web", r#"{"allowedUsers": ["bob"]}"#),
    ] {
        let identity = api.call("POST", "/identity/v1/identities", "").await.1;
        let base = format!("/identity/v1/identities/{}", identity["id"].as_str().unwrap());
        let grant_route = format!("{base}/permissions/vm/web");
        let token = api.call("POST", &format!("{base}/tokens"), "").await.1;
        api.call("POST", &grant_route, r#"{"allowedUsers": ["ann"]}"#).await;
        let grant = api.grant(token["token"].as_str().unwrap(), "web").await;
        let mut revoked = Box::pin(grant.revoked());
        assert!((&mut revoked).now_or_never().is_none());

        let wider = api.call("PUT", &grant_route, r#"{"allowedUsers": ["bob", "ann"]}"#).await.1;
        assert_eq!(
            api.call("GET", &format!("{base}/permissions/vm?limit=5"), "").await.1["permissions"],
            json!([wider])
        );
        assert!((&mut revoked).now_or_never().is_none());
        let route = base + &rest.replace("TOKEN", token["id"].as_str().unwrap());
        assert_eq!(api.call(method, &route, body).await.0, 200, "{route}");
        assert_eq!(revoked.now_or_never().unwrap().code, Code::Unauthorized, "{route}");
    }
    assert_eq!(api.call("GET", "/identity/v1/identities?offset=1&limit=1", "").await.1["total"], 3);
}

#[tokio::test]
async fn revoking_ends_a_request_under_way_and_cuts_a_stream() {
    let api = Api::new();
    api.add_stopped_vm("web");
    let (token, made) = api.token(json!({"vms": ["web"]})).await;
    static IS_READ: AtomicBool = AtomicBool::new(false);
    let endless = || Body::from_stream(stream::pending::<Result<String, Error>>());
    let noticed = stream::poll_fn(|_| {
        IS_READ.store(true, Ordering::Relaxed);
        std::task::Poll::<Option<Result<String, Error>>>::Pending
    });
    let upload = request("PUT", "/v1/vms/web/files/a", &[("Authorization", &format!("Bearer {token}"))], "");
    let mut upload =
        Box::pin(answer(api.listener(ListenerKind::Tcp), upload.map(|_| Body::from_stream(noticed))));
    let mut download = auth::until_revoked(endless(), api.grant(&token, "web").await).into_data_stream();
    assert!((&mut upload).now_or_never().is_none() && IS_READ.load(Ordering::Relaxed));

    api.call("DELETE", &format!("/v1/tokens/{}", made["id"].as_str().unwrap()), "").await;
    assert_eq!(upload.await.0, 401);
    assert!(download.next().await.unwrap().is_err());
    assert_eq!(api.call("GET", "/identity/v1/identities?includeManaged=true", "").await.1["total"], 0);
}

#[tokio::test]
async fn an_identity_has_idempotency_keys_of_its_own() {
    let api = Api::new();
    api.add_stopped_vm("web");
    let bearer = format!("Bearer {}", api.token(json!({"vms": ["web"]})).await.0);
    for (bearer, body) in [("Bearer key", EXEC), (&bearer, r#"{"command": "other"}"#)] {
        let headers = [("Authorization", bearer), ("Idempotency-Key", "k")];
        assert_eq!(
            api.over_port("POST", "/v1/vms/web/exec-await", &headers, body).await.1["code"],
            "WRONG_STATE"
        );
    }
}

#[tokio::test]
async fn a_bad_request_for_a_token_makes_none() {
    let api = Api::new();
    api.add_stopped_vm("web");
    for (body, code, words) in [
        (r#"{"vms": []}"#, "BAD_REQUEST", "1 to 1000"),
        (r#"{"vms": ["web", "ghost"]}"#, "VM_NOT_FOUND", "ghost"),
        (r#"{"vms": ["web"], "users": []}"#, "BAD_REQUEST", "1 to 64"),
        (r#"{"vms": ["web"], "users": ["a b"]}"#, "BAD_REQUEST", "Linux user"),
        (r#"{"vms": ["web"], "expiresInSeconds": 18446744073709551615}"#, "BAD_REQUEST", "10 years"),
    ] {
        api.refuses("POST", "/v1/tokens", body, code, words).await;
    }
    api.refuses("POST", "/identity/v1/identities/ghost/tokens", "", "NOT_FOUND", "ghost").await;
    assert_eq!(api.call("GET", "/identity/v1/identities?includeManaged=true", "").await.1["total"], 0);
}

#[tokio::test(start_paused = true)]
async fn guessing_is_slowed_and_locks_nobody_out() {
    let api = Api::new();
    let began = Instant::now();
    for _ in 0..MAX_PROMPT_REFUSALS {
        api.daemon.server.authenticator.authenticate("guess").await.unwrap_err();
    }
    api.daemon.server.authenticator.authenticate("key").await.unwrap();
    assert_eq!(began.elapsed(), Duration::ZERO);
    api.daemon.server.authenticator.authenticate("guess").await.unwrap_err();
    assert_eq!(began.elapsed().as_secs(), REFUSAL_DELAY_SECONDS);
}

#[tokio::test]
async fn only_the_daemons_own_page_and_listed_origins_use_the_api() {
    let config = Config::parse("corsOrigins = ['HTTPS://App.example:443/']").unwrap();
    let api = Api::configured(tempfile::tempdir().unwrap(), config);
    let ask = async |method, origin| {
        let headers = [
            ("Host", "localhost:7000"),
            ("Origin", origin),
            ("Authorization", if method == "GET" { "Bearer key" } else { "" }),
            ("Access-Control-Request-Method", "GET"),
            ("Access-Control-Request-Headers", "authorization"),
        ];
        let reply =
            api.listener(ListenerKind::Tcp).oneshot(request(method, "/v1/vms", &headers, "")).await.unwrap();
        (
            reply.status().as_u16(),
            reply.headers().get("Access-Control-Allow-Origin").is_some_and(|named| named == origin),
        )
    };
    assert_eq!(ask("GET", "http://localhost:7000").await, (200, false));
    assert_eq!(ask("GET", "https://app.example").await, (200, true));
    assert_eq!(ask("OPTIONS", "https://app.example").await, (204, true));
    for origin in [
        "http://localhost:7001",
        "http://80-web.localhost:7000",
        "http://app.example",
        "https://app.example.x",
        "null",
    ] {
        assert_eq!([ask("GET", origin).await, ask("OPTIONS", origin).await], [(403, false); 2], "{origin}");
    }
    for origin in ["*", "app.example", "https://*.example", "https://a.example/path"] {
        assert!(Config::parse(&format!("corsOrigins = ['{origin}']")).unwrap_err().message.contains(origin));
    }
}

#[tokio::test]
async fn a_request_with_a_key_that_waits_for_its_vm_is_dropped_when_its_token_is_revoked() {
    let api = Api::new();
    let vm = api.add_stopped_vm("web");
    let (token, _) = api.token(json!({"vms": ["web"]})).await;
    let _busy = api.daemon.engine.lock_vm(&vm.id).await;
    let headers = [("Authorization", &*format!("Bearer {token}")), ("Idempotency-Key", "k")];
    let mut waiting = Box::pin(api.over_port("POST", "/v1/vms/web/exec-await", &headers, EXEC));
    assert!((&mut waiting).now_or_never().is_none());
    let identity = api.grant(&token, "web").await.identity().unwrap().to_owned();
    api.call("DELETE", &format!("/v1/tokens/{token}"), "").await;
    assert_eq!(waiting.await.0, 401);
    // The request's own task holds a permit for as long as it goes on.
    let all = (0..MAX_TOKEN_REQUESTS).map(|_| api.daemon.server.permits.take(&identity, PermitKind::Request));
    tokio::time::timeout(Duration::from_secs(60), futures_util::future::join_all(all)).await.unwrap();
}
