//! The host's package mirrors, proxies and certificates, as a guest must be given them.

pub mod apt;
mod certificates;

use std::path::PathBuf;

use anyhow::{Context, Result};
use ramet_protocol::fetch::HostSettings;
use ramet_protocol::net::HOST_NAME;
use url::{Host, Url};

use crate::environment::variable;
use apt::Apt;

const APT_FILE: &str = "/etc/apt/apt.conf.d/90ramet-host";
/// `update-ca-certificates` keeps what is here.
const CERTIFICATES_FILE: &str = "/usr/local/share/ca-certificates/ramet-host.crt";
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const RED_HAT_BUNDLE: &str = "/etc/pki/tls/certs/ca-bundle.crt";

pub fn settings() -> Result<HostSettings> {
    let mut guest = Guest::default();
    let result = guest.proxies().and_then(|()| guest.apt()).and_then(|()| guest.indexes());
    result.and_then(|()| guest.certificates()).context("cannot read the host's package settings")?;
    Ok(guest.0)
}

pub fn is_loopback(url: &Url) -> bool {
    // The host of a URL with an uncommon scheme is never parsed as an address.
    match url.host_str().map(Host::parse) {
        Some(Ok(Host::Domain(name))) => name == "localhost" || name.ends_with(".localhost"),
        Some(Ok(Host::Ipv4(address))) => address.is_loopback() || address.is_unspecified(),
        Some(Ok(Host::Ipv6(address))) => address.is_loopback(),
        _ => false,
    }
}

#[derive(Default)]
struct Guest(HostSettings);

impl Guest {
    /// Lets the guest reach a server, and returns its URL there. An error names `source` and not
    /// the URL, which may hold a password.
    fn reach(&mut self, text: &str, source: &str) -> Result<String> {
        let whole = if text.contains("://") { text.into() } else { format!("http://{text}") };
        let mut url = Url::parse(&whole).with_context(|| format!("{source} is not a URL"))?;
        if is_loopback(&url) {
            url.set_host(Some(HOST_NAME))?;
        }
        // Of the schemes that occur here, only those of SOCKS have no known port.
        let port = url.port_or_known_default().unwrap_or(1080);
        let rule = url.host_str().and_then(|host| format!("{host}:{port}").parse().ok());
        let rule =
            rule.with_context(|| format!("{source} has no host name or IPv4 address for a guest to reach"))?;
        if !self.0.allow.contains(&rule) {
            self.0.allow.push(rule);
        }
        Ok(if whole.ends_with('/') { url.into() } else { url.as_str().trim_end_matches('/').into() })
    }

    fn set(&mut self, name: &str, value: &str) {
        self.0.env.insert(name.into(), value.into());
    }

    fn run(&mut self, command: &str) {
        *self.0.script.get_or_insert_default() += &format!("{command}\n");
    }

    fn proxies(&mut self) -> Result<()> {
        for name in ["http_proxy", "https_proxy", "all_proxy"] {
            let names = [name, &name.to_uppercase()];
            let Some(proxy) = variable(&names) else { continue };
            let proxy = self.reach(&proxy, name)?;
            names.iter().for_each(|name| self.set(name, &proxy));
        }
        if !self.0.env.is_empty() {
            let names = ["no_proxy", "NO_PROXY"];
            let theirs = variable(&names).map(|list| list + ",").unwrap_or_default();
            let list = if theirs == "*," {
                "*".into()
            } else {
                format!("{theirs}localhost,127.0.0.1,::1,{HOST_NAME}")
            };
            names.iter().for_each(|name| self.set(name, &list));
        }
        Ok(())
    }

    fn apt(&mut self) -> Result<()> {
        let apt = Apt::of_host();
        let mut lines = String::new();
        for scheme in ["http", "https"] {
            // sudo drops the variables, so apt gets those in its file too.
            let proxy = match apt.proxies.get(scheme) {
                Some(proxy) => Some(self.reach(proxy, "apt's proxy")?),
                None => self.0.env.get(&format!("{scheme}_proxy")).cloned(),
            };
            let Some(proxy) = proxy else { continue };
            lines += &format!("Acquire::{scheme}::Proxy \"{proxy}\";\n");
            lines += &format!("Acquire::{scheme}::Proxy::{HOST_NAME} \"DIRECT\";\n");
        }
        if !lines.is_empty() {
            self.0.files.insert(APT_FILE.into(), lines);
        }

        let mirrors = [
            (apt.debian, apt::DEBIAN, r"deb\.debian\.org/debian"),
            (apt.security, apt::DEBIAN_SECURITY, r"(deb|security)\.debian\.org/debian-security"),
            (apt.ubuntu, "http://archive.ubuntu.com/ubuntu", r"(archive|security)\.ubuntu\.com/ubuntu"),
        ];
        for (mirror, usual, pattern) in mirrors {
            let Some(mirror) = mirror else { continue };
            let mirror = self.reach(&mirror, "apt's mirror")?;
            if mirror != usual {
                let text =
                    mirror.replace('\\', "%5C").replace('\'', "%27").replace('#', "%23").replace('&', r"\&");
                self.run(&format!(
                    "for f in /etc/apt/sources.list /etc/apt/sources.list.d/*; do \
                     [ ! -f \"$f\" ] || sed -i -E 's#https?://{pattern}/?( |$)#{text} #; s# +$##' \"$f\"; done"
                ));
            }
        }
        Ok(())
    }

