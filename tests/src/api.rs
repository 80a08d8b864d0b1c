//! The daemon's HTTP API on its Unix socket. A call costs far less than a run of the CLI.

use std::io::{self, ErrorKind, Read};

use anyhow::ensure;
use ramet_client::{Client, Endpoint, Request};
use serde_json::{Value, json};

use crate::{Home, TIMEOUT};

/// A request that has been sent.
pub struct Pending(ramet_client::Pending);

impl Pending {
    pub fn is_answered(&self) -> bool {
        self.0.is_answered()
    }

    /// The status and the body. A body that is not JSON comes as a string.
    pub fn reply(self) -> io::Result<(u16, Value)> {
        let mut body = Vec::new();
        let status = self.0.reply().and_then(|mut reply| reply.read_to_end(&mut body).map(|_| reply.status));
        if let Err(error) = &status {
            assert!(error.kind() != ErrorKind::TimedOut, "the daemon neither answers nor hangs up");
        }
        let text = String::from_utf8_lossy(&body);
        Ok((status?, serde_json::from_str(&text).unwrap_or_else(|_| text.as_ref().into())))
    }
}

impl Home {
    /// Sends a request to the daemon that is running now; this starts none. A null `body` sends no body.
    pub fn send(
        &self,
        method: &str,
        route: &str,
        headers: &[(&str, &str)],
        body: &Value,
    ) -> anyhow::Result<Pending> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let mut request = Request::new(method, route).body("application/json", body);
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let client = Client::new(Endpoint::Unix(self.path().join("ramet.sock"))).with_timeout(TIMEOUT);
        let pending = client.begin(request)?;
        ensure!(pending.is_sent(), "the daemon hung up before it had the whole request");
        Ok(Pending(pending))
    }

    /// Starts the daemon if none runs.
    #[track_caller]
    pub fn api(&self, method: &str, route: &str, body: Value) -> (u16, Value) {
        self.api_with(method, route, &[], body)
    }

    #[track_caller]
    pub fn api_with(&self, method: &str, route: &str, headers: &[(&str, &str)], body: Value) -> (u16, Value) {
        let sent = self.send(method, route, headers, &body).or_else(|_| {
            self.status();
            self.send(method, route, headers, &body)
        });
        match sent.and_then(|pending| Ok(pending.reply()?)) {
            Ok(reply) => reply,
            Err(error) => panic!("{method} {route} got no reply: {error}"),
        }
    }

    /// The body of a reply that must be a success.
    #[track_caller]
    pub fn call(&self, method: &str, route: &str, body: Value) -> Value {
        let (status, reply) = self.api(method, route, body);
        assert_eq!(status, 200, "{method} {route}: {reply}");
        reply
    }

    #[track_caller]
    pub fn get(&self, route: &str) -> Value {
        self.call("GET", route, Value::Null)
    }

    /// Asserts the error's code, and returns its message.
    #[track_caller]
    pub fn refuses(&self, method: &str, route: &str, body: Value, code: &str) -> String {
        let (status, reply) = self.api(method, route, body);
        assert!(
            status >= 400 && reply["code"] == code,
            "{method} {route} gave {status}, not {code}: {reply}"
        );
        reply["message"].as_str().unwrap().to_owned()
    }

    /// Creates a VM, and returns its id. It lasts as long as the data directory.
    #[track_caller]
    pub fn make(&self, request: Value) -> String {
        id_of(&self.call("POST", "/v1/vms", request))
    }

    /// As [`Home::make`], from the snapshot behind [`Home::vm`].
    #[track_caller]
    pub fn make_small(&self, mut request: Value) -> String {
        self.base_taken();
        request["snapshotId"] = crate::home::BASE.into();
        self.make(request)
    }

    /// `verb` is the last part of a route that needs no arguments.
    #[track_caller]
    pub fn apply(&self, vm: &str, verb: &str) -> Value {
        self.call("POST", &format!("/v1/vms/{vm}/{verb}"), json!({}))
    }

    #[track_caller]
    pub fn delete(&self, vm: &str) {
        self.call("DELETE", &format!("/v1/vms/{vm}"), Value::Null);
    }

    /// The output of a script, every step of which must succeed.
    #[track_caller]
    pub fn sh(&self, vm: &str, script: &str) -> String {
        let request = json!({ "command": format!("set -e\n{script}") });
        let result = self.call("POST", &format!("/v1/vms/{vm}/exec-await"), request);
        assert_eq!(result["exitCode"], 0, "{script} in {vm}: {result}");
        result["stdout"].as_str().unwrap().trim_end().to_owned()
    }

    /// The VM's state, or else the code of the error. Asking wakes no VM.
    #[track_caller]
    pub fn state(&self, vm: &str) -> String {
        let (status, reply) = self.api("GET", &format!("/v1/vms/{vm}"), Value::Null);
        reply[if status == 200 { "state" } else { "code" }].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn wait_for_state(&self, vm: &str, state: &str) {
        crate::wait_until(&format!("{vm} is {state}"), || self.state(vm) == state);
    }

    /// The events so far of a VM or a snapshot, oldest first.
    #[track_caller]
    pub fn events(&self, subject: &str) -> Vec<Value> {
        self.get(&format!("/v1/events/history?vm={subject}&after=0"))["events"].as_array().unwrap().clone()
    }

    /// The events of these kinds in a VM's history, oldest first.
    #[track_caller]
    pub fn history(&self, vm: &str, kinds: &str) -> Vec<Value> {
        self.get(&format!("/v1/vms/{vm}/history?kind={kinds}"))["events"].as_array().unwrap().clone()
    }

    /// The kinds of [`Home::events`].
    #[track_caller]
    pub fn events_of(&self, subject: &str) -> Vec<String> {
        self.events(subject).iter().map(|event| event["kind"].as_str().unwrap().to_owned()).collect()
    }

    #[track_caller]
    pub fn count_events(&self, subject: &str, kind: &str) -> usize {
        self.events_of(subject).iter().filter(|found| *found == kind).count()
    }
}

#[track_caller]
pub fn id_of(thing: &Value) -> String {
    thing["id"].as_str().unwrap_or_else(|| panic!("{thing} has no id")).to_owned()
}

/// The ids in an array of VMs or snapshots.
#[track_caller]
pub fn ids_of(things: &Value) -> Vec<String> {
    things.as_array().unwrap().iter().map(id_of).collect()
}
