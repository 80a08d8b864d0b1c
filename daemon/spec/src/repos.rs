//! Git repositories. The host clones them, so no credentials enter the guest.

use percent_encoding::percent_decode_str;
use ramet_protocol::api::{Repo, Spec};
use ramet_protocol::fetch::Credentials;

use crate::levels::Scope;
use crate::{Checkout, Defaults, Error, GitCredentials, Layer, Result, Step, text};

/// Hosts that take a token as the password take this name with it, or any.
const TOKEN_USERNAME: &str = "x-access-token";

pub fn layer(spec: &Spec, defaults: &Defaults, scope: &Scope) -> Result<Layer> {
    let repos = spec.repos.iter().chain(&spec.git_repos).chain(spec.git.iter().flat_map(|git| &git.repos));
    let mut steps = Vec::new();
    for repo in repos {
        let within = |error: Error| error.within(format!("the repository for {:?}", repo.path));
        steps.extend(clone(repo, defaults, scope).map_err(within)?);
    }
    let mut layer = Layer::new("repositories", steps);
    if let Some(path) = text::repeated(layer.checkouts().map(|checkout| &checkout.path)) {
        return Err(Error::bad(format!("two repositories have the path {path:?}")));
    }
    Ok(layer)
}

fn clone(repo: &Repo, defaults: &Defaults, scope: &Scope) -> Result<Vec<Step>> {
    let path = scope.path(&repo.path)?;
    let Some((parent, _)) = path.rsplit_once('/').filter(|_| path != "/") else {
        return Err(Error::bad("a repository cannot be the root directory"));
    };
    if let Some(rev) = repo.rev.as_ref().filter(|rev| !is_argument(rev) || rev.contains(' ')) {
        return Err(Error::bad(format!("rev is a branch, tag or commit, not {rev:?}")));
    }
    let (url, in_url) = split_credentials(&full_url(repo.repo.trim(), defaults.git_base)?);
    if hides_password(&url) {
        return Err(Error::bad(
            "only an HTTP URL can have a password, with each / in it as %2F; or use secret",
        ));
    }
    let (secret, given) = match (repo.secret.clone(), in_url) {
        (None, _) if repo.username.is_some() => {
            return Err(Error::bad("username needs a secret to go with it"));
        }
        (None, given) => (None, given),
        (Some(_), Some(given)) if !given.password.is_empty() => {
            return Err(Error::bad("give a secret or a password in the URL, not both"));
        }
        (Some(secret), given) => {
            let username = repo.username.clone().or(given.map(|given| given.username));
            (
                Some(GitCredentials { username: username.unwrap_or_else(|| TOKEN_USERNAME.into()), secret }),
                None,
            )
        }
    };

    let checkout = Checkout { url, rev: repo.rev.clone(), resolved: None, path: path.clone(), secret, given };
    let mut steps = Vec::new();
    if !parent.is_empty() {
        steps.push(Step::script(format!("mkdir -p {parent}"), r#"mkdir -p "$1""#, [parent]));
    }
    steps.push(Step::Checkout(checkout));
    if let Some(owner) = repo.owner.as_ref().or(scope.user.as_ref()) {
        let arguments = [&text::for_chown(owner)?, &path];
        steps.push(Step::script(format!("chown -R {owner} {path}"), r#"chown -hR "$1" "$2""#, arguments));
    }
    Ok(steps)
}

fn is_argument(text: &str) -> bool {
    !text.is_empty() && !text.starts_with('-') && !text.contains(char::is_control)
}

/// No error quotes `repo`, which may have a password in it.
fn full_url(repo: &str, git_base: &str) -> Result<String> {
    let is_name = |part: &str| text::is_word(part, "_.-") && !matches!(part, "." | "..");
    if repo.contains('/') && repo.split('/').all(is_name) {
        let has_host = repo.split('/').next().is_some_and(|first| first.contains('.'));
        if has_host && repo.split('/').count() > 2 {
            return Err(Error::bad("repo starts with a host's name; put https:// before it"));
        }
        let separator = if git_base.ends_with(['/', ':']) { "" } else { "/" };
        return Ok(format!("{git_base}{separator}{repo}"));
    }
    if is_argument(repo) && (repo.contains(':') || repo.starts_with('/')) {
        return Ok(repo.to_owned());
    }
    Err(Error::unsupported("repo is a URL or owner/name; the id of a hosted repository is not supported"))
}

/// Whether a colon before the path is followed by anything but a port.
fn hides_password(url: &str) -> bool {
    let authority = url.split_once("://").and_then(|(_, rest)| rest.split('/').next()).unwrap_or_default();
    let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    let port = host.rsplit(']').next().and_then(|rest| rest.split_once(':'));
    user.contains(':') || port.is_some_and(|(_, port)| port.parse::<u16>().is_err())
}

/// Takes what is before the `@` out of an HTTP URL. A name alone may be a token.
fn split_credentials(url: &str) -> (String, Option<Credentials>) {
    let split = || {
        let (scheme, rest) = url.split_once("://")?;
        ["http", "https"].iter().find(|http| scheme.eq_ignore_ascii_case(http))?;
        let (user, _) = rest.split('/').next()?.rsplit_once('@')?;
        let (username, password) = user.split_once(':').unwrap_or((user, ""));
        let [username, password] =
            [username, password].map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());
        Some((format!("{scheme}://{}", &rest[user.len() + 1..]), Some(Credentials { username, password })))
    };
    split().unwrap_or_else(|| (url.to_owned(), None))
}
