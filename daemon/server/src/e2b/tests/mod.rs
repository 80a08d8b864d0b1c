//! The adapter at the TCP port, with no VMM: everything here is refused, or needs no guest.

mod access;
mod life;
mod refusals;

use std::slice::from_ref;

use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, Request};
use ramet_protocol::api::{ExitReason, LastExit, VmState};
use serde_json::{Value, json};
use tower::ServiceExt;

use super::token::Tokens;
use crate::http::auth::ListenerKind;
use crate::tests::TestDaemon;
use ramet_base::clock::unix_millis;
use ramet_base::config::Config;
use ramet_store::Attempt;
use ramet_store::sandboxes::{SandboxRecord, Terms};
use ramet_store::{VmRecord, samples};

const KEY: (&str, &str) = ("X-API-Key", "key");

struct Api {
    daemon: TestDaemon,
    listener: axum::Router,
    home: tempfile::TempDir,
}

struct Reply {
    status: u16,
    headers: HeaderMap,
    /// Of a stream, its last message.
    body: Value,
}

impl Api {
    fn new() -> Self {
        Self::at(tempfile::tempdir().unwrap())
    }

    fn at(home: tempfile::TempDir) -> Self {
        let daemon = TestDaemon::open(home.path(), Config::default());
        let listener = daemon.listener(ListenerKind::Tcp);
        Self { daemon, listener, home }
    }

    /// One that runs for E2B's clients, and that Ramet has suspended for a shutdown.
    fn add(&self, name: &str, change: impl FnOnce(&mut SandboxRecord, &mut VmRecord)) -> String {
        let last_exit = Some(LastExit { reason: ExitReason::Suspended, message: Some("a shutdown".into()) });
        let mut vm = VmRecord { state: VmState::Suspended, last_exit, ..samples::vm(name) };
        let id = vm.id.clone();
        let started_at = unix_millis();
        let terms = Terms::default();
        let ends_at = started_at + 3_600_000;
        let mut record = SandboxRecord { id, started_at, ends_at, paused: false, request: None, terms };
        change(&mut record, &mut vm);
        let database = &self.daemon.database;
        database.save_sandbox(&record).unwrap();
        database.add_vms(from_ref(&vm)).and_then(|()| database.finish_vms(from_ref(&vm))).unwrap();
        vm.id.to_string()
    }

    fn own_token(&self, id: &str) -> String {
        Tokens::of(&self.daemon.server).token(id)
    }

    /// The secret and the id of one of Ramet's tokens.
    async fn token(&self, asked: Value) -> (String, String) {
        let attempt = Attempt::fresh().unwrap();
        let asked = serde_json::from_value(asked).unwrap();
        let made = json!(self.daemon.server.access.create_token(&attempt, asked).await.unwrap());
        (made["token"].as_str().unwrap().into(), made["id"].as_str().unwrap().into())
    }

    async fn send(
        &self,
        method: &str,
        route: &str,
        headers: &[(&str, &str)],
        body: impl Into<Body>,
    ) -> Reply {
        let request = Request::builder().method(method).uri(route);
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let listener = self.listener.clone();
        let (head, body) = listener.oneshot(request.body(body.into()).unwrap()).await.unwrap().into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        let text = if body.first() == Some(&2) { &body[5..] } else { &body };
        let body = serde_json::from_slice(text).unwrap_or_default();
        Reply { status: head.status.as_u16(), headers: head.headers, body }
    }

    async fn control(&self, method: &str, route: &str, body: Value) -> Reply {
        self.send(method, route, &[KEY], if body.is_null() { String::new() } else { body.to_string() }).await
    }

    async fn health(&self, id: &str, token: &str) -> u16 {
        self.send("GET", "/health", &[("E2b-Sandbox-Id", id), ("X-Access-Token", token)], "").await.status
    }
}
