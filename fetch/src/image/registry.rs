//! Images in a registry.

use std::io::{self, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol, SizedStream};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use ramet_protocol::api::Code;
use ramet_protocol::fetch::{Credentials, Image, Progress, Report};
use ramet_protocol::limits::REGISTRY_TIMEOUT;
use tokio::runtime::Runtime;
use url::Url;

use super::manifest::Descriptor;
use super::{Store, choose, credentials, document, parse, unpack};
use crate::host::is_loopback;
use crate::stream::Hasher;
use crate::{Watcher, refusal};

const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
/// How often the download of one blob is taken up again.
const MAX_RETRIES: u32 = 3;

pub fn pull(
    name: &str,
    credentials: Option<Credentials>,
    insecure: &[String],
    known: Option<&str>,
    directory: &Path,
    watcher: Watcher,
) -> Result<Report> {
    let reference: Reference = name
        .parse()
        .map_err(|error| refusal(Code::BadRequest, format!("{name:?} is not an image reference: {error}")))?;
    watcher(Progress { message: format!("looking up {name}"), ..Progress::default() });
    let pull = || {
        let registry = Registry::open(reference, credentials, insecure)?;
        let digest = registry.reference.digest().unwrap_or_default();
        let top = document(registry.get_manifest(&registry.reference)?, digest, "its manifest")?;
        let parts = choose(&registry, parse(&top, "its manifest")?)?;
        if known == Some(&parts.0.digest) {
            return Ok(Report::Unchanged);
        }
        let digest = Some(Hasher::sha256().with(&top).finish());
        unpack(&registry, parts, directory, watcher).map(|image| Report::Image(Image { digest, ..image }))
    };
    pull().with_context(|| format!("cannot pull {name}"))
}

struct Registry {
    runtime: Runtime,
    client: Client,
    reference: Reference,
    auth: RegistryAuth,
}

impl Registry {
    fn open(reference: Reference, given: Option<Credentials>, insecure: &[String]) -> Result<Self> {
        let host = reference.registry();
        let auth = match given.map_or_else(|| credentials::stored(host), |given| Ok(Some(given)))? {
            Some(Credentials { username, password }) => RegistryAuth::Basic(username, password),
            None => RegistryAuth::Anonymous,
        };
        let is_local = Url::parse(&format!("http://{host}")).is_ok_and(|url| is_loopback(&url));
        let is_plain = is_local || insecure.iter().any(|other| other.eq_ignore_ascii_case(host));
        let config = ClientConfig {
            protocol: if is_plain { ClientProtocol::Http } else { ClientProtocol::Https },
            connect_timeout: Some(REGISTRY_TIMEOUT / 4),
            read_timeout: Some(REGISTRY_TIMEOUT),
            user_agent: concat!("ramet/", env!("CARGO_PKG_VERSION")),
            // Only a proxy of our own, here one that applies to nothing, turns the environment's off.
            http_proxy: is_local.then(|| format!("http://{host}")),
            no_proxy: is_local.then(|| "*,0.0.0.0/0,::/0".into()),
            ..ClientConfig::default()
        };
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a large C build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // The client would panic, even if it is to speak plain HTTP.
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        ensure!(
            !roots.is_empty(),
            "the host has no CA certificates; install ca-certificates or set SSL_CERT_FILE"
        );

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let registry = Self { runtime, client: Client::try_from(config)?, reference, auth };
        // Later calls would hide why they got no token.
        registry.call(registry.client.auth(&registry.reference, &registry.auth, RegistryOperation::Pull))?;
        Ok(registry)
    }

    fn get_manifest(&self, reference: &Reference) -> Result<impl Read + use<>> {
        Ok(Cursor::new(self.call(self.client.pull_manifest_raw(reference, &self.auth, &MANIFEST_TYPES))?.0))
    }

