//! Taking a data directory and opening the API's sockets, apart from what then serves them: the
//! daemon itself, or a forwarder to the daemon in an emulated host.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use ramet_base::error::{Context, Result};
use ramet_base::home::{Home, Lock, private_directory, write_private};
use ramet_base::random;
use ramet_protocol::limits::API_VANISHED_SECONDS;
use ramet_protocol::unix;
use rustix::net::sockopt;

pub struct Listeners {
    /// Keep it until the process ends: `ramet shutdown` waits for it.
    pub lock: Lock,
    pub unix: UnixListener,
    pub tcp: TcpListener,
    pub endpoint: ApiEndpoint,
}

/// How a client reaches the API over TCP.
#[derive(Clone)]
pub struct ApiEndpoint {
    pub url: String,
    pub api_key: String,
}

impl Listeners {
    /// Returns nothing if another daemon has the directory.
    pub fn open(home: &Home, listen: Option<SocketAddr>) -> Result<Option<Self>> {
        home.create()?;
        let Some(lock) = home.lock()? else { return Ok(None) };
        let tcp = match listen {
            Some(address) => TcpListener::bind(address).context(format!("cannot listen on {address}"))?,
            None => bind_usual_port(home).context("cannot listen on a loopback port")?,
        };
        notice_vanished_clients(&tcp).context("cannot turn TCP keepalive on")?;
        let endpoint = ApiEndpoint {
            url: format!("http://{}", tcp.local_addr()?),
            api_key: api_key(home).context("cannot store the API key")?,
        };
        let unix = bind_socket(home).context(format!("cannot listen on {}", home.socket().display()))?;
        Ok(Some(Self { lock, unix, tcp, endpoint }))
    }
}

/// Tells whoever started this process that requests will be answered. Until then, a starter passes
/// on what the process writes to standard error.
pub fn report_ready(url: &str) {
    // The starter may be gone.
    let _ = writeln!(io::stdout(), "{url}");
}

/// A client whose machine or network has gone sends nothing to say so, and its request would keep a VM awake
/// for ever. Each connection inherits these settings.
fn notice_vanished_clients(listener: &TcpListener) -> io::Result<()> {
    const PROBES: u32 = 5;
    let interval = Duration::from_secs(API_VANISHED_SECONDS) / (PROBES + 1);
    sockopt::set_tcp_keepidle(listener, interval)?;
    sockopt::set_tcp_keepintvl(listener, interval)?;
    sockopt::set_tcp_keepcnt(listener, PROBES)?;
    Ok(sockopt::set_socket_keepalive(listener, true)?)
}

/// Takes the port of the last run if it is free, so that a URL outlasts a restart.
fn bind_usual_port(home: &Home) -> io::Result<TcpListener> {
    let path = home.path().join("port");
    let usual = fs::read_to_string(&path).ok().and_then(|text| text.trim().parse::<u16>().ok());
    if let Some(listener) = usual.and_then(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()) {
        return Ok(listener);
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    write_private(&path, &format!("{}\n", listener.local_addr()?.port()))?;
    Ok(listener)
}

fn api_key(home: &Home) -> io::Result<String> {
    let path = home.path().join("api-key");
    match fs::read_to_string(&path) {
        Ok(key) if !key.trim().is_empty() => return Ok(key.trim().to_owned()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let key = format!("ramet_{:032x}", u128::from_le_bytes(random()?));
    write_private(&path, &format!("{key}\n"))?;
    Ok(key)
}

/// The socket needs no key, and the data directory may be one that others can enter. So it is made
/// in a private directory, and moved into place once only its owner can use it.
fn bind_socket(home: &Home) -> io::Result<UnixListener> {
    let run = home.path().join("run");
    private_directory(&run)?;
    let draft = run.join("api");
    // Left by a crash, if it is there at all.
    let _ = fs::remove_file(&draft);
    let listener = unix::bind(&draft)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
    fs::rename(draft, home.socket())?;
    Ok(listener)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_connection_to_the_port_is_probed_while_it_is_silent() {
        let directory = tempfile::tempdir().unwrap();
        let listeners = Listeners::open(&Home::at(directory.path()).unwrap(), None).unwrap().unwrap();
        let _client = std::net::TcpStream::connect(listeners.tcp.local_addr().unwrap()).unwrap();
        let (accepted, _) = listeners.tcp.accept().unwrap();
        assert!(sockopt::socket_keepalive(&accepted).unwrap());
        assert!(sockopt::tcp_keepidle(&accepted).unwrap().as_secs() < API_VANISHED_SECONDS);
    }
}
