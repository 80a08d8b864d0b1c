use axum::body::BodyDataStream;
use futures_util::StreamExt;
use ramet_protocol::api::EventKind;

use super::*;

async fn follow(api: &Api, query: &str, last_id: Option<&str>) -> BodyDataStream {
    let mut request = Request::get(format!("/v1/events{query}"));
    if let Some(id) = last_id {
        request = request.header("Last-Event-ID", id);
    }
    let reply = api.daemon.api().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
    assert_eq!(reply.headers()["content-type"], "text/event-stream");
    reply.into_body().into_data_stream()
}

/// The stream's `id` and `event` fields, up to its end.
async fn fields(stream: BodyDataStream) -> String {
    let text = String::from_utf8(stream.map(|chunk| chunk.unwrap().to_vec()).concat().await).unwrap();
    let values = text.lines().filter_map(|line| line.strip_prefix("id: ").or(line.strip_prefix("event: ")));
    values.collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn a_stream_begins_where_it_is_asked_to_and_ends_at_shutdown() {
    let api = Api::new();
    let a = api.add_stopped_vm("a").id;
    let b = api.add_stopped_vm("b").id;
    [&a, &b]
        .iter()
        .for_each(|id| api.daemon.engine.journal().announce(EventKind::Created, id.as_str(), None));
    let mut streams = Vec::new();
    for (query, last_id, expected) in [
        ("", None, "2 3 4"),
        ("?after=0", None, "1 2 3 4"),
        ("?after=0", Some("1"), "2 3 4"),
        ("?after=0&vm=b", None, "2 4"),
        ("?after=99", None, "missed 1 2 3 4"),
    ] {
        streams.push((tokio::spawn(fields(follow(&api, query, last_id).await)), expected));
    }
    for id in [&a, &b] {
        api.daemon.database.sync().await.unwrap();
        api.daemon.engine.journal().announce(EventKind::Changed, id.as_str(), None);
    }
    assert_eq!(api.call("POST", "/v1/shutdown", "").await.0, 200);
    for (stream, expected) in streams {
        assert_eq!(stream.await.unwrap(), expected);
    }
}

#[tokio::test]
async fn the_history_is_paged_and_outlasts_its_vm_and_the_daemon() {
    let api = Api::new();
    let vm = api.add_stopped_vm("a");
    api.daemon.engine.journal().announce(EventKind::Crashed, vm.id.as_str(), Some("two\nlines"));
    api.daemon.engine.journal().announce(EventKind::Created, "snap-000000000000", None);
    api.call("DELETE", "/v1/vms/a", "").await;

    let api = api.restarted().await;
    let first = api.call("GET", "/v1/events/history?vm=a&limit=1", "").await.1;
    assert_eq!((&first["events"][0]["message"], &first["hasMore"]), (&json!("two lines"), &json!(true)));
    let rest =
        api.call("GET", &format!("/v1/events/history?vm={}&after={}", vm.id, first["lastId"]), "").await.1;
    assert_eq!((&rest["events"][0]["kind"], &rest["hasMore"]), (&json!("deleted"), &json!(false)));
    api.refuses("GET", "/v1/events?vm=ghost", "", "VM_NOT_FOUND", "ghost").await;
    api.refuses("GET", "/v1/events?after=-1", "", "BAD_REQUEST", "after").await;
    api.refuses("GET", "/v1/events/history?limit=0", "", "BAD_REQUEST", "limit").await;
}
