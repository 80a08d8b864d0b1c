//! One request and its answer, passed between a client and a guest's server without being held.

use axum::body::Body;
use axum::http::header::{CONNECTION, HOST, PROXY_AUTHORIZATION, TE, UPGRADE};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri, Version};
use axum::response::Response;
use hyper::client::conn::http1;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};

/// `server` carries this one request, and is closed when the answer's body ends or is dropped.
pub async fn exchange(
    mut request: Request<Body>,
    host: &str,
    server: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> hyper::Result<Response> {
    let (mut sender, connection) =
        http1::Builder::new().preserve_header_case(true).handshake(TokioIo::new(server)).await?;
    tokio::spawn(connection.with_upgrades());

    let client = upgrade::on(&mut request);
    *request.uri_mut() = request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    keep_end_to_end(headers, true);
    if let Ok(host) = HeaderValue::from_str(host) {
        // A proxy in front of the gateway knows better.
        headers.entry("x-forwarded-host").or_insert(host.clone());
        headers.entry("x-forwarded-proto").or_insert(HeaderValue::from_static("http"));
        headers.insert(HOST, host);
    }

    let mut answer = sender.send_request(request).await?;
    let switches = answer.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches {
        tokio::spawn(join(client, upgrade::on(&mut answer)));
    }
    *answer.version_mut() = Version::HTTP_11;
    keep_end_to_end(answer.headers_mut(), switches);
    Ok(answer.map(Body::new))
}

async fn join(client: OnUpgrade, server: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        // However it ends, both are closed.
        let _ = copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
    }
}

/// Drops the headers that concern only one hop (RFC 9110, 7.6.1). hyper frames each body anew.
fn keep_end_to_end(headers: &mut HeaderMap, may_upgrade: bool) {
    let lists = headers.get_all(CONNECTION).iter().filter_map(|list| list.to_str().ok());
    let named: Vec<HeaderName> =
        lists.flat_map(|list| list.split(',')).filter_map(|name| name.trim().parse().ok()).collect();
    let upgrade = headers.remove(UPGRADE).filter(|_| may_upgrade && named.contains(&UPGRADE));
    let others = ["keep-alive", "proxy-connection"].map(HeaderName::from_static);
    for name in named.into_iter().chain([CONNECTION, PROXY_AUTHORIZATION, TE]).chain(others) {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}
