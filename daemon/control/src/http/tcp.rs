//! Serving the TCP port, where a client has shown nothing yet, so each of its steps has a limit.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use ramet_protocol::limits::{
    API_HANDSHAKE_SECONDS, API_IDLE_SECONDS, MAX_API_CONNECTIONS, MAX_API_HEAD_BYTES,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::Daemon;
use crate::access::Pass;

/// How long a client whose token has ended has to learn of it.
pub const LAST_WORD: Duration = Duration::from_secs(2);

/// The pass of a connection's latest request. A client that has stopped reading is never handed the end
/// of its reply, so only closing the connection is rid of it.
#[derive(Clone, Default)]
pub struct Line(watch::Sender<Option<Pass>>);

impl Line {
    pub fn belongs_to(&self, pass: Option<Pass>) {
        self.0.send_replace(pass);
    }

    async fn until_revoked(&self) {
        let mut passes = self.0.subscribe();
        loop {
            let pass = passes.borrow_and_update().clone();
            tokio::select! {
                biased;
                _ = passes.changed() => {}
                Some(()) = async { drop(pass?.revoked().await); sleep(LAST_WORD).await; Some(()) } => return,
            }
        }
    }
}

/// Returns when the daemon has finished, and its last replies are sent.
pub async fn serve(daemon: Arc<Daemon>, mut listener: TcpListener, tls: Option<TlsAcceptor>, router: Router) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            () = daemon.until_finished() => break,
            Some(_) = clients.join_next() => {}
            // This `accept` waits out a lack of descriptors.
            (client, _) = axum::serve::Listener::accept(&mut listener), if clients.len() < MAX_API_CONNECTIONS => {
                clients.spawn(greet(daemon.clone(), client, tls.clone(), router.clone()));
            }
        }
    }
    drop(listener);
    while clients.join_next().await.is_some() {}
}

async fn greet(daemon: Arc<Daemon>, client: TcpStream, tls: Option<TlsAcceptor>, router: Router) {
    // Only a connection that has ended refuses this.
    let _ = client.set_nodelay(true);
    let Some(tls) = tls else { return answer(&daemon, client, router).await };
    if let Ok(Ok(client)) = timeout(Duration::from_secs(API_HANDSHAKE_SECONDS), tls.accept(client)).await {
        answer(&daemon, client, router).await;
    }
}

/// A connection's failure is its client's to report.
async fn answer(
    daemon: &Daemon,
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
) {
    let (line, router) = (Line::default(), TowerToHyperService::new(router));
    let service = service_fn(|mut request: Request<Incoming>| {
        line.belongs_to(None);
        request.extensions_mut().insert(line.clone());
        router.call(request)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(Duration::from_secs(API_IDLE_SECONDS))
        .max_buf_size(MAX_API_HEAD_BYTES)
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades();
    let mut connection = std::pin::pin!(connection);
    tokio::select! {
        _ = &mut connection => return,
        () = line.until_revoked() => return,
        () = daemon.until_finished() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
