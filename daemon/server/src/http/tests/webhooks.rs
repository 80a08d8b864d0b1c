//! Webhooks, with real receivers on loopback that check each message with the official library.

use std::net::Ipv4Addr;

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use ramet_protocol::api::EventKind::{self, *};
use ramet_protocol::api::Webhook;
use ramet_protocol::limits::MAX_WEBHOOKS;
use tokio::net::TcpSocket;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::*;

const VM: &str = "vm-000000000001";
const TIMEOUT: Duration = Duration::from_secs(60);

/// A port that refuses connections until [`Receiver::on`] listens on it.
fn port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

struct Receiver(mpsc::UnboundedReceiver<Call>, standardwebhooks::Webhook);

struct Call {
    uri: Uri,
    headers: HeaderMap,
    text: String,
    reply: oneshot::Sender<Response>,
}

impl Receiver {
    fn on(socket: TcpSocket, secret: &str) -> Self {
        let (sender, calls) = mpsc::unbounded_channel();
        let take = move |uri, headers, text| async move {
            let (reply, replied) = oneshot::channel();
            sender.send(Call { uri, headers, text, reply }).ok().unwrap();
            replied.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
        };
        tokio::spawn(axum::serve(socket.listen(16).unwrap(), Router::new().fallback(take)).into_future());
        Self(calls, standardwebhooks::Webhook::new(secret).unwrap())
    }

    async fn next(&mut self) -> Call {
        let call = timeout(TIMEOUT, self.0.recv()).await.unwrap().unwrap();
        self.1.verify(call.text.as_bytes(), &call.headers).unwrap();
        call
    }

    async fn take(&mut self) -> Value {
        self.next().await.answer(StatusCode::NO_CONTENT)
    }
}

impl Call {
    fn answer(self, reply: impl IntoResponse) -> Value {
        self.reply.send(reply.into_response()).unwrap();
        serde_json::from_str(&self.text).unwrap()
    }
}

impl Api {
    /// Returns its route and its secret.
    async fn add_webhook(&self, request: Value) -> (String, String) {
        let (status, new) = self.call("POST", "/v1/webhooks", &request.to_string()).await;
        assert_eq!(status, 200, "{new}");
        (format!("/v1/webhooks/{}", new["id"].as_str().unwrap()), new["secret"].as_str().unwrap().into())
    }

    async fn add_receiver(&self, mut request: Value) -> (String, Receiver) {
        let (socket, address) = port();
        request["url"] = format!("http://{address}/").into();
        let (route, secret) = self.add_webhook(request).await;
        (route, Receiver::on(socket, &secret))
    }

    async fn first_webhook_when(&self, is_so: impl Fn(&Webhook) -> bool) -> Webhook {
        let wait = async {
            loop {
                match self.daemon.engine.list_webhooks().unwrap().remove(0) {
                    webhook if is_so(&webhook) => return webhook,
                    _ => sleep(Duration::from_millis(5)).await,
                }
            }
        };
        timeout(TIMEOUT, wait).await.unwrap()
    }

    fn happen(&self, kinds: &[EventKind]) {
        kinds.iter().for_each(|kind| self.daemon.engine.journal().announce(*kind, VM, None));
    }
}

#[test]
fn a_receiver_that_is_down_across_a_restart_gets_every_event_in_order_and_signed() {
    // Each daemon has a runtime of its own, whose end ends its senders.
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (socket, address) = port();
    let (api, secret) = runtime().block_on(build_up_a_backlog(&address));
    runtime().block_on(deliver_after_a_restart(api, socket, secret));
}

/// Also returns the webhook's secret.
async fn build_up_a_backlog(address: &str) -> (Api, String) {
    let api = Api::new();
    api.happen(&[Created]);
    let (_, secret) =
        api.add_webhook(json!({"url": format!("http://me:hush%21@{address}/hush?key=hush")})).await;
    (0..50).for_each(|step| {
        api.daemon.engine.journal().announce(Progress, VM, Some(&format!("step \"{step}\" é")))
    });
    api.first_webhook_when(|webhook| webhook.failures > 0).await;
    let status = api.call("GET", "/v1/status", "").await.1["webhooks"][0].take();
    assert_eq!((&status["backlog"], &status["url"]), (&json!(50), &json!(format!("http://{address}"))));
    assert!(status["lastError"].as_str().unwrap().contains("refused"), "{status}");
    assert!(!status.to_string().contains("hush") && !status.to_string().contains(&secret));
    assert_eq!(
        api.call("GET", "/v1/webhooks", "").await.1["webhooks"][0]["url"],
        format!("http://{address}/hush")
    );
    let metrics = api.scrape().await;
    let id = &status["id"];
    for line in [format!("backlog{{webhook={id}}} 50\n"), format!("up{{webhook={id}}} 0\n")] {
        assert!(metrics.contains(&format!("ramet_webhook_{line}")), "{metrics}");
    }

    (api, secret)
}

async fn deliver_after_a_restart(api: Api, socket: TcpSocket, secret: String) {
    let api = api.restarted().await;
    api.daemon.engine.recover().await.unwrap().await.unwrap();
    api.happen(&[Crashed]);
    let failures = api.first_webhook_when(|_| true).await.failures;
    api.first_webhook_when(|webhook| webhook.failures > failures).await;
    let mut receiver = Receiver::on(socket, &secret);
    let events = api.call("GET", "/v1/events/history?after=1", "").await.1["events"].take();
    assert_eq!(events.as_array().unwrap().len(), 51);
    for event in events.as_array().unwrap() {
        let call = receiver.next().await;
        assert_eq!(call.uri, "/hush?key=hush");
        assert_eq!(call.headers["authorization"], "Basic bWU6aHVzaCE=");
        let kind = format!("vm.{}", event["kind"].as_str().unwrap());
        assert_eq!(call.answer("ok"), json!({"type": kind, "timestamp": event["time"], "data": event}));
    }
    let webhook = api.first_webhook_when(|webhook| webhook.backlog == 0).await;
    assert_eq!(
        (webhook.delivered, webhook.dropped, webhook.last_error, webhook.oldest_at),
        (51, 0, None, None)
    );
}

