//! TLS for the API's TCP port.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use ramet_base::config::Config;
use ramet_base::error::{Context, Error, Result};
use ramet_base::home::{Home, private_directory, write_private};
use ramet_base::outbound::tls_provider;
use ramet_protocol::text;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ServerConfig};

/// Far more than any chain, and little enough for an environment variable.
const MAX_PEM_BYTES: u64 = 48 << 10;

/// A chain of certificates and its key, in PEM. As text, it can be handed to an emulated host.
pub struct Pem(pub String);

impl Pem {
    /// Nothing means plain HTTP. The caller holds the directory's lock. A certificate that has to be
    /// made is for `names`.
    pub fn choose(home: &Home, config: &Config, names: impl FnOnce() -> Vec<String>) -> Result<Option<Self>> {
        let is_exposed = config.listen.is_some_and(|address| !address.ip().to_canonical().is_loopback());
        let (certificate, key) = match (&config.tls_certificate, &config.tls_key) {
            (Some(_), None) | (None, Some(_)) => {
                return Err(Error::bad_request("give both a TLS certificate and its key, or neither"));
            }
            _ if !config.tls.unwrap_or(is_exposed || config.tls_key.is_some()) => return Ok(None),
            (Some(certificate), Some(key)) => (home.path().join(certificate), home.path().join(key)),
            (None, None) => {
                let certificate = home.own_certificate();
                let key = home.path().join("tls/key.pem");
                if !certificate.exists() {
                    sign_own(&certificate, &key, names()).context("cannot make a TLS certificate")?;
                }
                (certificate, key)
            }
        };
        let pem = Self(format!("{}\n{}", read(&certificate)?, read(&key)?));
        pem.acceptor().context(format!("cannot use {} and {}", certificate.display(), key.display()))?;
        Ok(Some(pem))
    }

    pub(crate) fn acceptor(&self) -> Result<TlsAcceptor> {
        let chain = CertificateDer::pem_slice_iter(self.0.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
        let chain = chain.filter(|chain| !chain.is_empty());
        let chain =
            chain.ok_or_else(|| Error::bad_request("there is no certificate in PEM, or a damaged one"))?;
        let key = PrivateKeyDer::from_pem_slice(self.0.as_bytes())
            .map_err(|_| Error::bad_request("there is no key in PEM that is without a passphrase"))?;
        let config = ServerConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        match config {
            Ok(mut config) => {
                // A Python client that reads a ticket on one thread while another writes can lose that
                // write, as one WebSocket handshake in 50 does on a busy machine.
                config.send_tls13_tickets = 0;
                Ok(Arc::new(config).into())
            }
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err(Error::bad_request("the key is not the certificate's"))
            }
            Err(error) => Err(Error::bad_request(error)),
        }
    }
}

fn read(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_PEM_BYTES + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_PEM_BYTES {
            return Err(io::Error::other(format!("it is over {MAX_PEM_BYTES} bytes")));
        }
        // A file that is not text has no PEM in it, which the parser then says.
        let text = text::decode(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes));
        // Files that were joined may each have a byte-order mark, and an environment variable holds no NUL.
        Ok(text.split_inclusive('\n').map(text::without_bom).collect::<String>().replace('\0', ""))
    };
    read().context(format!("cannot read {}", path.display()))
}

/// The certificate is written last, so that it is never there without its key.
fn sign_own(certificate: &Path, key: &Path, names: Vec<String>) -> Result<()> {
    let pair = rcgen::KeyPair::generate().map_err(Error::internal)?;
    let mut wanted = rcgen::CertificateParams::new(names).map_err(Error::internal)?;
    wanted.distinguished_name.push(rcgen::DnType::CommonName, "Ramet");
    let signed = wanted.self_signed(&pair).map_err(Error::internal)?;
    private_directory(key.parent().unwrap_or(key))?;
    write_private(key, &pair.serialize_pem())?;
    Ok(write_private(certificate, &signed.pem())?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn choose(home: &Path, toml: &str) -> Result<Option<String>> {
        let names = || vec!["localhost".into()];
        Ok(Pem::choose(&Home::at(home).unwrap(), &Config::parse(toml).unwrap(), names)?.map(|pem| pem.0))
    }

    #[test]
    fn tls_is_on_beyond_loopback_with_one_lasting_certificate() {
        let home = tempfile::tempdir().unwrap();
        for plain in ["", "listen = '127.0.0.1:1'", "listen = '[::1]:1'", "listen = '0.0.0.0:1'\ntls = false"]
        {
            assert_eq!(choose(home.path(), plain).unwrap(), None, "{plain}");
        }
        let own = choose(home.path(), "listen = '0.0.0.0:1'").unwrap().unwrap();
        let given = "tlsCertificate = 'tls/certificate.pem'\ntlsKey = 'tls/key.pem'";
        for secure in ["listen = '192.0.2.1:1'", "tls = true", given] {
            assert_eq!(choose(home.path(), secure).unwrap().as_ref(), Some(&own), "{secure}");
        }
    }

    #[test]
    fn a_certificate_that_cannot_be_used_says_why() {
        let home = tempfile::tempdir().unwrap();
        let other = tempfile::tempdir().unwrap();
        [&home, &other].iter().for_each(|home| drop(choose(home.path(), "tls = true").unwrap()));
        fs::copy(other.path().join("tls/key.pem"), home.path().join("other.pem")).unwrap();
        fs::write(home.path().join("binary"), [0x30, 0x82, 0xff]).unwrap();
        for (certificate, key, words) in [
            ("absent", "tls/key.pem", "cannot read"),
            ("binary", "tls/key.pem", "no certificate"),
            ("tls/certificate.pem", "binary", "no key"),
            ("tls/certificate.pem", "other.pem", "not the certificate's"),
            ("/dev/zero", "tls/key.pem", "over"),
        ] {
            let error = choose(home.path(), &format!("tlsCertificate = '{certificate}'\ntlsKey = '{key}'"));
            assert!(error.clone().unwrap_err().message.contains(words), "{error:?}");
        }
        assert!(choose(home.path(), "tlsKey = 'a'").unwrap_err().message.contains("both"));
    }
}
