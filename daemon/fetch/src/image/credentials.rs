//! What `docker login` stored.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ramet_protocol::fetch::Credentials;
use ramet_protocol::limits::REGISTRY_TIMEOUT;
use serde::Deserialize;

use crate::environment::variable;
use crate::program;

/// Docker Hub's name in the file, and for helpers.
const HUB_KEY: &str = "https://index.docker.io/v1/";
/// The user name that says that the secret is an identity token.
const TOKEN_USER: &str = "<token>";
/// Azure's registries, the ones that issue identity tokens, accept such a token as the password of this user.
const TOKEN_LOGIN: &str = "00000000-0000-0000-0000-000000000000";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct DockerConfig {
    auths: Option<BTreeMap<String, Login>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

/// In the file, or from a helper.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

pub fn stored(registry: &str) -> Result<Option<Credentials>> {
    let directory = variable(&["DOCKER_CONFIG"]).map(PathBuf::from);
    let Some(directory) = directory.or_else(|| Some(std::env::home_dir()?.join(".docker"))) else {
        return Ok(None);
    };
    let path = directory.join("config.json");
    let bytes = match std::fs::read(&path) {
        Ok(bytes) if bytes.trim_ascii().is_empty() => return Ok(None),
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => bail!("cannot read {}: {error}", path.display()),
    };
    let json = ramet_protocol::text::decode(&bytes)
        .map_err(|error| anyhow!("{} is malformed: {error}", path.display()))?;
    // The parser's own message may quote a secret.
    let config: DockerConfig = serde_json::from_str(&json)
        .map_err(|error| anyhow!("{} is malformed at line {}", path.display(), error.line()))?;

    let is_ours = |key: &str| host(key) == host(registry);
    let login = config.auths.into_iter().flatten().find(|(key, _)| is_ours(key));
    let helper =
        config.cred_helpers.into_iter().flatten().find(|(key, _)| is_ours(key)).map(|(_, name)| name);
    let is_expected = helper.is_some() || login.is_some();
    let mut login = login.map(|(_, login)| login);
    if let Some(helper) = helper.or(config.creds_store).filter(|name| !name.is_empty()) {
        match ask(&helper, if host(registry) == host(HUB_KEY) { HUB_KEY } else { registry }) {
            Ok(answer) => login = answer.or(login),
            Err(error) if is_expected => {
                return Err(error.context(format!("docker-credential-{helper} failed")));
            }
            // A locked or missing store does not keep the user from public images.
            Err(_) => {}
        }
    }
    let Some(mut login) = login else { return Ok(None) };
    if !login.auth.is_empty() {
        let text = BASE64_STANDARD.decode(&login.auth).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let pair = text.as_deref().and_then(|text| text.split_once(':'));
        let pair =
            pair.with_context(|| format!("the entry for {registry} in {} is malformed", path.display()))?;
        login.username = pair.0.into();
        login.password = pair.1.into();
    }
    let password = if login.identitytoken.is_empty() { login.password } else { login.identitytoken };
    let username = if login.username == TOKEN_USER { TOKEN_LOGIN.into() } else { login.username };
    Ok((!password.is_empty()).then_some(Credentials { username, password }))
}

/// A key may be a URL.
fn host(key: &str) -> &str {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    match key.split('/').next().unwrap_or(key) {
        "index.docker.io" | "registry-1.docker.io" => "docker.io",
        host => host,
    }
}

fn ask(helper: &str, server: &str) -> Result<Option<Login>> {
    ensure!(!helper.contains('/'), "that is not the name of a program");
    let mut answer = String::new();
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let keep = |output: &mut dyn std::io::Read| program::read_text(output).map(|text| answer = text);
    match program::run(command.arg("get"), server.as_bytes(), REGISTRY_TIMEOUT, |_| (), keep) {
        Ok(()) => serde_json::from_str(&answer).map(Some).map_err(|_| anyhow!("its answer is malformed")),
        Err(_) if answer.contains("credentials not found") => Ok(None),
        Err(error) => Err(error),
    }
}
