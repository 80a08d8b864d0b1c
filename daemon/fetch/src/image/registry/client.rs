//! The requests of a pull: the login, a manifest and a blob.
//!
//! They are made here because the `oci-client` crate hides the headers of a refusal, and with them
//! `Retry-After`.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow};
use http_auth::{ChallengeParser, ChallengeRef};
use oci_spec::distribution::Reference;
use ramet_protocol::fetch::Credentials;
use ramet_protocol::limits::MAX_MANIFEST_SIZE;
use reqwest::header::{ACCEPT, RANGE, WWW_AUTHENTICATE};
use reqwest::{RequestBuilder, Response, StatusCode};
use serde_json::Value;
use url::Url;

use super::http::Http;
use super::retry::Retries;
use crate::host::is_loopback;
use crate::image::credentials;
use crate::stream::{Hasher, Watcher};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
                              application/vnd.oci.image.manifest.v1+json, \
                              application/vnd.docker.distribution.manifest.list.v2+json, \
                              application/vnd.docker.distribution.manifest.v2+json";
const MAX_TOKEN_REPLY_BYTES: u64 = 1 << 20;
/// How long a login is reused. A token that names no lifetime has this one.
const LOGIN_LIFETIME: Duration = Duration::from_secs(60);

/// One repository of a registry.
pub struct Registry<'a> {
    pub http: Http,
    pub watcher: Watcher<'a>,
    reference: &'a Reference,
    /// Ends in `/v2/`.
    root: Url,
    credentials: Option<Credentials>,
    /// The last one, and when it was made.
    login: RefCell<Option<(Login, Instant)>>,
}

/// How a request says who sends it.
enum Login {
    Anonymous,
    /// With the credentials, if there are any.
    Basic,
    Bearer(String),
}

impl<'a> Registry<'a> {
    /// Sends nothing yet.
    pub fn new(
        reference: &'a Reference,
        given: Option<Credentials>,
        insecure: &[String],
        watcher: Watcher<'a>,
    ) -> Result<Self> {
        let host = reference.registry();
        let credentials = match given {
            Some(given) => Some(given),
            None => credentials::stored(host)?,
        };
        let is_local = Url::parse(&format!("http://{host}")).is_ok_and(|url| is_loopback(&url));
        let is_plain = is_local || insecure.iter().any(|other| other.eq_ignore_ascii_case(host));
        let scheme = if is_plain { "http" } else { "https" };
        let root = Url::parse(&format!("{scheme}://{}/v2/", reference.resolve_registry()))?;
        let http = Http::new(host, !is_local)?;
        Ok(Self { http, watcher, reference, root, credentials, login: RefCell::default() })
    }

    /// `version` is a tag or a digest. A manifest that is too large is cut off somewhere past the limit.
    pub fn get_manifest(&self, version: &str) -> Result<Vec<u8>> {
        let url = self.url("manifests", version)?;
        Retries::new(self.watcher).run(|| {
            let response = self.send(|| self.http.get(url.clone()).header(ACCEPT, MANIFEST_TYPES))?;
            let digest =
                response.headers().get("docker-content-digest").and_then(|value| value.to_str().ok());
            let digest = digest.unwrap_or_default().to_owned();
            let body = self.http.body(response, MAX_MANIFEST_SIZE.0)?;
            // A manifest that was asked for by its tag has no other digest to be checked against.
            if body.len() as u64 <= MAX_MANIFEST_SIZE.0
                && let Ok(hasher) = Hasher::like(&digest)
            {
                hasher.with(&body).verify(&digest, "its manifest")?;
            }
            Ok(body)
        })
    }

    /// Tries once. The registry may ignore `offset`, and send the whole blob.
    pub fn request_blob(&self, digest: &str, offset: u64) -> Result<Response> {
        let url = self.url("blobs", digest)?;
        self.send(|| match offset {
            0 => self.http.get(url.clone()),
            _ => self.http.get(url.clone()).header(RANGE, format!("bytes={offset}-")),
        })
    }

