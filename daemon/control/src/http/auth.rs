//! What a request must show, and which routes a token opens.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_LENGTH, SEC_WEBSOCKET_PROTOCOL, WWW_AUTHENTICATE,
};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use percent_encoding::percent_decode_str;
use ramet_protocol::api::Code;

use super::tcp::Line;
use crate::Daemon;
use crate::access::{Caller, Pass, Seat, Starter, Use, refusal};
use crate::actor::Actor;
use crate::agent::{USER_HEADER, named_user};
use crate::error::{Error, Result};

pub const TOKEN_HEADER: &str = "X-Freestyle-Identity-Access-Token";
/// A browser can give a WebSocket no header but its subprotocols.
pub const PROTOCOL_PREFIX: &str = "ramet.bearer.";
/// A larger reply goes in pieces, so that it can be cut between two.
const PIECE_BYTES: usize = 64 << 10;
/// What may follow `/v1/vms/{id}/` for a token. A new route is closed to tokens until it is here.
const OPEN_TO_TOKENS: [&str; 11] = [
    "exec",
    "exec-await",
    "commands",
    "pty",
    "terminals",
    "files",
    "stat",
    "mkdir",
    "pack",
    "unpack",
    "watch-files",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Door {
    /// Only the data directory's owner can open it, so it asks for nothing. What a request shows
    /// there all the same is checked, and is all that it gets.
    Unix,
    Tcp,
}

/// This comes before routing, since it rewrites a token's request.
pub async fn guard(
    State((daemon, door)): State<(Arc<Daemon>, Door)>,
    request: Request,
    next: Next,
) -> Response {
    match serve(&daemon, door, request, next).await {
        Ok(reply) => reply,
        Err(error) if error.code == Code::Unauthorized => {
            ([(WWW_AUTHENTICATE, "Bearer"), (CONNECTION, "close")], error).into_response()
        }
        Err(error) => error.into_response(),
    }
}

async fn serve(daemon: &Arc<Daemon>, door: Door, mut request: Request, next: Next) -> Result<Response> {
    let caller = match (door, secret(request.headers())) {
        _ if request.uri().path() == "/healthz" => Caller::Operator,
        (Door::Unix, None) => Caller::Operator,
        (_, Some(secret)) => daemon.authenticate(secret).await?,
        (Door::Tcp, None) => return Err(refusal()),
    };
    if matches!(caller, Caller::Operator) {
        return Ok(Actor::Operator.does(next.run(request)).await);
    }
    let pass = confine(daemon, &caller, &mut request)?;
    if let Some(line) = request.extensions().get::<Line>() {
        line.belongs_to(Some(pass.clone()));
    }
    let work = async {
        let kind =
            if request.uri().path().split('/').nth(4) == Some("files") { Use::File } else { Use::Request };
        let seat = daemon.doorkeeper.seats.take(pass.identity().unwrap_or_default(), kind).await;
        request.extensions_mut().insert(seat.clone());
        (Actor::holding(&pass).does(next.run(request)).await, seat)
    };
    let (mut reply, seat) = tokio::select! {
        biased;
        done = work => done,
        error = pass.revoked() => return Err(error),
    };
    match reply.body().size_hint().exact() {
        Some(length) if length <= PIECE_BYTES as u64 => return Ok(reply),
        Some(length) => drop(reply.headers_mut().insert(CONTENT_LENGTH, length.into())),
        None => {}
    }
    let pieces = move |chunk: Result<Bytes, axum::Error>| {
        let _taken = &seat;
        stream::iter(match chunk {
            Ok(chunk) => chunk.chunks(PIECE_BYTES).map(|piece| Ok(chunk.slice_ref(piece))).collect(),
            Err(error) => vec![Err(error)],
        })
    };
    Ok(reply.map(|body| until_revoked(Body::from_stream(body.into_data_stream().flat_map(pieces)), pass)))
}

/// The API key or token of a request, wherever it is. One that cannot be read is empty, and so wrong.
pub fn secret(headers: &HeaderMap) -> Option<&str> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, secret)| secret);
    let offered = offered_protocols(headers).find_map(|name| name.strip_prefix(PROTOCOL_PREFIX));
    let is_meant = headers.contains_key(AUTHORIZATION) || headers.contains_key(TOKEN_HEADER);
    bearer.or(text(TOKEN_HEADER)).or(offered).map(str::trim).or(is_meant.then_some(""))
}

