//! The temporary credentials of the role that a cloud gives to a pod, a task or a machine.
//!
//! The library fetches and renews them. This chooses their source from the variables that Amazon's SDKs
//! read. A source that is only half set up is an error: the library would go on to the machine's role,
//! which has other rights.

use std::collections::HashMap;
use std::fs::File;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, AwsCredentialProvider};
use url::{Host, Url};

use crate::s3::{checked, checked_endpoint};
use crate::{Error, Result};

const WEB_TOKEN_FILE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";
const ROLE_ARN: &str = "AWS_ROLE_ARN";
const SESSION_NAME: &str = "AWS_ROLE_SESSION_NAME";
const STS_ENDPOINT: &str = "AWS_ENDPOINT_URL_STS";
const RELATIVE_URI: &str = "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI";
const FULL_URI: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
const CONTAINER_TOKEN_FILE: &str = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE";
const METADATA_ENDPOINT: &str = "AWS_EC2_METADATA_SERVICE_ENDPOINT";

/// Where the agent of EKS Pod Identity listens.
const POD_AGENT_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 170, 23);
const POD_AGENT_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23);

/// The environment that says where a role's credentials come from. It is checked only when they are needed.
pub struct Role(pub(crate) HashMap<String, String>);

impl Role {
    pub fn from_env() -> Self {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Self(variables.collect())
    }

    /// Sends nothing yet. `builder` has the region, and the client that is to fetch them.
    pub(crate) fn credentials(&self, builder: AmazonS3Builder) -> Result<AwsCredentialProvider> {
        // The library offers its providers only as part of a store.
        let store =
            self.choose_source(builder)?.build().map_err(|error| Error::Misused(error.to_string()))?;
        Ok(Arc::new(Checked(store.credentials().clone())))
    }

    pub(crate) fn choose_source(&self, mut builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
        use AmazonS3ConfigKey as Key;
        if self.get(WEB_TOKEN_FILE).is_some() {
            builder = builder
                .with_config(Key::RoleArn, self.needed(ROLE_ARN, WEB_TOKEN_FILE)?)
                .with_config(Key::WebIdentityTokenFile, self.token_file(WEB_TOKEN_FILE, ROLE_ARN)?)
                .with_config(Key::RoleSessionName, self.get(SESSION_NAME).unwrap_or("ramet"));
            if let Some(url) = self.get(STS_ENDPOINT) {
                builder = builder.with_config(Key::StsEndpoint, safe_for_token(url, STS_ENDPOINT)?);
            }
        } else if let Some(path) = self.get(RELATIVE_URI) {
            // The library appends it to the address of ECS's agent, so anything else would change the host.
            if !path.starts_with('/') {
                return Err(Error::Misused(format!("{RELATIVE_URI} does not start with a slash")));
            }
            builder = builder.with_config(Key::ContainerCredentialsRelativeUri, path);
        } else if let Some(url) = self.get(FULL_URI) {
            let token_file = self.token_file(CONTAINER_TOKEN_FILE, FULL_URI)?;
            builder = builder
                .with_config(Key::ContainerCredentialsFullUri, safe_for_token(url, FULL_URI)?)
                .with_config(Key::ContainerAuthorizationTokenFile, token_file);
        } else if let Some(url) = self.get(METADATA_ENDPOINT) {
            let url = checked_endpoint(url);
            let url = url.map_err(|error| Error::Misused(format!("{METADATA_ENDPOINT}: {error}")))?;
            builder = builder.with_metadata_endpoint(url);
        }
        Ok(builder)
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn needed(&self, name: &str, by: &str) -> Result<&str> {
        self.get(name).ok_or_else(|| Error::Misused(format!("{by} is set, but {name} is not")))
    }

    /// The library reads the file again for each renewal, since the token in it is replaced too.
    fn token_file(&self, name: &str, needed_by: &str) -> Result<&str> {
        let path = self.needed(name, needed_by)?;
        File::open(path)
            .map_err(|error| Error::Misused(format!("cannot read {path}, which {name} names: {error}")))?;
        Ok(path)
    }
}

/// A token goes in the clear only to this machine.
fn safe_for_token(text: &str, name: &str) -> Result<String> {
    let is_local = |url: &Url| match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback() || address == POD_AGENT_V4,
        Some(Host::Ipv6(address)) => address.is_loopback() || address == POD_AGENT_V6,
        None => false,
    };
    match Url::parse(text) {
        Ok(url) if url.scheme() == "https" || (url.scheme() == "http" && is_local(&url)) => Ok(url.into()),
        _ => Err(Error::Misused(format!(
            "{name} is neither an HTTPS URL nor an HTTP URL of loopback or of the EKS Pod Identity agent"
        ))),
    }
}

/// The library panics when it signs with credentials that no header can hold.
#[derive(Debug)]
struct Checked(AwsCredentialProvider);

impl CredentialProvider for Checked {
    type Credential = AwsCredential;

    fn get_credential<'a: 'b, 'b>(&'a self) -> BoxFuture<'b, object_store::Result<Arc<AwsCredential>>> {
        Box::pin(async {
            let credential = self.0.get_credential().await?;
            for value in std::iter::once(&credential.key_id).chain(&credential.token) {
                checked(value, "the role's key or token", |c| c.is_ascii_graphic())
                    .map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })?;
            }
            Ok(credential)
        })
    }
}
