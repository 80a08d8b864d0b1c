//! The HTTP gateway: one listener that leads to the ports of every VM, by the request's host name.

mod access;
mod page;
mod pipe;
mod proxy;

#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::HOST;
use axum::http::{Method, Request, StatusCode};
use axum::response::Response;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use ramet_base::error::{Context, Error, Result};
use ramet_base::home::Home;
use ramet_base::host::{Client, Listening, reset_on_close};
use ramet_protocol::api::{Code, Gateway};
use ramet_protocol::limits::{GATEWAY_IDLE_SECONDS, MAX_GATEWAY_CONNECTIONS};
use tracing::Instrument;

use crate::requests::{method_name, traced};
use crate::state::Server;
use page::page;

/// Serves until the result is dropped.
pub async fn start(server: &Arc<Server>, home: &Home) -> Result<Listening> {
    let suffix = &server.config.gateway_suffix;
    let bound =
        server.host.bind_as_usual(server.config.gateway_listen, &home.path().join("gateway-port")).await;
    let bound = bound.context("cannot start the gateway")?;
    let port = bound.port.get();
    let url = format!("http://PORT-VM.{suffix}:{port}");
    server.addresses.gateway.get_or_init(|| Gateway { port, suffix: suffix.to_string(), url });
    let server = server.clone();
    Ok(bound.serve(MAX_GATEWAY_CONNECTIONS, move |client| serve(server.clone(), client)))
}

async fn serve(server: Arc<Server>, client: Client) {
    let service = service_fn(|request: Request<Incoming>| async {
        let method = method_name(request.method());
        Ok::<_, Infallible>(traced(method, "gateway", answer(&server, request)).await)
    });
    reset_on_close(&client, true);
    let Ok(socket) = client.as_fd().try_clone_to_owned() else { return };
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(Duration::from_secs(GATEWAY_IDLE_SECONDS))
        .preserve_header_case(true)
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades()
        .await;
    // Reset if a body was cut short. An HTTP/1.0 client has no other way to learn of that.
    reset_on_close(socket, served.is_err_and(|error| error.is_user()));
}

async fn answer(server: &Arc<Server>, mut request: Request<Incoming>) -> Response {
    if request.method() == Method::CONNECT {
        return page(StatusCode::METHOD_NOT_ALLOWED, "the gateway is not a forward proxy");
    }
    let suffix = &server.config.gateway_suffix;
    let host = host_of(&request).to_owned();
    let Some((port, vm)) = suffix.route(&host) else {
        let message = format!("{host:?} names no VM's port; a host name here is PORT-VM.{suffix}");
        return page(StatusCode::NOT_FOUND, message);
    };
    let opened = async {
        let right = access::admit(server, &vm, port, request.headers_mut()).await?;
        Ok((server.engine.connect(right.vm().as_str(), port).await?, right))
    };
    let (tunnel, right) = match opened.await {
        Ok(opened) => opened,
        Err(error) => return page(status_of(&error), error),
    };
    let (near, far) = pipe::pipe();
    let server = server.clone();
    // If this fails or is cut, so does the next read of `near`.
    let carry = async move {
        tokio::select! {
            _ = tunnel.carry(far) => {}
            () = right.ended(&server.engine) => {}
        }
    };
    tokio::spawn(carry.in_current_span());
    proxy::exchange(request.map(Body::new), &host, near).await.unwrap_or_else(|error| {
        page(StatusCode::BAD_GATEWAY, format!("port {port} of {vm} gave no HTTP answer: {error}"))
    })
}

fn status_of(error: &Error) -> StatusCode {
    match error.code {
        Code::Unauthorized => StatusCode::UNAUTHORIZED,
        Code::Forbidden => StatusCode::FORBIDDEN,
        Code::VmNotFound => StatusCode::NOT_FOUND,
        Code::Evicted => StatusCode::GONE,
        Code::WrongState | Code::VmGone | Code::NoMemory | Code::BudgetExceeded | Code::ShuttingDown => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        _ => StatusCode::BAD_GATEWAY,
    }
}

/// The host in a request's target wins over its header (RFC 9112, 3.2.2).
fn host_of<B>(request: &Request<B>) -> &str {
    match request.uri().authority() {
        Some(authority) => authority.as_str(),
        None => request.headers().get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default(),
    }
}
