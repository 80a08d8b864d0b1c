//! The rules of `Idempotency-Key`, around a handler that does what each test tells it to.

use axum::Extension;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures_util::future::join_all;
use ramet_protocol::api::{UPDATES_TYPE, Update};
use ramet_protocol::limits::MAX_STORED_REPLY_BYTES;
use tokio::sync::{mpsc, oneshot};

use super::*;
use crate::http::extract::CurrentAttempt;
use crate::http::idempotency::{HoldsSecret, once};
use crate::idempotency::KEY_HEADER;
use ramet_store::Attempt;

type Calls = mpsc::UnboundedReceiver<(Attempt, oneshot::Sender<Response>)>;

fn puppet(api: &Api) -> (Router, Calls) {
    let (tell, calls) = mpsc::unbounded_channel();
    let handler = async move |CurrentAttempt(attempt): CurrentAttempt| {
        let (answer, answered) = oneshot::channel::<Response>();
        assert!(tell.send((attempt, answer)).is_ok());
        answered.await.unwrap()
    };
    let layer = middleware::from_fn_with_state(api.daemon.server.replies.clone(), once);
    (Router::new().route("/v1/vms", post(handler)).route_layer(layer), calls)
}

fn keyed(method: &str, route: &str, key: &str, body: &str) -> Request<Body> {
    Request::builder().method(method).uri(route).header(KEY_HEADER, key).body(body.to_owned().into()).unwrap()
}

fn send(router: &Router, key: &str, body: &str) -> tokio::task::JoinHandle<(u16, Value)> {
    tokio::spawn(answer(router.clone(), keyed("POST", "/v1/vms", key, body)))
}

async fn reply(calls: &mut Calls, reply: impl IntoResponse) -> Attempt {
    let (attempt, answer) = calls.recv().await.unwrap();
    answer.send(reply.into_response()).unwrap();
    attempt
}

fn made() -> axum::Json<Value> {
    axum::Json(json!("made"))
}

