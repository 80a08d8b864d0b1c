//! The daemon's events, held against what it lists and against what a webhook has received.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

use crate::{Home, id_of, wait_until};

/// Each kind of event that changes a state, and the state that it leaves. A snapshot counts as running.
const CHANGES: [(&str, Option<&str>); 8] = [
    ("created", Some("running")),
    ("started", Some("running")),
    ("rolledBack", Some("running")),
    ("suspended", Some("suspended")),
    ("stopped", Some("stopped")),
    ("killed", Some("stopped")),
    ("crashed", Some("stopped")),
    ("deleted", None),
];

pub struct Events<'a> {
    home: &'a Home,
    last_id: u64,
    /// The state of each VM and snapshot, going by its events alone.
    states: BTreeMap<String, String>,
    rollbacks: usize,
    changes: BTreeSet<u64>,
    received: Arc<Mutex<BTreeSet<u64>>>,
}

impl<'a> Events<'a> {
    /// The daemon must hold nothing yet.
    pub fn follow(home: &'a Home) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        home.call("POST", "/v1/webhooks", json!({ "url": url, "events": CHANGES.map(|(kind, _)| kind) }));
        let received = Arc::new(Mutex::new(BTreeSet::new()));
        let inbox = received.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                // A daemon that loses its power never closes its connection.
                let inbox = inbox.clone();
                thread::spawn(move || receive(&client, &inbox));
            }
        });
        Self { home, last_id: 0, states: BTreeMap::new(), rollbacks: 0, changes: BTreeSet::new(), received }
    }

    /// `rollbacks` is how many have happened so far.
    pub fn check(&mut self, rollbacks: usize) {
        wait_until("the events tell of all that is listed", || {
            let listed = self.listed();
            self.read_on();
            // The two were read at different moments.
            let is_same = listed == self.states;
            assert!(
                is_same || listed != self.listed() || self.read_on(),
                "{listed:?} have the events of {:?}",
                self.states
            );
            is_same
        });
        assert_eq!(self.rollbacks, rollbacks, "the events of rollbacks, and the rollbacks");
    }

    pub fn check_webhook(&mut self) {
        self.read_on();
        wait_until("the webhook has every event", || *self.received.lock().unwrap() == self.changes);
    }

    fn listed(&self) -> BTreeMap<String, String> {
        let list = |route, field| self.home.get(route)[field].as_array().unwrap().clone();
        let all = [list("/v1/vms", "vms"), list("/v1/vms/snapshots", "snapshots")].concat();
        all.iter().map(|one| (id_of(one), one["state"].as_str().unwrap_or("running").to_owned())).collect()
    }

    /// Returns whether there was news.
    fn read_on(&mut self) -> bool {
        let before = self.last_id;
        loop {
            let page = self.home.get(&format!("/v1/events/history?after={}", self.last_id));
            page["events"].as_array().unwrap().iter().for_each(|event| self.take_in(event));
            self.last_id = page["lastId"].as_u64().unwrap();
            if page["hasMore"] == false {
                return self.last_id != before;
            }
        }
    }

    fn take_in(&mut self, event: &Value) {
        let Some((kind, state)) = CHANGES.into_iter().find(|(kind, _)| event["kind"] == *kind) else {
            return;
        };
        let subject = event["subject"].as_str().unwrap().to_owned();
        let before = match state {
            Some(state) => self.states.insert(subject, state.to_owned()),
            None => self.states.remove(&subject),
        };
        let follows = match kind {
            "created" => before.is_none(),
            "started" => before.as_ref().is_some_and(|state| state != "running"),
            _ => before.is_some(),
        };
        assert!(follows, "an event is missing between the state {before:?} and {event}");
        self.rollbacks += usize::from(kind == "rolledBack");
        self.changes.insert(event["id"].as_u64().unwrap());
    }
}

/// A daemon may be killed at any point of this.
fn receive(mut client: &TcpStream, inbox: &Mutex<BTreeSet<u64>>) -> Option<()> {
    let mut request = BufReader::new(client);
    let head: Vec<_> =
        request.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())?;
    let message: Value = serde_json::from_reader(request.take(length)).ok()?;
    inbox.lock().unwrap().insert(message["data"]["id"].as_u64()?);
    client.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").ok()
}