    fn indexes(&mut self) -> Result<()> {
        let home = std::env::home_dir().unwrap_or_default();
        let named = |names: &[&str]| variable(names).map(PathBuf::from);
        let config = named(&["XDG_CONFIG_HOME"]).unwrap_or(home.join(".config"));
        let pip_files = [config.join("pip/pip.conf"), home.join(".pip/pip.conf"), "/etc/pip.conf".into()];
        let pip_files = Vec::from_iter(named(&["PIP_CONFIG_FILE"]).into_iter().chain(pip_files));
        let pip = |name, key| variable(&[name]).or_else(|| setting(&pip_files, key)).unwrap_or_default();

        // pip takes plain HTTP only from loopback and from hosts that it is told to trust.
        let mut trusted =
            Vec::from_iter(pip("PIP_TRUSTED_HOST", "trusted-host").split_whitespace().map(String::from));
        for (name, key) in [("PIP_INDEX_URL", "index-url"), ("PIP_EXTRA_INDEX_URL", "extra-index-url")] {
            let given = pip(name, key);
            let urls = given.split_whitespace().filter(|url| url.starts_with("http"));
            let urls = urls.map(|url| self.reach(url, "pip's index")).collect::<Result<Vec<_>>>()?;
            if urls.iter().any(|url| url.starts_with("http:") && url.contains(HOST_NAME)) {
                trusted.push(HOST_NAME.into());
            }
            self.set(name, &urls.join(" "));
        }
        trusted.dedup();
        self.set("PIP_TRUSTED_HOST", &trusted.join(" "));
        self.0.env.retain(|_, value| !value.is_empty());

        let user_file =
            named(&["npm_config_userconfig", "NPM_CONFIG_USERCONFIG"]).unwrap_or(home.join(".npmrc"));
        let npm_files =
            [user_file, "/usr/local/etc/npmrc".into(), "/usr/etc/npmrc".into(), "/etc/npmrc".into()];
        let npm = variable(&["npm_config_registry", "NPM_CONFIG_REGISTRY"])
            .or_else(|| setting(&npm_files, "registry"));
        if let Some(registry) = npm {
            let registry = self.reach(&registry, "npm's registry")?;
            self.set("NPM_CONFIG_REGISTRY", &registry);
        }
        Ok(())
    }

    fn certificates(&mut self) -> Result<()> {
        let extra = certificates::extra()?;
        if extra.is_empty() {
            return Ok(());
        }
        self.0.files.insert(CERTIFICATES_FILE.into(), extra);
        // Far quicker than `update-ca-certificates`, which an image may lack.
        self.run("mkdir -p /etc/ssl/certs");
        self.run(&format!("[ -f {BUNDLE} ] || [ ! -f {RED_HAT_BUNDLE} ] || cat {RED_HAT_BUNDLE} >{BUNDLE}"));
        self.run(&format!("[ ! -f {RED_HAT_BUNDLE} ] || cat {CERTIFICATES_FILE} >>{RED_HAT_BUNDLE}"));
        self.run(&format!("cat {CERTIFICATES_FILE} >>{BUNDLE}"));
        // These programs have their own lists of certificate authorities.
        self.set("NODE_EXTRA_CA_CERTS", CERTIFICATES_FILE);
        ["PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"].iter().for_each(|name| self.set(name, BUNDLE));
        Ok(())
    }
}

/// From the first of these INI files that has the key. A value may go on in indented lines.
fn setting(files: &[PathBuf], key: &str) -> Option<String> {
    files.iter().find_map(|file| {
        let bytes = std::fs::read(file).ok()?;
        let text = ramet_protocol::text::decode(&bytes).ok()?;
        let mut lines = text.lines();
        let first = lines.find_map(|line| {
            line.split_once(['=', ':'])
                .filter(|(name, _)| name.trim().replace('_', "-") == key)
                .map(|(_, value)| value)
        })?;
        let more = lines.take_while(|line| line.starts_with([' ', '\t']) && !line.contains('='));
        Some(
            more.fold(first.to_owned(), |value, line| value + line)
                .trim()
                .trim_matches(['"', '\''])
                .to_owned(),
        )
    })
}
