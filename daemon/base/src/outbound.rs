//! The HTTP client for the daemon's own requests, to buckets and webhooks.
//!
//! In an emulated host with an outer process, loopback is the real host's, as its user means it.

use std::env;
use std::error::Error as Cause;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::header::HOST;
use http::uri::Authority;
use http::{HeaderValue, Request, Uri};
use ramet_protocol::limits::{OUTBOUND_CONNECT_SECONDS, OUTBOUND_READ_SECONDS};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{NoProxy, Proxy, Url, redirect};
use tokio::sync::OnceCell;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

use crate::error::{Error, Result, one_line};
use crate::host::Host;
use crate::util::blocking;

const LOOPBACK: &str = "127.0.0.1";

pub struct Outbound {
    real_host: Option<Ipv4Addr>,
    client: OnceCell<Client>,
}

impl Outbound {
    pub fn new(host: &Host) -> Self {
        Self { real_host: host.real_loopback(), client: OnceCell::new() }
    }

    /// Made at its first use, since reading the host's certificates takes a while.
    pub async fn client(&self) -> Result<Client> {
        let real_host = self.real_host;
        let make = || blocking(move || Client::new(real_host, |name| env::var(name).ok()));
        self.client.get_or_try_init(make).await.cloned()
    }
}

/// Speaks HTTP/1.1, trusts the host's CAs, heeds the proxy variables and follows no redirect.
#[derive(Clone, Debug)]
pub struct Client {
    http: reqwest::Client,
    is_inner: bool,
}