#[tokio::test]
async fn repeats_wait_for_the_first_even_if_its_client_has_left() {
    let api = Api::new();
    let (router, mut calls) = puppet(&api);
    let first = send(&router, "k", r#"{"a": 1, "b": 2}"#);
    let (_, answer) = calls.recv().await.unwrap();
    first.abort();
    let repeats = join_all([0; 8].map(|_| send(&router, "k", r#"{"b":2,"a":1}"#)));
    let (status, other) = send(&router, "k", r#"{"a": 2, "b": 2}"#).await.unwrap();
    assert_eq!((status, &other["code"]), (409, &json!("KEY_CONFLICT")));

    answer.send(made().into_response()).unwrap();
    repeats.await.into_iter().for_each(|reply| assert_eq!(reply.unwrap(), (200, json!("made"))));
    assert!(calls.is_empty());
}

#[tokio::test]
async fn a_failure_that_may_pass_is_tried_again_with_the_same_ids_after_a_restart() {
    let api = Api::new();
    let (router, mut calls) = puppet(&api);
    let (failed, first) =
        tokio::join!(send(&router, "k", ""), reply(&mut calls, Error::new(Code::NoMemory, "")));
    assert_eq!((failed.unwrap().0, first.is_retry()), (429, false));
    let ids = (first.vm_id(0), first.snapshot_id(), first.command_id(0));
    drop((router, first));

    let api = api.restarted().await;
    let (router, mut calls) = puppet(&api);
    let (done, second) = tokio::join!(send(&router, "k", ""), reply(&mut calls, made()));
    assert_eq!((done.unwrap().0, second.is_retry()), (200, true));
    assert_eq!((second.vm_id(0), second.snapshot_id(), second.command_id(0)), ids);
    let (_, other) = tokio::join!(send(&router, "another", ""), reply(&mut calls, made()));
    assert!(other.vm_id(0) != ids.0 && second.vm_id(1) != ids.0);
}

#[tokio::test]
async fn a_reply_that_is_too_large_or_secret_is_not_kept_and_its_request_not_done_again() {
    let api = Api::new();
    let (router, mut calls) = puppet(&api);
    let large = axum::Json("x".repeat(MAX_STORED_REPLY_BYTES)).into_response();
    for (key, first) in [("large", large), ("secret", (Extension(HoldsSecret), made()).into_response())] {
        assert_eq!(tokio::join!(send(&router, key, ""), reply(&mut calls, first)).0.unwrap().0, 200);
        let repeat = send(&router, key, "").await.unwrap().1;
        assert!(repeat["message"].as_str().unwrap().contains("HTTP 200"), "{repeat}");
    }
}

#[tokio::test]
async fn the_result_of_a_stream_that_nobody_read_is_given_again_in_either_form() {
    let api = Api::new();
    let (router, mut calls) = puppet(&api);
    let done = updates::line(&Update::Done { result: json!("made") });
    let lines = updates::line(&Update::Notice { message: "wait".into() }) + &done;
    let request = || {
        let mut request = keyed("POST", "/v1/vms", "k", "");
        request.headers_mut().insert("Accept", UPDATES_TYPE.parse().unwrap());
        router.clone().oneshot(request)
    };
    drop(tokio::join!(request(), reply(&mut calls, ([("content-type", UPDATES_TYPE)], lines))));
    assert_eq!(send(&router, "k", "").await.unwrap(), (200, json!("made")));
    assert_eq!(to_bytes(request().await.unwrap().into_body(), 1000).await.unwrap(), done);
}

#[tokio::test]
async fn a_repeat_after_a_restart_does_not_delete_the_next_vm_of_that_name() {
    let api = Api::new();
    let delete = async |api: &Api, route| answer(api.daemon.api(), keyed("DELETE", route, "k", "")).await;
    let first = api.add_stopped_vm("a");
    assert_eq!(delete(&api, "/v1/vms/a").await, (200, json!({"id": first.id})));
    let api = api.restarted().await;
    api.add_stopped_vm("a");
    assert_eq!(delete(&api, "/v1/vms/a").await, (200, json!({"id": first.id})));
    assert_eq!(delete(&api, "/v1/vms/b").await.1["code"], "KEY_CONFLICT");
    assert_eq!(api.call("GET", "/v1/vms/a", "").await.0, 200);
}

#[tokio::test]
async fn neither_a_key_nor_a_secret_in_its_request_is_stored() {
    let api = Api::new();
    for (key, body) in
        [("private-key-1", r#"{"value": "hunter2"}"#), ("private-key-2", r#"{"value": 31337313}"#)]
    {
        answer(api.daemon.api(), keyed("PUT", "/v1/secrets/A", key, body)).await;
        let record =
            api.daemon.database.request(&blake3::hash(key.as_bytes()).to_string(), 0).unwrap().unwrap();
        let stored = record.fingerprint + &String::from_utf8(record.reply.unwrap_or_default()).unwrap();
        assert!(!stored.contains("hunter2") && !stored.contains("31337313"), "{stored}");
    }
    for key in ["", &"k".repeat(256)] {
        assert_eq!(answer(api.daemon.api(), keyed("POST", "/v1/vms", key, "")).await.0, 400);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_holds_its_vm_awake_only_while_its_client_or_a_repeat_waits() {
    let api = Api::new();
    let activity = Arc::new(ramet_machine::activity::Activity::default());
    let held = activity.clone();
    let handler = async move || {
        let _hold = ramet_machine::audience::hold(&held);
        std::future::pending::<()>().await;
    };
    let layer = middleware::from_fn_with_state(api.daemon.server.replies.clone(), once);
    let router = Router::new().route("/v1/vms", post(handler)).route_layer(layer);
    let is_held = async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        activity.quiet_for().is_zero()
    };
    for _ in 0..2 {
        let client = send(&router, "k", "");
        assert!(is_held().await);
        client.abort();
        assert!(!is_held().await);
    }
}
