//! One spelling for each image: Docker's short one, with its tag.

use ramet_base::error::{Error, Result};
use ramet_protocol::api::{DEBIAN_IMAGE, DEFAULT_IMAGE};
use ramet_protocol::limits::MAX_IMAGE_NAME_BYTES;

const DOCKER_HUB: [&str; 3] = ["docker.io", "index.docker.io", "registry-1.docker.io"];

pub fn is_built_in(name: &str) -> bool {
    [DEFAULT_IMAGE, DEBIAN_IMAGE].contains(&name)
}

/// The digits of an image's id, if this is one.
pub fn digits(id: &str) -> Option<&str> {
    let is_digest = |digits: &&str| {
        digits.len() == 64 && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    id.strip_prefix("sha256:").filter(is_digest)
}

/// The finer points of a reference are for the fetcher to judge.
pub fn normal(text: &str) -> Result<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:/@[]".contains(&byte));
    let has_gap = text.split(['/', '@']).any(|part| part.is_empty() || part.starts_with(['.', '-', ':']));
    if !is_plain || has_gap || text.ends_with(':') || text.contains(":/") || text.len() > MAX_IMAGE_NAME_BYTES
    {
        return Err(Error::bad_request(format!(
            "{text:?} is not an image; write one like debian, postgres:17 or HOST/OWNER/NAME:TAG"
        )));
    }
    if is_built_in(text) || digits(text).is_some() {
        return Ok(text.to_owned());
    }
    let short = match split_registry(text) {
        (None, path) => path.strip_prefix("library/").filter(|name| !name.contains('/')).unwrap_or(path),
        _ => text,
    };
    Ok(if repository(short) == short { format!("{short}:latest") } else { short.to_owned() })
}

/// A reference without its tag and digest.
pub fn repository(reference: &str) -> &str {
    let named = reference.split_once('@').map_or(reference, |(named, _)| named);
    named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(named, |(repository, _)| repository)
}

/// `registry` is a host, or a URL as Docker's file has them.
pub(crate) fn is_in_registry(reference: &str, registry: &str) -> bool {
    let host = registry.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default();
    split_registry(reference).0.map_or(DOCKER_HUB.contains(&host), |own| own.eq_ignore_ascii_case(host))
}

/// No registry stands for Docker Hub.
fn split_registry(reference: &str) -> (Option<&str>, &str) {
    match reference.split_once('/') {
        Some((host, path)) if DOCKER_HUB.contains(&host) => (None, path),
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (Some(host), path),
        _ => (None, reference),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_image_has_one_name() {
        let id = format!("sha256:{}", "a".repeat(64));
        for (text, name) in [
            ("postgres", "postgres:latest"),
            ("docker.io/library/postgres:17", "postgres:17"),
            ("index.docker.io/me/app", "me/app:latest"),
            ("localhost:5000/library/app", "localhost:5000/library/app:latest"),
            ("debian", "debian"),
            ("library/debian", "debian:latest"),
            (&format!("docker.io/app@{id}"), &format!("app@{id}")),
            (&id, &id),
        ] {
            assert_eq!(normal(text).unwrap(), name);
        }
        for text in ["", "a b", "../a", "/a", "a//b", "a:", "-a", "http://a/b", "é", &"a".repeat(600)] {
            assert!(normal(text).is_err(), "{text}");
        }
    }

    #[test]
    fn credentials_belong_to_one_registry() {
        assert!(is_in_registry("me/app:1", "https://index.docker.io/v1/"));
        assert!(is_in_registry("localhost:5000/app:1", "localhost:5000"));
        assert!(!is_in_registry("me/app:1", "registry.example"));
        assert!(!is_in_registry("registry.example.test/app:1", "registry.example"));
    }
}
