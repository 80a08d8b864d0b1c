//! A sandbox, as the replies show it.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::State;
use ramet_protocol::api::VmState;
use ramet_protocol::net::Base;
use ramet_protocol::size::MIB;
use ramet_store::sandboxes::OnTimeout;
use serde_json::{Value, json};

use super::extract::Id;

use crate::e2b::fault::Result;
use crate::e2b::sandbox::Sandbox;
use crate::e2b::token::Tokens;
use crate::state::{Server, Shared};

/// The version that a sandbox reports. The packages then refuse
/// what later versions add: metadata of files, entries in the
/// events of a watch, and watches of network mounts.
const ENVD_VERSION: &str = "0.5.7";
/// With no domain, the packages would make hosts for a sandbox's ports out of E2B's own.
const NO_DOMAIN: &str = "no-gateway.invalid";

pub async fn get(State(server): Shared, id: Id) -> Result<Json<Value>> {
    Ok(Json(describe(&server, &server.sandboxes.get(&id?.0)?)))
}

pub fn with_token(server: &Server, sandbox: &Sandbox) -> Value {
    let mut reply = describe(server, sandbox);
    let tokens = Tokens::of(server);
    let id = sandbox.vm.id.as_str();
    reply["envdAccessToken"] = tokens.token(id).into();
    reply["trafficAccessToken"] = sandbox.record.terms.is_private.then(|| tokens.traffic_token(id)).into();
    reply
}

pub fn state(sandbox: &Sandbox) -> &'static str {
    if sandbox.is_paused() { "paused" } else { "running" }
}

pub fn describe(server: &Server, sandbox: &Sandbox) -> Value {
    let Sandbox { record, vm } = sandbox;
    let terms = &record.terms;
    let settings = &vm.settings;
    let egress = &vm.settings.policy.egress;
    let gateway =
        server.addresses.gateway.get().map(|gateway| format!("{}:{}", gateway.suffix, gateway.port));
    let everything = (egress.base == Base::None).then(|| super::network::EVERYTHING.to_owned());
    let denied: Vec<_> = everything.into_iter().chain(egress.deny.iter().map(ToString::to_string)).collect();
    let mut reply = json!({
        "sandboxID": vm.id,
        "templateID": terms.template,
        "clientID": "ramet",
        "envdVersion": ENVD_VERSION,
        "domain": gateway.as_deref().unwrap_or(NO_DOMAIN),
        "state": state(sandbox),
        "startedAt": time(record.started_at),
        "endAt": time(record.ends_at),
        "pausedRetentionSeconds": null,
        "expiresAt": null,
        "cpuCount": settings.cpus,
        "memoryMB": settings.memory_bytes / MIB,
        "diskSizeMB": settings.disk_bytes / MIB,
        "metadata": terms.metadata,
        "allowInternetAccess": egress.base == Base::Internet,
        "network": { "allowOut": egress.allow, "denyOut": denied, "allowPublicTraffic": !terms.is_private },
        "lifecycle": {
            "onTimeout": if terms.on_timeout == OnTimeout::Delete { "kill" } else { "pause" },
            "autoResume": terms.auto_resume,
        },
    });
    if let Some(alias) = &terms.alias {
        reply["alias"] = alias.as_str().into();
    }
    if sandbox.is_paused() {
        reply["pauseMode"] = if vm.state == VmState::Stopped { "filesystem" } else { "full" }.into();
    }
    reply
}

fn time(unix_millis: u64) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_millis(unix_millis)).to_string()
}
