//! TLS, for `ramet serve` and for a client of a daemon elsewhere.

use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use ramet_control::config::Config;
use ramet_control::home::Home;
use ramet_control::listen::Access;
use ramet_control::tls::{Pem, provider};
use ramet_protocol::limits::API_HANDSHAKE_SECONDS;
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

use crate::output::notice;

/// Decides whether the TCP port speaks TLS, and puts that in its URL.
pub fn for_daemon(home: &Home, config: &Config, access: &mut Access) -> Result<Option<Pem>> {
    let address = config.listen.map(|address| address.ip());
    let names = || {
        let host = rustix::system::uname().nodename().to_str().ok().map(str::to_owned);
        let own = ramet_emulator::own_addresses().unwrap_or_default().into_iter().map(|own| own.to_string());
        let fixed = ["localhost", "127.0.0.1", "::1"].map(String::from).into_iter();
        fixed
            .chain(host.filter(|name| name.is_ascii()))
            .chain(address.map(|ip| ip.to_string()))
            .chain(own)
            .collect()
    };
    let pem = Pem::choose(home, config, names)?;
    if pem.is_some() {
        access.url = access.url.replacen("http:", "https:", 1);
    } else if address.is_some_and(|ip| !ip.is_loopback()) {
        notice("the API is plain HTTP; across a network, put a TLS proxy or a tunnel in front of it");
    }
    if pem.is_some() && config.tls_certificate.is_none() {
        let file = home.own_certificate();
        notice(format_args!(
            "the API's certificate is self-signed; give clients {} as RAMET_CA_FILE",
            file.display()
        ));
    }
    Ok(pem)
}

/// Returns a plain stream, which a thread carries on over TLS. Unlike a TLS session, it can be read
/// by one thread while another writes.
pub fn connect(authority: &str, stream: TcpStream) -> Result<UnixStream> {
    let host = authority.rsplit_once(':').map_or(authority, |(host, _)| host).trim_matches(['[', ']']);
    let name = ServerName::try_from(host.to_owned())?;
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots()?)
        .with_no_client_auth();
    let (near, far) = UnixStream::pair()?;
    stream.set_nonblocking(true)?;
    far.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (secure, far) = runtime.block_on(async {
        let handshake =
            TlsConnector::from(Arc::new(config)).connect(name, tokio::net::TcpStream::from_std(stream)?);
        let secure = tokio::time::timeout(Duration::from_secs(API_HANDSHAKE_SECONDS), handshake).await;
        anyhow::Ok((
            secure.context("its TLS handshake timed out")?.map_err(explain)?,
            tokio::net::UnixStream::from_std(far)?,
        ))
    })?;
    thread::Builder::new().spawn(move || {
        let ((from_daemon, to_daemon), (from_here, to_here)) = (io::split(secure), far.into_split());
        // A daemon that refuses a request may close before it has read it all, and still say why.
        runtime.block_on(async { tokio::join!(carry(from_daemon, to_here), carry(from_here, to_daemon)) });
    })?;
    Ok(near)
}

/// Whoever reads the other end finds it cut short, and reports that.
async fn carry(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let _ = io::copy(&mut from, &mut to).await;
    let _ = to.shutdown().await;
    let _ = io::copy(&mut from, &mut io::sink()).await;
}

fn roots() -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let Some(file) = env::var_os("RAMET_CA_FILE").filter(|file| !file.is_empty()) else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(roots);
    };
    let what = format!("RAMET_CA_FILE names {}", Path::new(&file).display());
    roots.add_parsable_certificates(
        CertificateDer::pem_file_iter(&file).context(what.clone())?.map_while(Result::ok),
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
