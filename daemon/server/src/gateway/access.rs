//! Who may reach which port through the gateway.

use std::num::NonZeroU16;

use axum::http::header::SEC_WEBSOCKET_PROTOCOL;
use axum::http::{HeaderMap, HeaderValue};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use ramet_access::ActiveGrant;
use ramet_base::error::{Error, Result};
use ramet_engine::Engine;
use ramet_protocol::api::{Code, VmId};

use crate::e2b::token::{TRAFFIC_TOKEN_HEADER, Tokens};
use crate::http::auth::{PROTOCOL_PREFIX, TOKEN_HEADER, offered_protocols};
use crate::state::Server;

/// Headers that may be meant for the guest's server as well as for the gateway.
const SHARED_HEADERS: [&str; 3] = ["authorization", "x-api-key", "x-access-token"];

/// Why a request is let through.
pub enum Right {
    Published(VmId, NonZeroU16),
    Sandbox(VmId),
    Credential(ActiveGrant),
}

impl Right {
    pub fn vm(&self) -> &VmId {
        match self {
            Self::Published(vm, _) | Self::Sandbox(vm) => vm,
            Self::Credential(grant) => &grant.vm,
        }
    }

    /// Completes when the port is unpublished, or the credential no longer holds.
    pub async fn ended(&self, engine: &Engine) {
        match self {
            Self::Published(vm, port) => engine.until_unpublished(vm, *port).await,
            Self::Sandbox(_) => std::future::pending().await,
            Self::Credential(grant) => drop(grant.revoked().await),
        }
    }
}

/// Wakes nothing. It takes this daemon's credentials out of `headers`, needed or not: a guest that got the
/// API key would have every other VM.
pub async fn admit(server: &Server, vm: &str, port: NonZeroU16, headers: &mut HeaderMap) -> Result<Right> {
    let id = server.engine.vm_id(vm)?;
    let traffic_token = headers.remove(TRAFFIC_TOKEN_HEADER);
    let has_guess = SHARED_HEADERS.iter().any(|name| headers.contains_key(*name));
    let credential = take_credential(server, &id, headers)?;
    let sandbox = server.sandboxes.record(id.as_str())?;
    let has_traffic_token = traffic_token
        .is_some_and(|given| Tokens::of(server).is_right_for_traffic(id.as_str(), given.as_bytes()));
    match (sandbox, credential) {
        (Some(sandbox), _) if !sandbox.terms.is_private || has_traffic_token => Ok(Right::Sandbox(id)),
        (None, _) if server.engine.is_published(&id, port) => Ok(Right::Published(id, port)),
        (_, Some(secret)) => server
            .authenticator
            .authenticate(&secret)
            .await?
            .admit(&server.access, id.as_str(), None)
            .map(Right::Credential),
        (Some(_), None) => Err(Error::new(
            Code::Forbidden,
            format!("this sandbox allows no public traffic; send its token in {TRAFFIC_TOKEN_HEADER}"),
        )),
        (None, None) if has_guess => Err(server.authenticator.refuse().await),
        (None, None) => Err(Error::new(
            Code::Unauthorized,
            format!(
                "port {port} of {vm} is not published; run `ramet vm publish {vm} {port}`, or send the API key \
                 or a token for this VM"
            ),
        )),
    }
}

fn take_credential(server: &Server, vm: &VmId, headers: &mut HeaderMap) -> Result<Option<String>> {
    let own = headers.remove(TOKEN_HEADER).map(|value| secret_in(&value));
    let mut found = own.or(take_from_protocols(headers));
    for name in SHARED_HEADERS {
        for secret in headers.get_all(name).iter().map(secret_in).collect::<Vec<_>>() {
            if server.authenticator.is_credential(&secret)? {
                headers.remove(name);
                found.get_or_insert(secret);
            } else if Tokens::of(server).is_right(vm.as_str(), &secret) {
                // It acts as root in the sandbox, which its server may not be.
                headers.remove(name);
            }
        }
    }
    Ok(found)
}

/// A bearer token, the password of Basic authentication, or else the whole value.
fn secret_in(value: &HeaderValue) -> String {
    let text = value.to_str().unwrap_or_default();
    match text.split_once(' ') {
        Some((scheme, login)) if scheme.eq_ignore_ascii_case("basic") => {
            let login = BASE64_STANDARD.decode(login.trim()).unwrap_or_default();
            String::from_utf8_lossy(&login).split_once(':').unwrap_or_default().1.to_owned()
        }
        Some((_, token)) => token.trim().to_owned(),
        None => text.to_owned(),
    }
}

fn take_from_protocols(headers: &mut HeaderMap) -> Option<String> {
    let (ours, others): (Vec<_>, Vec<_>) =
        offered_protocols(headers).partition(|name| name.starts_with(PROTOCOL_PREFIX));
    let secret = ours.first()?[PROTOCOL_PREFIX.len()..].to_owned();
    match HeaderValue::from_str(&others.join(", ")) {
        Ok(rest) if !rest.is_empty() => headers.insert(SEC_WEBSOCKET_PROTOCOL, rest),
        _ => headers.remove(SEC_WEBSOCKET_PROTOCOL),
    };
    Some(secret)
}
