use ramet_protocol::api::VmId;
use ramet_snapshot::Stack;
use ramet_transfer::sample;

use super::*;
use crate::e2b::timeouts::end_if_due;
use ramet_store::sandboxes::OnTimeout;

impl Api {
    async fn state(&self, id: &str) -> Value {
        let reply = self.control("GET", &format!("/sandboxes/{id}"), Value::Null).await;
        reply.body.get("state").unwrap_or(&reply.body["code"]).clone()
    }

    /// Each page of a list of sandboxes, as their templates.
    async fn pages(&self, query: &str) -> Vec<String> {
        let mut pages = Vec::new();
        let mut next = String::new();
        loop {
            let reply = self.control("GET", &format!("/v2/sandboxes?{query}{next}"), Value::Null).await;
            let entries = reply.body.as_array().unwrap().iter();
            pages.push(entries.map(|entry| entry["templateID"].as_str().unwrap()).collect());
            let Some(token) = reply.headers.get("X-Next-Token") else { return pages };
            next = format!("&nextToken={}", token.to_str().unwrap());
        }
    }
}

#[tokio::test]
async fn a_later_daemon_ends_the_sandboxes_whose_time_is_up_and_keeps_the_paused() {
    let api = Api::new();
    let lasting = api.add("lasting", |_, _| {});
    let doomed = api.add("doomed", |record, _| record.ends_at = 1);
    let paused = api.add("paused", |record, _| (record.ends_at, record.paused) = (1, true));
    let pausing = api.add("pausing", |record, vm| {
        (record.ends_at, record.terms.on_timeout, vm.state) = (1, OnTimeout::Stop, VmState::Stopped);
    });
    let suspended = api.add("suspended", |record, vm| {
        record.ends_at = 1;
        vm.last_exit.as_mut().unwrap().message = None;
    });
    let mut unmade = api.daemon.database.sandbox(&doomed).unwrap().unwrap();
    unmade.id = VmId::from_random([0; 6]);
    api.daemon.database.save_sandbox(&unmade).unwrap();
    let token = api.own_token(&lasting);

    drop((api.daemon, api.listener));
    let api = Api::at(api.home);
    let due = || api.daemon.database.due_sandboxes(unix_millis()).unwrap();
    for id in due() {
        end_if_due(api.daemon.server.sandboxes.clone(), id).await.unwrap();
    }
    assert_eq!(due(), []);
    assert_eq!(api.state(&doomed).await, 404);
    assert_eq!(api.daemon.database.vm(&doomed).unwrap(), None);
    assert_eq!(api.health(&doomed, &api.own_token(&doomed)).await, 502);
    assert_eq!(api.health(&lasting, &token).await, 204);
    for id in [paused, pausing, suspended] {
        assert_eq!(api.state(&id).await, "paused");
        assert_eq!(api.health(&id, &api.own_token(&id)).await, 502);
    }
}

#[tokio::test]
async fn a_timeout_counts_from_now_and_a_paused_sandbox_takes_none() {
    let api = Api::new();
    let running = api.add("a", |_, _| {});
    let paused = api.add("b", |record, _| record.paused = true);
    let set =
        async |id| api.control("POST", &format!("/sandboxes/{id}/timeout"), json!({ "timeout": 60 })).await;
    let before = unix_millis();
    assert_eq!((set(&running).await.status, set(&paused).await.status), (204, 409));
    let ends_at = api.daemon.database.sandbox(&running).unwrap().unwrap().ends_at;
    assert!((before..=unix_millis()).contains(&(ends_at - 60_000)));
}

#[tokio::test]
async fn a_list_is_filtered_before_it_is_paged() {
    let api = Api::new();
    for (index, name) in ["a", "b", "c", "d", "e"].into_iter().enumerate() {
        api.add(name, |record, _| {
            (record.terms.template, record.paused) = (name.into(), name == "b");
            record.started_at = 1000 * index as u64;
            record.terms.metadata.insert("a b".into(), ["&é", "odd"][index % 2].into());
        });
    }
    assert_eq!(api.pages("limit=2").await, ["ed", "cb", "a"]);
    assert_eq!(api.pages("limit=2&order=asc&state=running").await, ["ac", "de"]);
    assert_eq!(api.pages("limit=2&metadata=a%252520b%3D%252526%2525C3%2525A9").await, ["ec", "a"]);
    assert_eq!(api.pages("state=paused,running&template=b").await, ["b"]);
    assert_eq!(api.pages("startedAfter=1970-01-01T01:00:03%2B01:00").await, ["ed"]);
}

#[tokio::test]
async fn a_vm_that_is_no_sandbox_is_out_of_reach() {
    let api = Api::new();
    let vm = VmRecord { state: VmState::Stopped, ..samples::vm("plain") };
    let database = &api.daemon.database;
    database.add_vms(from_ref(&vm)).and_then(|()| database.finish_vms(from_ref(&vm))).unwrap();
    assert_eq!(api.control("DELETE", &format!("/sandboxes/{}", vm.id), Value::Null).await.status, 404);
    assert_eq!(api.pages("").await, [""]);
    assert!(database.vm("plain").unwrap().is_some());
}

#[tokio::test]
async fn a_sandbox_that_ramet_is_asked_to_suspend_has_no_timeout_whatever_wakes_it() {
    let api = Api::new();
    let id = api.add("a", |record, _| record.ends_at = 1);
    // With the memory that a suspended VM has.
    sample::store(&api.daemon.home.vm_paths(&id).dir, Stack::zeros(sample::PAGES));
    let reply =
        api.send("POST", &format!("/v1/vms/{id}/suspend"), &[("Authorization", "Bearer key")], "").await;
    assert_eq!((reply.status, &reply.body["idleTimeoutSeconds"]), (200, &json!(300)), "{}", reply.body);
    assert_eq!(api.daemon.database.due_sandboxes(unix_millis()).unwrap(), []);
    assert_eq!(api.daemon.engine.vm_record(&id).unwrap().settings.life.idle_timeout_seconds, Some(300));
}
