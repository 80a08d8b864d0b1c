//! The HTTP gateway: one listener that leads to the ports of every VM, by the request's host name.

mod access;
mod page;
mod pipe;
mod proxy;
mod route;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Method, Request, StatusCode};
use axum::response::Response;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use ramet_protocol::api::{Code, Gateway};
use ramet_protocol::limits::{GATEWAY_IDLE_SECONDS, MAX_GATEWAY_CONNECTIONS};

use crate::Daemon;
use crate::error::{Context, Error, Result};
use crate::ports::listener::{Client, Listening, reset_on_close};
use crate::ports::tunnel::Tunnel;
use page::page;
pub use route::Suffix;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// By default a port on loopback, the same as last time if it is free.
    pub listen: Option<SocketAddr>,
    pub suffix: Suffix,
}

/// Serves until the result is dropped.
pub(crate) async fn start(daemon: &Arc<Daemon>, Options { listen, suffix }: Options) -> Result<Listening> {
    let bound = daemon.ports.host.bind_as_usual(listen, &daemon.home.path().join("gateway-port")).await;
    let bound = bound.context("cannot start the gateway")?;
    let port = bound.port.get();
    let url = format!("http://PORT-VM.{suffix}:{port}");
    daemon.gateway.get_or_init(|| Gateway { port, suffix: suffix.to_string(), url });
    let daemon = daemon.clone();
    Ok(bound.serve(MAX_GATEWAY_CONNECTIONS, move |client| serve(daemon.clone(), suffix.clone(), client)))
}

async fn serve(daemon: Arc<Daemon>, suffix: Suffix, client: Client) {
    let service =
        service_fn(|request| async { Ok::<_, Infallible>(answer(&daemon, &suffix, request).await) });
    reset_on_close(&client, true);
    let Ok(socket) = client.as_fd().try_clone_to_owned() else { return };
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(Duration::from_secs(GATEWAY_IDLE_SECONDS))
        .preserve_header_case(true)
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades()
        .await;
    // A body that was cut. For an HTTP/1.0 client, nothing but the reset says so.
    reset_on_close(socket, served.is_err_and(|error| error.is_user()));
}

async fn answer(daemon: &Arc<Daemon>, suffix: &Suffix, mut request: Request<Incoming>) -> Response {
    if request.method() == Method::CONNECT {
        return page(StatusCode::METHOD_NOT_ALLOWED, "the gateway is not a forward proxy");
    }
    let host = route::host(&request).to_owned();
    let Some((port, vm)) = suffix.route(&host) else {
        let message = format!("{host:?} names no VM's port; a host name here is PORT-VM.{suffix}");
        return page(StatusCode::NOT_FOUND, message);
    };
    let opened = async {
        let right = access::admit(daemon, &vm, port, request.headers_mut()).await?;
        Ok((Tunnel::open(daemon, right.vm().as_str(), port).await?, right))
    };
    let (tunnel, right) = match opened.await {
        Ok(opened) => opened,
        Err(error) => return page(status_of(&error), error),
    };
    let (near, far) = pipe::pipe();
    let daemon = daemon.clone();
    // If this fails or is cut, so does the next read of `near`.
    tokio::spawn(async move {
        tokio::select! {
            _ = tunnel.carry(far) => {}
            () = right.ended(&daemon) => {}
        }
    });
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