#[tokio::test]
async fn a_retry_keeps_its_id_gets_a_new_time_and_follows_no_redirect() {
    let api = Api::new();
    let (_, mut receiver) = api.add_receiver(json!({})).await;
    api.happen(&[Started, Stopped]);
    let time = |headers: &HeaderMap| headers["webhook-timestamp"].to_str().unwrap().parse::<u64>().unwrap();
    let first = receiver.next().await;
    let headers = first.headers.clone();
    let body = first.answer((StatusCode::TEMPORARY_REDIRECT, [("location", "/other"), ("retry-after", "2")]));
    let second = receiver.next().await;
    assert_eq!((second.uri.path(), &second.headers["webhook-id"]), ("/", &headers["webhook-id"]));
    assert!(time(&second.headers) >= time(&headers) + 2);
    let endless = futures_util::stream::repeat_with(|| Ok::<_, std::io::Error>(vec![0; 4096]));
    assert_eq!(second.answer(Body::from_stream(endless)), body);
    let third = receiver.next().await;
    assert_ne!(third.headers["webhook-id"], headers["webhook-id"]);
    assert_eq!(third.answer(())["type"], "vm.stopped");
}

#[tokio::test]
async fn a_silent_receiver_holds_up_no_other_and_each_gets_only_what_it_asked_for() {
    let api = Api::new();
    let vm = api.add_stopped_vm("a").id;
    let (route, mut silent) = api.add_receiver(json!({})).await;
    let (_, mut of_kinds) = api.add_receiver(json!({"events": ["crashed", "snapshot.created"]})).await;
    let secret = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYX";
    let (_, mut of_vm) = api.add_receiver(json!({"vm": "a", "secret": secret})).await;
    of_vm.1 = standardwebhooks::Webhook::new(secret).unwrap();
    api.happen(&[Created]);
    let mut unanswered = silent.next().await;
    api.daemon.engine.journal().announce(Created, "snap-000000000001", None);
    api.daemon.engine.journal().announce(Crashed, vm.as_str(), None);
    assert_eq!(of_kinds.take().await["type"], "snapshot.created");
    assert_eq!(of_kinds.take().await["type"], "vm.crashed");
    assert_eq!(of_vm.take().await["data"]["subject"], vm.as_str());
    assert_eq!(api.first_webhook_when(|_| true).await.failures, 0);

    assert_eq!(api.call("DELETE", &route, "").await.0, 200);
    timeout(TIMEOUT, unanswered.reply.closed()).await.unwrap();
    api.refuses("POST", &format!("{route}/test"), "", "NOT_FOUND", "no webhook").await;
}

#[tokio::test]
async fn gone_disables_a_webhook_until_a_test_arrives_and_an_event_can_be_skipped() {
    let api = Api::new();
    let (route, mut receiver) = api.add_receiver(json!({})).await;
    let test = format!("{route}/test");
    let skip = format!("{route}/skip");
    api.refuses("POST", &skip, "", "WRONG_STATE", "none waits").await;
    api.happen(&[Started, Stopped]);
    receiver.next().await.answer(StatusCode::GONE);
    api.first_webhook_when(|webhook| webhook.disabled).await;
    api.happen(&[Killed]);
    let skipped = api.call("POST", &skip, "").await.1;
    assert_eq!((&skipped["backlog"], &skipped["dropped"]), (&json!(1), &json!(1)));

    let refuse = async { receiver.next().await.answer(StatusCode::FORBIDDEN) };
    let ((_, result), _) = tokio::join!(api.call("POST", &test, ""), refuse);
    assert_eq!(result, json!({"delivered": false, "error": "it answered 403 Forbidden"}));
    let ((_, result), message) = tokio::join!(api.call("POST", &test, ""), receiver.take());
    assert_eq!((&result["delivered"], &message["type"]), (&json!(true), &json!("webhook.test")));
    assert_eq!(receiver.take().await["type"], "vm.stopped");
    assert!(!api.first_webhook_when(|webhook| webhook.backlog == 0).await.disabled);
}

#[tokio::test]
async fn a_bad_webhook_is_refused_by_its_cause() {
    let (api, (_socket, address)) = (Api::new(), port());
    let url = format!("http://{address}/");
    for (body, code, words) in [
        (json!({"url": "hook"}), "BAD_REQUEST", "expected one like"),
        (json!({"url": format!("ftp://{address}/")}), "BAD_REQUEST", "neither HTTP nor HTTPS"),
        (json!({"url": url.clone() + &"a".repeat(3000)}), "BAD_REQUEST", "2048"),
        (json!({"url": url, "events": ["crash"]}), "BAD_REQUEST", "no kind \"crash\"; there are created, "),
        (json!({"url": url, "secret": "whsec_AAAA"}), "BAD_REQUEST", "24 to 64"),
        (json!({"url": url, "vm": "ghost"}), "VM_NOT_FOUND", "ghost"),
    ] {
        api.refuses("POST", "/v1/webhooks", &body.to_string(), code, words).await;
    }
    let good = json!({"url": url, "events": ["changed"]});
    for _ in 0..MAX_WEBHOOKS {
        api.add_webhook(good.clone()).await;
    }
    api.refuses("POST", "/v1/webhooks", &good.to_string(), "BAD_REQUEST", "at most 16").await;
}
