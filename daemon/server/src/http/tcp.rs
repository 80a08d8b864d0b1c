//! Serving the TCP port, where a client is not authenticated yet, so each of its steps has a timeout.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use ramet_access::ActiveGrant;
use ramet_protocol::limits::{
    API_HANDSHAKE_SECONDS, API_IDLE_SECONDS, MAX_API_CONNECTIONS, MAX_API_HEAD_BYTES,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::state::Server;

/// How long a client whose token has ended has to learn of it.
pub const REVOCATION_GRACE: Duration = Duration::from_secs(2);

/// The grant of a connection's latest request. A client that has stopped reading is never handed the end
/// of its reply, so a revocation has to close the connection.
#[derive(Clone, Default)]
pub struct ConnectionGrant(watch::Sender<Option<ActiveGrant>>);

impl ConnectionGrant {
    pub fn set(&self, grant: Option<ActiveGrant>) {
        self.0.send_replace(grant);
    }

    async fn until_revoked(&self) {
        let mut grants = self.0.subscribe();
        loop {
            let grant = grants.borrow_and_update().clone();
            tokio::select! {
                biased;
                _ = grants.changed() => {}
                Some(()) = async { drop(grant?.revoked().await); sleep(REVOCATION_GRACE).await; Some(()) } => return,
            }
        }
    }
}

/// Returns when the engine has shut down, and its last replies are sent.
pub async fn serve(server: Arc<Server>, mut listener: TcpListener, tls: Option<TlsAcceptor>, router: Router) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            () = server.engine.until_shut_down() => break,
            Some(_) = clients.join_next() => {}
            // This `accept` waits out a lack of descriptors.
            (client, _) = axum::serve::Listener::accept(&mut listener), if clients.len() < MAX_API_CONNECTIONS => {
                clients.spawn(handshake(server.clone(), client, tls.clone(), router.clone()));
            }
        }
    }
    drop(listener);
    while clients.join_next().await.is_some() {}
}

async fn handshake(server: Arc<Server>, client: TcpStream, tls: Option<TlsAcceptor>, router: Router) {
    // Only a connection that has ended refuses this.
    let _ = client.set_nodelay(true);
    let Some(tls) = tls else { return answer(&server, client, router).await };
    if let Ok(Ok(client)) = timeout(Duration::from_secs(API_HANDSHAKE_SECONDS), tls.accept(client)).await {
        answer(&server, client, router).await;
    }
}

/// A connection's failure is its client's to report.
async fn answer(
    server: &Server,
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
) {
    let grant = ConnectionGrant::default();
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: Request<Incoming>| {
        grant.set(None);
        request.extensions_mut().insert(grant.clone());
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
        () = grant.until_revoked() => return,
        () = server.engine.until_shut_down() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