impl Client {
    fn new(real_host: Option<Ipv4Addr>, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let tls = ClientConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::internal)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .http1_only()
            .user_agent(concat!("ramet/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(Duration::from_secs(OUTBOUND_CONNECT_SECONDS))
            .read_timeout(Duration::from_secs(OUTBOUND_READ_SECONDS))
            .no_proxy();
        for proxy in proxies(real_host, variable)? {
            builder = builder.proxy(proxy);
        }
        if let Some(real_host) = real_host {
            builder = builder.dns_resolver(Arc::new(RealLoopback(real_host)));
        }
        let http = builder.build().map_err(|error| Error::internal(explain(error)))?;
        Ok(Self { http, is_inner: real_host.is_some() })
    }

    /// Readies a request, and returns what is to send it. The `Host` header stays what the URL
    /// said, since S3 signs it.
    ///
    /// An object store's `HttpService::call` is `client.route(&mut request).call(request).await`.
    pub fn route<B>(&self, request: &mut Request<B>) -> &reqwest::Client {
        // An address is not looked up, so it takes a name to reach the resolver.
        if self.is_inner
            && let Some(authority) = request.uri().authority().filter(|to| to.host() == LOOPBACK)
        {
            let port = authority.port().map(|port| format!(":{port}")).unwrap_or_default();
            let mut parts = request.uri().clone().into_parts();
            parts.authority = Authority::try_from(format!("localhost{port}")).ok();
            if let (Ok(uri), Ok(host)) =
                (Uri::from_parts(parts), HeaderValue::try_from(format!("{LOOPBACK}{port}")))
            {
                *request.uri_mut() = uri;
                request.headers_mut().entry(HOST).or_insert(host);
            }
        }
        &self.http
    }
}

/// Loopback is never sent to a proxy, which would take it for its own.
fn proxies(real_host: Option<Ipv4Addr>, variable: impl Fn(&str) -> Option<String>) -> Result<Vec<Proxy>> {
    let variable = |name: &str| {
        [name, &name.to_uppercase()].into_iter().filter_map(&variable).find(|text| !text.is_empty())
    };
    let direct = variable("no_proxy").unwrap_or_default();
    if direct.trim() == "*" {
        return Ok(Vec::new());
    }
    let direct = NoProxy::from_string(&format!("localhost,127.0.0.0/8,::1,{direct}"));
    let kinds: [(_, fn(Url) -> _); 3] =
        [("http_proxy", Proxy::http), ("https_proxy", Proxy::https), ("all_proxy", Proxy::all)];
    let mut proxies = Vec::new();
    for (name, kind) in kinds {
        let Some(text) = variable(name) else { continue };
        // The value may hold a password.
        let bad = || Error::internal(format!("the daemon's variable {name} is not a proxy's URL"));
        let text = if text.contains("://") { text } else { format!("http://{text}") };
        let mut url = Url::parse(&text).map_err(|_| bad())?;
        if real_host.is_some() && url.host_str() == Some(LOOPBACK) {
            url.set_host(Some("localhost")).map_err(|_| bad())?;
        }
        proxies.push(kind(url).map_err(|_| bad())?.no_proxy(direct.clone()));
    }
    Ok(proxies)
}

/// Gives the real host's address for every name of loopback.
struct RealLoopback(Ipv4Addr);

impl Resolve for RealLoopback {
    fn resolve(&self, name: Name) -> Resolving {
        let real = SocketAddr::new(IpAddr::V4(self.0), 0);
        Box::pin(async move {
            let mut found = match name.as_str() {
                "localhost" => vec![real],
                name => tokio::net::lookup_host((name, 0)).await?.collect(),
            };
            for address in found.iter_mut().filter(|address| address.ip().is_loopback()) {
                *address = real;
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

/// Why a request failed, in one line and without its URL, which may hold credentials.
pub fn explain(error: reqwest::Error) -> String {
    let error = error.without_url();
    let root = std::iter::successors(Some(&error as &dyn Cause), |&cause| cause.source()).last();
    let root = one_line(&root.map(ToString::to_string).unwrap_or_default());
    match (error.is_connect(), error.is_timeout()) {
        (true, true) => "cannot connect: timed out".into(),
        (true, false) => format!("cannot connect: {root}"),
        (false, true) => "no reply in time".into(),
        (false, false) => root,
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a large C build")]
pub fn tls_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[cfg(test)]
mod tests {
    use http::HeaderMap;
    use tokio::net::TcpListener;

    use super::*;

    /// Stands for the real host. Nothing listens on the same port of 127.0.0.1.
    const REAL_HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

    /// Answers with the `Host` header and the request's target.
    async fn mirror(address: Ipv4Addr) -> u16 {
        let listener = TcpListener::bind((address, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let answer =
            async |uri: Uri, headers: HeaderMap| format!("{} {uri}", headers[HOST].to_str().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        port
    }

    async fn get(client: &Client, url: &str) -> String {
        let mut request = Request::get(url).body("").unwrap();
        let reply = client.route(&mut request).execute(request.try_into().unwrap()).await.unwrap();
        reply.text().await.unwrap()
    }

    #[tokio::test]
    async fn loopback_is_the_real_hosts_and_keeps_its_host_header() {
        let port = mirror(REAL_HOST).await;
        let client = Client::new(Some(REAL_HOST), |_| None).unwrap();
        for host in ["127.0.0.1", "localhost"] {
            assert_eq!(
                get(&client, &format!("http://{host}:{port}/a?b")).await,
                format!("{host}:{port} /a?b")
            );
        }
    }

    #[tokio::test]
    async fn a_proxy_on_the_real_hosts_loopback_gets_all_but_loopback() {
        let proxy = mirror(REAL_HOST).await;
        let port = mirror(REAL_HOST).await;
        let variable = |name: &str| (name == "HTTP_PROXY").then(|| format!("127.0.0.1:{proxy}"));
        let client = Client::new(Some(REAL_HOST), variable).unwrap();
        assert_eq!(get(&client, "http://a.invalid/b").await, "a.invalid http://a.invalid/b");
        assert_eq!(get(&client, &format!("http://127.0.0.1:{port}/b")).await, format!("127.0.0.1:{port} /b"));
    }
}