pub fn offered_protocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lists = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim)
}

/// Leaves a request that names the admitted VM by its id, which cannot pass to another VM as a name
/// can, and that names its user.
fn confine(daemon: &Arc<Daemon>, caller: &Caller, request: &mut Request) -> Result<Pass> {
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let inside = target.strip_prefix("/v1/vms/").and_then(|rest| rest.split_once('/'));
    let is_open =
        |rest: &str| rest.split(['/', '?']).next().is_some_and(|word| OPEN_TO_TOKENS.contains(&word));
    let Some((vm, rest)) = inside.filter(|(_, rest)| is_open(rest)) else {
        let message = "a token can only run commands, open terminals and use files; this needs the API key";
        return Err(Error::new(Code::Forbidden, message));
    };
    let user = named_user(request.headers())?;
    let pass = caller.admit(daemon, &percent_decode_str(vm).decode_utf8_lossy(), user.as_deref())?;
    *request.uri_mut() = format!("/v1/vms/{}/{rest}", pass.vm).parse().map_err(Error::bad_request)?;
    if let Some(user) = &pass.user {
        request.headers_mut().insert(USER_HEADER, HeaderValue::from_str(user).map_err(Error::bad_request)?);
    }
    request.extensions_mut().insert(pass.clone());
    Ok(pass)
}

/// A stream is cut, so that its client does not take it for whole.
pub fn until_revoked(body: Body, pass: Pass) -> Body {
    if body.size_hint().exact().is_some() {
        return body;
    }
    let revoked = Box::pin(async move { pass.revoked().await });
    Body::from_stream(stream::unfold(Some((body.into_data_stream(), revoked)), |state| async {
        let (mut chunks, mut revoked) = state?;
        tokio::select! {
            biased;
            error = &mut revoked => Some((Err(axum::Error::new(error)), None)),
            chunk = chunks.next() => Some((chunk?, Some((chunks, revoked)))),
        }
    }))
}

/// For a route that takes a user from elsewhere than the header, or that outlasts its reply.
#[derive(Clone, Default)]
pub struct Rights {
    pass: Option<Pass>,
    _seat: Option<Seat>,
}

impl Rights {
    /// The user to act as: the one that is `named`, or else the header's.
    pub fn user(&self, named: Option<String>, of_header: Option<String>) -> Result<Option<String>> {
        let user = named.or(of_header);
        self.pass.as_ref().zip(user.as_ref()).map_or(Ok(()), |(pass, user)| pass.check_user(user))?;
        Ok(user)
    }

    pub fn starter(&self) -> Option<Starter> {
        self.pass.as_ref()?.starter.clone()
    }

    pub fn is_scoped(&self) -> bool {
        self.pass.is_some()
    }

    pub fn allow_all_users(&self) -> bool {
        self.pass.as_ref().is_none_or(Pass::allows_all_users)
    }

    /// An old agent does not say whose a command is.
    pub fn allow(&self, owner: Option<&str>) -> bool {
        self.allow_all_users()
            || self.pass.as_ref().zip(owner).is_some_and(|(pass, user)| pass.check_user(user).is_ok())
    }

    pub async fn revoked(&self) -> Error {
        match &self.pass {
            Some(pass) => pass.revoked().await,
            None => std::future::pending().await,
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Rights {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self { pass: parts.extensions.get().cloned(), _seat: parts.extensions.get().cloned() })
    }
}
