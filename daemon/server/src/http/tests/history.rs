use ramet_protocol::api::{EventDetails, EventKind};
use ramet_protocol::limits::{
    DELETED_HISTORY_SECONDS, MAX_HISTORY_COMMAND_EVENTS, MAX_HISTORY_PROGRESS_EVENTS,
};

use super::*;
use ramet_base::clock::unix_millis;

impl Api {
    async fn history(&self, vm: &str, query: &str) -> Value {
        let (status, page) = self.call("GET", &format!("/v1/vms/{vm}/history?{query}"), "").await;
        assert_eq!(status, 200, "{page}");
        page
    }

    fn command(&self, vm: &VmRecord, kind: EventKind, id: &str) {
        let details = EventDetails { command_id: Some(id.into()), ..EventDetails::default() };
        self.daemon.engine.journal().announce_with(kind, vm.id.as_str(), None, details);
    }
}

fn each(page: &Value, field: &str) -> Value {
    page["events"].as_array().unwrap().iter().map(|event| event[field].clone()).collect()
}

#[tokio::test]
async fn a_history_is_paged_both_ways_and_filtered_and_its_commands_are_not_among_the_plain_events() {
    let api = Api::new();
    let vm = api.add_stopped_vm("a");
    let other = api.add_stopped_vm("b");
    assert_eq!(api.history("a", "").await["events"], json!([]));
    api.daemon.engine.journal().announce(EventKind::Created, vm.id.as_str(), None);
    api.command(&vm, EventKind::CommandStarted, "c");
    api.daemon.engine.journal().announce(EventKind::Created, other.id.as_str(), None);
    api.daemon.engine.journal().announce(EventKind::Killed, vm.id.as_str(), None);

    let first = api.history("a", "limit=2").await;
    assert_eq!(
        (each(&first, "id"), &first["hasMore"], &first["lastId"]),
        (json!([1, 2]), &json!(true), &json!(2))
    );
    let rest = api.history("a", "after=2").await;
    assert_eq!((each(&rest, "kind"), &rest["hasMore"]), (json!(["commandExited", "killed"]), &json!(false)));
    assert_eq!(rest["events"][0]["message"], "the VM was killed");
    let newest = api.history("a", "order=newest&limit=3").await;
    assert_eq!((each(&newest, "id"), &newest["lastId"]), (json!([5, 4, 2]), &json!(2)));
    assert_eq!(each(&api.history("a", "order=newest&before=2").await, "id"), json!([1]));
    assert_eq!(each(&api.history("a", "kind=killed,created").await, "id"), json!([1, 5]));
    for query in [format!("after={}", u64::MAX), "before=0".into()] {
        assert_eq!(api.history("a", &query).await["events"], json!([]));
    }
    for (query, ids) in [("", json!([1, 5])), ("&all=true", json!([1, 2, 4, 5]))] {
        assert_eq!(each(&api.call("GET", &format!("/v1/events/history?vm=a{query}"), "").await.1, "id"), ids);
    }

    api.refuses("GET", "/v1/vms/a/history?kind=killed,born", "", "BAD_REQUEST", "born").await;
    api.refuses("GET", "/v1/vms/a/history?limit=0", "", "BAD_REQUEST", "limit").await;
    api.refuses("GET", "/v1/vms/a/history?order=up", "", "BAD_REQUEST", "order").await;
    api.refuses("GET", "/v1/vms/vm-000000000000/history", "", "VM_NOT_FOUND", "vm-0").await;
}

#[tokio::test]
async fn a_flood_pushes_out_only_its_own_sort_and_no_command_that_still_runs() {
    let api = Api::new();
    let vm = api.add_stopped_vm("a");
    let other = api.add_stopped_vm("b");
    api.daemon.engine.journal().announce(EventKind::Created, vm.id.as_str(), None);
    api.daemon.engine.journal().announce(EventKind::Progress, other.id.as_str(), None);
    api.command(&vm, EventKind::CommandStarted, "server");
    for count in 0..=MAX_HISTORY_PROGRESS_EVENTS {
        api.daemon.engine.journal().announce(EventKind::Progress, vm.id.as_str(), Some(&count.to_string()));
    }
    for count in 0..=MAX_HISTORY_COMMAND_EVENTS / 2 {
        api.command(&vm, EventKind::CommandStarted, &count.to_string());
        api.command(&vm, EventKind::CommandExited, &count.to_string());
    }
    assert_eq!(each(&api.history("a", "limit=1").await, "kind"), json!(["created"]));
    assert_eq!(each(&api.history("a", "kind=progress&limit=1").await, "message"), json!(["1"]));
    assert_eq!(
        each(&api.history("a", "kind=commandStarted&limit=2").await, "commandId"),
        json!(["server", "1"])
    );
    assert_eq!(each(&api.history("b", "").await, "kind"), json!(["progress"]));
}

#[tokio::test]
async fn a_deleted_vms_history_lasts_a_week_and_says_who_deleted_it() {
    let api = Api::new();
    let vm = api.add_stopped_vm("a");
    let kept = api.add_stopped_vm("b");
    for id in [&vm.id, &kept.id] {
        (0..600).for_each(|_| api.daemon.engine.journal().announce(EventKind::Changed, id.as_str(), None));
    }
    let request = Request::delete("/v1/vms/a").header("Idempotency-Key", "k").body(Body::empty()).unwrap();
    assert_eq!(answer(api.daemon.listener(ListenerKind::Unix), request).await.0, 200);
    let pass =
        |seconds| while api.daemon.database.forget_some_history(unix_millis() / 1000 + seconds).unwrap() {};

    pass(DELETED_HISTORY_SECONDS - 3600);
    for name in ["a", vm.id.as_str()] {
        assert_eq!(
            each(&api.history(name, "order=newest&limit=2").await, "actor"),
            json!(["operator", "ramet"])
        );
    }
    pass(DELETED_HISTORY_SECONDS);
    api.refuses("GET", "/v1/vms/a/history", "", "VM_NOT_FOUND", "deleted").await;
    assert_eq!(api.history("b", "").await["events"].as_array().unwrap().len(), 600);
}
