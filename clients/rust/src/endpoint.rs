//! Where a daemon listens, and how to connect to it.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub enum Endpoint {
    Unix(PathBuf),
    /// A Unix socket that this function connects to, which may first start the daemon.
    OnDemand(Box<dyn Fn() -> Result<UnixStream> + Send + Sync>),
    Remote(Remote),
}

/// A daemon that is reached by TCP. Errors name the variables that users set these with.
pub struct Remote {
    /// `HOST:PORT`.
    authority: String,
    uses_tls: bool,
    /// The certificates to trust, in PEM. Without it the system's are trusted.
    ca_file: Option<PathBuf>,
}

impl Endpoint {
    /// The value of the `Host` header.
    pub(crate) fn authority(&self) -> &str {
        match self {
            Self::Remote(remote) => &remote.authority,
            Self::Unix(_) | Self::OnDemand(_) => "localhost",
        }
    }

    /// Returns a blocking stream socket that carries plain HTTP.
    pub(crate) fn connect(&self) -> Result<OwnedFd> {
        match self {
            Self::Unix(path) => Ok(ramet_protocol::unix::connect(path)?.into()),
            Self::OnDemand(connect) => Ok(connect()?.into()),
            Self::Remote(remote) => remote.connect().with_context(|| {
                format!("cannot reach the daemon at {}, which RAMET_URL names", remote.authority)
            }),
        }
    }
}

impl Remote {
    pub fn parse(url: &str, ca_file: Option<PathBuf>) -> Result<Self> {
        let (scheme, host) = url.trim_end_matches('/').split_once("://").unwrap_or_default();
        let is_host = !host.is_empty()
            && host.bytes().all(|byte| byte.is_ascii_graphic())
            && !host.contains(['/', '@', '?', '#']);
        if !matches!(scheme, "http" | "https") || !is_host {
            bail!("RAMET_URL must look like http://HOST:PORT or https://HOST:PORT, which {url:?} does not");
        }
        let uses_tls = scheme == "https";
        let has_port = !host.ends_with(']') && host.contains(':');
        let default_port = if uses_tls { 443 } else { 80 };
        let authority = if has_port { host.to_owned() } else { format!("{host}:{default_port}") };
        Ok(Self { authority, uses_tls, ca_file })
    }

    /// The name or address, without the port or the brackets of IPv6.
    pub fn host(&self) -> &str {
        let host = self.authority.rsplit_once(':').map_or(self.authority.as_str(), |(host, _)| host);
        host.trim_matches(['[', ']'])
    }

    fn connect(&self) -> Result<OwnedFd> {
        let stream = connect_tcp(&self.authority)?;
        if self.uses_tls {
            Ok(tls::connect(self.host(), stream, self.ca_file.as_deref())?.into())
        } else {
            Ok(stream.into())
        }
    }
}

fn connect_tcp(authority: &str) -> io::Result<TcpStream> {
    let mut last_error = io::Error::other("the name has no address");
    for address in authority.to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_http_or_https_with_no_path() {
        let parse = |url| Remote::parse(url, None).map(|remote| (remote.authority, remote.uses_tls));
        assert_eq!(parse("http://127.0.0.1:7000/").unwrap(), ("127.0.0.1:7000".into(), false));
        assert_eq!(parse("https://[::1]").unwrap(), ("[::1]:443".into(), true));
        for url in ["ftp://a:1", "a:1", "http://", "http://a:1/v1", "http://a b"] {
            assert!(parse(url).is_err(), "{url}");
        }
    }
}
