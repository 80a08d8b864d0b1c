//! Whether `ramet serve` speaks TLS, and with which certificate.

use anyhow::Result;
use ramet_base::config::Config;
use ramet_base::home::Home;
use ramet_server::listen::ApiEndpoint;
use ramet_server::tls::Pem;

use crate::output::notice;

/// Decides whether the TCP port speaks TLS, and puts that in its URL.
pub fn for_daemon(home: &Home, config: &Config, endpoint: &mut ApiEndpoint) -> Result<Option<Pem>> {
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
        endpoint.url = endpoint.url.replacen("http:", "https:", 1);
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
