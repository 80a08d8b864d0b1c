//! TLS to a remote daemon.

use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ramet_protocol::limits::API_HANDSHAKE_SECONDS;
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

/// Does the handshake, and returns a plain socket whose bytes a thread relays over TLS. Unlike a TLS
/// session, that socket can be read by one thread while another writes, as a WebSocket needs.
pub fn connect(host: &str, stream: TcpStream, ca_file: Option<&Path>) -> Result<UnixStream> {
    let name = ServerName::try_from(host.to_owned())?;
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a large C build")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots(ca_file)?)
        .with_no_client_auth();
    let (client_end, relay_end) = UnixStream::pair()?;
    stream.set_nonblocking(true)?;
    relay_end.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (session, relay_end) = runtime.block_on(async {
        let handshake =
            TlsConnector::from(Arc::new(config)).connect(name, tokio::net::TcpStream::from_std(stream)?);
        let session = tokio::time::timeout(Duration::from_secs(API_HANDSHAKE_SECONDS), handshake).await;
        let session = session.context("its TLS handshake timed out")?.map_err(explain)?;
        anyhow::Ok((session, tokio::net::UnixStream::from_std(relay_end)?))
    })?;
    thread::Builder::new().spawn(move || {
        let (from_daemon, to_daemon) = io::split(session);
        let (from_client, to_client) = relay_end.into_split();
        // Neither direction ends the other: a daemon that stops reading a request may still say why.
        runtime
            .block_on(async { tokio::join!(relay(from_daemon, to_client), relay(from_client, to_daemon)) });
    })?;
    Ok(client_end)
}

/// Ignores errors, because the reader at the other end sees a truncated stream and reports that.
async fn relay(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let _ = io::copy(&mut from, &mut to).await;
    let _ = to.shutdown().await;
    let _ = io::copy(&mut from, &mut io::sink()).await;
}

fn roots(ca_file: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let Some(file) = ca_file else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(roots);
    };
    let what = format!("RAMET_CA_FILE names {}", file.display());
    roots.add_parsable_certificates(
        CertificateDer::pem_file_iter(file).context(what.clone())?.map_while(Result::ok),
    );
    ensure!(!roots.is_empty(), "{what}, which holds no certificate in PEM");
    Ok(roots)
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            anyhow!("{error}; RAMET_CA_FILE names a certificate to trust")
        }
        Some(rustls::Error::InvalidMessage(_)) => anyhow!("it does not speak TLS"),
        _ => error.into(),
    }
}