    fn url(&self, kind: &str, name: &str) -> Result<Url> {
        Ok(Url::parse(&format!("{}{}/{kind}/{name}", self.root, self.reference.repository()))?)
    }

    /// Logs in first if there is no recent login, or if the registry no longer accepts it.
    fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<Response> {
        if let Some((login, made)) = &*self.login.borrow()
            && made.elapsed() < LOGIN_LIFETIME
        {
            let response = self.send_as(login, request())?;
            if response.status() != StatusCode::UNAUTHORIZED {
                return self.successful(response);
            }
        }
        let login = self.log_in()?;
        let response = self.send_as(&login, request());
        self.login.replace(Some((login, Instant::now())));
        self.successful(response?)
    }

    fn send_as(&self, login: &Login, request: RequestBuilder) -> Result<Response> {
        self.http.send(match (login, &self.credentials) {
            (Login::Bearer(token), _) => request.bearer_auth(token),
            (Login::Basic, Some(user)) => request.basic_auth(&user.username, Some(&user.password)),
            _ => request,
        })
    }

    /// Only the registry's root is asked where to log in. A blob may come from another host, which must
    /// have no say in where the credentials go.
    fn log_in(&self) -> Result<Login> {
        let response = self.http.send(self.http.get(self.root.clone()))?;
        let headers = response.headers().get_all(WWW_AUTHENTICATE);
        let bearer = headers
            .iter()
            .filter_map(|header| header.to_str().ok())
            .flat_map(|text| ChallengeParser::new(text).map_while(Result::ok))
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        match bearer {
            Some(challenge) => self.get_token(&challenge).map(Login::Bearer),
            None if response.headers().contains_key(WWW_AUTHENTICATE) => Ok(Login::Basic),
            None => Ok(Login::Anonymous),
        }
    }

    fn get_token(&self, challenge: &ChallengeRef) -> Result<String> {
        let host = self.reference.registry();
        let parameter = |wanted: &str| {
            let found = challenge.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").and_then(|realm| Url::parse(&realm).ok());
        let mut url = realm.with_context(|| format!("{host} does not say where to get a token"))?;
        url.query_pairs_mut()
            .append_pair("scope", &format!("repository:{}:pull", self.reference.repository()));
        if let Some(service) = parameter("service") {
            url.query_pairs_mut().append_pair("service", &service);
        }
        let response = self.send_as(&Login::Basic, self.http.get(url))?;
        if !response.status().is_success() {
            return Err(self.unauthorized());
        }
        let reply = self.http.body(response, MAX_TOKEN_REPLY_BYTES)?;
        let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
        let is_usable = |token: &&str| !token.is_empty() && !token.contains(char::is_control);
        let token = ["token", "access_token"].iter().filter_map(|name| reply[name].as_str()).find(is_usable);
        token.map(str::to_owned).with_context(|| format!("{host} gives no usable token"))
    }

    fn successful(&self, response: Response) -> Result<Response> {
        let status = response.status();
        match status {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => return Ok(response),
            StatusCode::UNAUTHORIZED => return Err(self.unauthorized()),
            _ => {}
        }
        let host = self.reference.registry();
        let complaint = self.http.registry_error(response);
        let is_missing = matches!(&complaint.code[..], "MANIFEST_UNKNOWN" | "NAME_UNKNOWN" | "NOT_FOUND");
        if !is_missing && !complaint.message.is_empty() {
            Err(anyhow!("{host} says: {}", complaint.message))
        } else if is_missing || status == StatusCode::NOT_FOUND {
            Err(anyhow!("it was not found at {host}"))
        } else {
            Err(anyhow!("{host} answers with status {}", status.as_u16()))
        }
    }

    fn unauthorized(&self) -> Error {
        let host = self.reference.registry();
        match self.credentials {
            Some(_) => anyhow!("there is no such image, or {host} refuses the credentials (unauthorized)"),
            None => anyhow!(
                "there is no such image, or it needs credentials (unauthorized); try `docker login {host}`"
            ),
        }
    }
}