    fn call<T>(&self, request: impl Future<Output = Result<T, OciDistributionError>>) -> Result<T> {
        let result = self.runtime.block_on(async { tokio::time::timeout(REGISTRY_TIMEOUT, request).await });
        result.map_err(|_| anyhow!("the registry does not answer"))?.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: OciDistributionError) -> anyhow::Error {
        use OciDistributionError::*;
        use OciErrorCode::{ManifestUnknown, NameUnknown, NotFound};
        let host = self.reference.registry();
        match error {
            UnauthorizedError { .. } | AuthenticationFailure(_) if self.auth == RegistryAuth::Anonymous => {
                anyhow!(
                    "there is no such image, or it needs credentials (unauthorized); try `docker login {host}`"
                )
            }
            UnauthorizedError { .. } | AuthenticationFailure(_) => {
                anyhow!("there is no such image, or {host} refuses the credentials (unauthorized)")
            }
            RegistryError { envelope, .. } => match envelope.errors.first() {
                Some(first) if !matches!(first.code, ManifestUnknown | NameUnknown | NotFound) => {
                    anyhow!("{host} says: {}", first.message)
                }
                _ => anyhow!("it was not found at {host}"),
            },
            ServerError { code: 404, .. } => anyhow!("it was not found at {host}"),
            ServerError { code, .. } => anyhow!("{host} answers with status {code}"),
            DigestError(error) => refusal(Code::Damaged, format!("it has a wrong digest: {error}")).into(),
            // The URL may be a signed one.
            RequestError(error) => {
                anyhow!("cannot reach {host}: {}", anyhow!(error.without_url()).root_cause())
            }
            other => other.into(),
        }
    }
}

impl Store for Registry {
    fn manifest(&self, manifest: &Descriptor) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.get_manifest(&self.reference.clone_with_digest(manifest.digest.clone()))?))
    }

    fn blob(&self, blob: &Descriptor) -> Result<Box<dyn Read + '_>> {
        let (digest, chunk) = (blob.digest.clone(), Cursor::default());
        let mut download =
            Download { registry: self, digest, stream: None, chunk, size: blob.size, done: 0, retries: 0 };
        download.stream = Some(download.request()?);
        Ok(Box::new(download))
    }
}

struct Download<'a> {
    registry: &'a Registry,
    digest: String,
    stream: Option<SizedStream>,
    chunk: Cursor<Vec<u8>>,
    size: u64,
    done: u64,
    retries: u32,
}

impl Download<'_> {
    /// From where the last one broke off.
    fn request(&self) -> Result<SizedStream> {
        use oci_client::client::BlobResponse::{Full, Partial};
        let Registry { client, reference, .. } = self.registry;
        if self.done == 0 {
            return self.registry.call(client.pull_blob_stream(reference, &self.digest[..]));
        }
        match self.registry.call(client.pull_blob_stream_partial(
            reference,
            &self.digest[..],
            self.done,
            None,
        ))? {
            Partial(stream) => Ok(stream),
            Full(_) => Err(anyhow!("the registry cannot go on from there")),
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.position() == self.chunk.get_ref().len() as u64 && self.done < self.size {
            let broken =
                |why: &dyn std::fmt::Display| io::Error::other(format!("the download broke off: {why}"));
            let stream = self.stream.as_mut().ok_or_else(|| broken(&"it cannot go on"))?;
            match self.registry.runtime.block_on(stream.next()) {
                Some(Ok(bytes)) => {
                    self.done += bytes.len() as u64;
                    self.chunk = Cursor::new(bytes.into());
                }
                // The caller checks the digest.
                None => self.size = self.done,
                Some(Err(error))
                    if error.get_ref().is_some_and(|e| e.is::<oci_client::errors::DigestError>()) =>
                {
                    self.size = self.done;
                }
                Some(Err(error)) => {
                    (self.stream, self.retries) = (None, self.retries + 1);
                    if self.retries > MAX_RETRIES {
                        return Err(broken(&anyhow!(error).root_cause()));
                    }
                    self.stream = Some(self.request().map_err(|error| broken(&error))?);
                }
            }
        }
        self.chunk.read(buffer)
    }
}
