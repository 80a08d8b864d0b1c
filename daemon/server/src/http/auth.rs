//! Which credential a request needs, and which routes a token opens.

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
use ramet_access::{ActiveGrant, Caller, Permit, PermitKind, Starter, refusal};
use ramet_base::actor::Actor;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Code, USER_HEADER};

use super::tcp::ConnectionGrant;
use super::user::named_user;
use crate::state::Server;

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
pub enum ListenerKind {
    /// Only the data directory's owner can open it, so it needs no credential. If a request
    /// has one anyway, that is checked, and limits the request as it would over TCP.
    Unix,
    Tcp,
}

/// This comes before routing, since it rewrites a token's request.
pub async fn guard(
    State((server, listener)): State<(Arc<Server>, ListenerKind)>,
    request: Request,
    next: Next,
) -> Response {
    match serve(&server, listener, request, next).await {
        Ok(reply) => reply,
        Err(error) if error.code == Code::Unauthorized => {
            ([(WWW_AUTHENTICATE, "Bearer"), (CONNECTION, "close")], error).into_response()
        }
        Err(error) => error.into_response(),
    }
}

async fn serve(
    server: &Arc<Server>,
    listener: ListenerKind,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let caller = match (listener, secret(request.headers())) {
        _ if request.uri().path() == "/healthz" => Caller::Operator,
        (ListenerKind::Unix, None) => Caller::Operator,
        (_, Some(secret)) => server.authenticator.authenticate(secret).await?,
        (ListenerKind::Tcp, None) => return Err(refusal()),
    };
    if matches!(caller, Caller::Operator) {
        return Ok(Actor::Operator.scope(next.run(request)).await);
    }
    let grant = confine(server, &caller, &mut request)?;
    if let Some(connection) = request.extensions().get::<ConnectionGrant>() {
        connection.set(Some(grant.clone()));
    }
    let work = async {
        let kind = if request.uri().path().split('/').nth(4) == Some("files") {
            PermitKind::File
        } else {
            PermitKind::Request
        };
        let permit = server.permits.take(grant.identity().unwrap_or_default(), kind).await;
        request.extensions_mut().insert(permit.clone());
        (grant.actor().scope(next.run(request)).await, permit)
    };
    let (mut reply, permit) = tokio::select! {
        biased;
        done = work => done,
        error = grant.revoked() => return Err(error),
    };
    match reply.body().size_hint().exact() {
        Some(length) if length <= PIECE_BYTES as u64 => return Ok(reply),
        Some(length) => drop(reply.headers_mut().insert(CONTENT_LENGTH, length.into())),
        None => {}
    }
    let pieces = move |chunk: Result<Bytes, axum::Error>| {
        let _taken = &permit;
        stream::iter(match chunk {
            Ok(chunk) => chunk.chunks(PIECE_BYTES).map(|piece| Ok(chunk.slice_ref(piece))).collect(),
            Err(error) => vec![Err(error)],
        })
    };
    Ok(reply.map(|body| until_revoked(Body::from_stream(body.into_data_stream().flat_map(pieces)), grant)))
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

/// Admits a token's request, and rewrites it to name its user, and to name its VM by id. A name could be given to
/// another VM while the request is under way.
fn confine(server: &Server, caller: &Caller, request: &mut Request) -> Result<ActiveGrant> {
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let inside = target.strip_prefix("/v1/vms/").and_then(|rest| rest.split_once('/'));
    let is_open =
        |rest: &str| rest.split(['/', '?']).next().is_some_and(|word| OPEN_TO_TOKENS.contains(&word));
    let Some((vm, rest)) = inside.filter(|(_, rest)| is_open(rest)) else {
        let message = "a token can only run commands, open terminals and use files; this needs the API key";
        return Err(Error::new(Code::Forbidden, message));
    };
    let user = named_user(request.headers())?;
    let grant = caller.admit(&server.access, &percent_decode_str(vm).decode_utf8_lossy(), user.as_deref())?;
    *request.uri_mut() = format!("/v1/vms/{}/{rest}", grant.vm).parse().map_err(Error::bad_request)?;
    if let Some(user) = &grant.user {
        request.headers_mut().insert(USER_HEADER, HeaderValue::from_str(user).map_err(Error::bad_request)?);
    }
    request.extensions_mut().insert(grant.clone());
    Ok(grant)
}

/// Ends a streamed body with an error at a revocation, so that its client does not take a part for the whole.
pub fn until_revoked(body: Body, grant: ActiveGrant) -> Body {
    if body.size_hint().exact().is_some() {
        return body;
    }
    let revoked = Box::pin(async move { grant.revoked().await });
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
    grant: Option<ActiveGrant>,
    _permit: Option<Permit>,
}

impl Rights {
    /// The user to act as: the one that is `named`, or else the header's.
    pub fn user(&self, named: Option<String>, of_header: Option<String>) -> Result<Option<String>> {
        let user = named.or(of_header);
        if let (Some(grant), Some(user)) = (&self.grant, &user) {
            grant.check_user(user)?;
        }
        Ok(user)
    }

    pub fn starter(&self) -> Option<Starter> {
        self.grant.as_ref()?.starter.clone()
    }

    pub fn is_scoped(&self) -> bool {
        self.grant.is_some()
    }

    pub fn allow_all_users(&self) -> bool {
        self.grant.as_ref().is_none_or(ActiveGrant::allows_all_users)
    }

    /// Whether the caller may see a command of this user. One with no user is only for a caller who may be any.
    pub fn allow(&self, owner: Option<&str>) -> bool {
        self.allow_all_users()
            || self.grant.as_ref().zip(owner).is_some_and(|(grant, user)| grant.check_user(user).is_ok())
    }

    pub async fn revoked(&self) -> Error {
        match &self.grant {
            Some(grant) => grant.revoked().await,
            None => std::future::pending().await,
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Rights {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self { grant: parts.extensions.get().cloned(), _permit: parts.extensions.get().cloned() })
    }
}
