//! Repositories, through the host's git.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use ramet_protocol::api::Code;
use ramet_protocol::fetch::{Credentials, Progress, Revision};
use ramet_protocol::limits::{GIT_CLONE_TIMEOUT, GIT_LOOKUP_TIMEOUT, MAX_CLONE_SIZE};
use url::Url;

use crate::error::refusal;
use crate::program;
use crate::stream::Watcher;

const PROTOCOLS: [&str; 5] = ["https", "http", "ssh", "git", "file"];
/// The user's own settings still give proxies, certificates and credentials, but do not shape the clone.
const SETTINGS: [&str; 8] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.autocrlf=false",
    "core.logAllRefUpdates=false",
    "submodule.recurse=false",
    "maintenance.auto=false",
    "gc.auto=0",
    "credential.interactive=false",
];
/// These would point git at some other repository.
const UNSET: [&str; 6] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_NAMESPACE"];
const HELPER: &str =
    r#"!f() { printf 'username=%s\npassword=%s\n' "$RAMET_GIT_USER" "$RAMET_GIT_PASSWORD"; }; f"#;
const HEADS: &str = "refs/heads/";

pub fn resolve(
    url: &str,
    name: Option<&str>,
    credentials: Option<Credentials>,
    directory: &Path,
) -> Result<Revision> {
    let remote = Remote::new(url, credentials, directory)?;
    let name = name.unwrap_or("HEAD");
    check_name(name)?;
    remote.resolve(name).with_context(|| format!("cannot find {name} in {}", remote.url))
}

pub fn checkout(
    url: &str,
    revision: &Revision,
    credentials: Option<Credentials>,
    directory: &Path,
    watcher: Watcher,
) -> Result<PathBuf> {
    let remote = Remote::new(url, credentials, directory)?;
    let commit = &revision.commit;
    ensure!(is_commit(commit), refusal(Code::BadRequest, format!("{commit:?} is not a full commit id")));
    revision.branch.as_deref().map(check_name).transpose()?;
    watcher(Progress { message: format!("cloning {}", remote.url), ..Progress::default() });
    let path = directory.join("tree.tar");
    let packed = remote.check_out(revision).and_then(|clone| pack(&clone, &path));
    packed.with_context(|| format!("cannot clone {}", remote.url)).map(|()| path)
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_commit(text: &str) -> bool {
    is_hex(text) && matches!(text.len(), 40 | 64)
}

/// Refuses what git would read as an option, a pattern or an expression.
fn check_name(name: &str) -> Result<()> {
    let is_bad = name.is_empty()
        || name.starts_with(['-', '+'])
        || name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
        || ["..", "@{"].iter().any(|part| name.contains(part));
    ensure!(
        !is_bad,
        refusal(Code::BadRequest, format!("{name:?} is not the name of a branch, tag or commit"))
    );
    Ok(())
}

struct Remote<'a> {
    /// Without credentials.
    url: String,
    /// With the origin that they are for.
    credentials: Option<(String, Credentials)>,
    directory: &'a Path,
}

impl<'a> Remote<'a> {
    fn new(text: &str, mut credentials: Option<Credentials>, directory: &'a Path) -> Result<Self> {
        // The URL is not shown, since one that we cannot read may hold a password anywhere.
        let bad = |why: &str| anyhow!(refusal(Code::BadRequest, format!("the repository's URL {why}")));
        ensure!(!text.starts_with('-') && !text.contains(char::is_control), bad("is malformed"));
        let (start, rest) = text.split_once(':').unwrap_or((text, ""));
        let has_scheme = !text.starts_with('/') && rest.starts_with("//");
        let is_known =
            if has_scheme { PROTOCOLS.contains(&start) } else { !rest.is_empty() && !rest.starts_with(':') };
        let kinds = "must be https, http, ssh, git, file, USER@HOST:PATH or an absolute path";
        ensure!(is_known || text.starts_with('/'), bad(kinds));

        let mut remote = Self { url: text.into(), credentials: None, directory };
        let url = has_scheme.then(|| Url::parse(text)).transpose().map_err(|_| bad("is malformed"))?;
        let Some(mut url) = url.clone().filter(|url| url.scheme().starts_with("http")) else {
            let has_password = url.is_some_and(|url| url.password().is_some());
            ensure!(credentials.is_none() && !has_password, bad("must be https or http to take credentials"));
            return Ok(remote);
        };
        if !url.username().is_empty() || url.password().is_some() {
            let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
            let username = decode(url.username());
            let password = decode(url.password().unwrap_or_default());
            credentials.get_or_insert(Credentials { username, password });
            let _ = (url.set_username(""), url.set_password(None));
        }
        let is_line =
            |given: &Credentials| !format!("{}{}", given.username, given.password).contains(char::is_control);
        ensure!(
            credentials.iter().all(is_line),
            refusal(Code::BadRequest, "the credentials have a control character")
        );
        remote.credentials = credentials.map(|given| (url.origin().ascii_serialization(), given));
        remote.url = url.into();
        Ok(remote)
    }

    fn git(&self, arguments: &[&str], limit: Duration) -> Result<String> {
        let mut git = Command::new("git");
        git.current_dir(self.directory).args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        UNSET.iter().for_each(|name| _ = git.env_remove(name));
        git.envs([("GIT_TERMINAL_PROMPT", "0"), ("GIT_ASKPASS", ""), ("LC_ALL", "C")]);
        git.envs([("SSH_ASKPASS", "false"), ("SSH_ASKPASS_REQUIRE", "force")]);
        git.env("GIT_ALLOW_PROTOCOL", PROTOCOLS.join(":"));
        git.env("GIT_CEILING_DIRECTORIES", self.directory.parent().unwrap_or(self.directory));
        if let Some((origin, Credentials { username, password })) = &self.credentials {
            // The empty helper drops the user's, which would store these. Ours answers for one
            // origin, so a redirect gets nothing.
            git.args(["-c", "credential.helper=", "-c", &format!("credential.{origin}.helper={HELPER}")]);
            git.env("RAMET_GIT_USER", username).env("RAMET_GIT_PASSWORD", password);
        }
        program::output(git.args(arguments), b"", limit).map_err(|error| {
            let mut text = error.to_string().replace("fatal: ", "");
            if text.contains("terminal prompts disabled") || text.contains("unable to get password") {
                text = "there is no such repository, or it needs credentials".into();
            }
            // A token may be given as the user's name.
            let given = self.credentials.iter().flat_map(|(_, given)| [&given.password, &given.username]);
            let secret = given.into_iter().find(|secret| !secret.is_empty());
            anyhow!(secret.map_or(text.clone(), |secret| text.replace(secret, "***")))
        })
    }

    fn resolve(&self, name: &str) -> Result<Revision> {
        if is_commit(name) {
            return Ok(Revision { commit: name.to_ascii_lowercase(), branch: None });
        }
        // In the order of `git clone --branch`. `^{}` is the commit of an annotated tag.
        let wanted = [name, &format!("{HEADS}{name}"), &format!("refs/tags/{name}"), &format!("refs/{name}")]
            .map(|full| [format!("{full}^{{}}"), full.into()])
            .concat();
        let mut arguments = vec!["ls-remote", "--symref", "--", &self.url];
        arguments.extend(wanted.iter().map(String::as_str));
        let listing = self.git(&arguments, GIT_LOOKUP_TIMEOUT)?;
        let lines: Vec<_> = listing.lines().filter_map(|line| line.split_once('\t')).collect();
        for full in &wanted {
            let values = || lines.iter().filter(|(_, other)| other == full).map(|(value, _)| *value);
            if let Some(commit) = values().find(|value| is_commit(value)) {
                let target = values().find_map(|value| value.strip_prefix("ref: ")).unwrap_or(full);
                return Ok(Revision {
                    commit: commit.into(),
                    branch: target.strip_prefix(HEADS).map(Into::into),
                });
            }
        }
        ensure!(name != "HEAD", "the repository is empty, or has no default branch");
        if is_hex(name) && name.len() >= 4 {
            // Only the history can tell what a short id stands for.
            self.clone(&["--bare", "--filter=tree:0"])?;
            if let Ok(commit) = self.commit(name) {
                return Ok(Revision { commit, branch: None });
            }
        }
        bail!("there is no such branch, tag or commit")
    }

    fn clone(&self, options: &[&str]) -> Result<String> {
        let always = ["clone", "--quiet", "--no-local", "--template="];
        self.git(&[&always, options, &["--", &self.url, "clone"]].concat(), GIT_CLONE_TIMEOUT)
    }

    fn in_clone(&self, arguments: &[&str]) -> Result<String> {
        self.git(&[&["-C", "clone"], arguments].concat(), GIT_CLONE_TIMEOUT)
    }

    fn commit(&self, id: &str) -> Result<String> {
        Ok(self.in_clone(&["rev-parse", "--verify", &format!("{id}^{{commit}}")])?.trim().into())
    }

    fn check_out(&self, Revision { commit, branch }: &Revision) -> Result<PathBuf> {
        self.clone(&["--no-checkout", "--origin=origin"])?;
        if self.commit(commit).is_err() {
            // A pull request's, or one that its branch has lost since.
            let fetched = self.in_clone(&["fetch", "--quiet", "--no-write-fetch-head", "origin", commit]);
            fetched.with_context(|| format!("it has no commit {commit}"))?;
        }
        match branch {
            Some(branch) => {
                self.in_clone(&["checkout", "--quiet", "--force", "-B", branch, commit, "--"])?;
                self.in_clone(&["config", &format!("branch.{branch}.remote"), "origin"])?;
                self.in_clone(&["config", &format!("branch.{branch}.merge"), &format!("{HEADS}{branch}")])?
            }
            None => self.in_clone(&["checkout", "--quiet", "--force", "--detach", commit, "--"])?,
        };
        Ok(self.directory.join("clone"))
    }
}

/// With root as the owner, and modes that do not show the host's umask.
fn pack(clone: &Path, archive: &Path) -> Result<()> {
    let mut tar = tar::Builder::new(BufWriter::new(File::create_new(archive)?));
    let mut ahead = vec![PathBuf::from(".")];
    let mut size = 0;
    while let Some(name) = ahead.pop() {
        let path = clone.join(&name);
        let metadata = path.symlink_metadata()?;
        size += metadata.len();
        ensure!(size <= MAX_CLONE_SIZE.0, refusal(Code::TooLarge, format!("it is over {MAX_CLONE_SIZE}")));
        let mut header = tar::Header::new_gnu();
        header.set_metadata_in_mode(&metadata, tar::HeaderMode::Deterministic);
        header.set_mtime(std::os::unix::fs::MetadataExt::mtime(&metadata).max(0) as u64);
        if metadata.is_symlink() {
            tar.append_link(&mut header, &name, fs::read_link(&path)?)?;
        } else if metadata.is_dir() {
            tar.append_data(&mut header, &name, io::empty())?;
            for entry in fs::read_dir(&path)? {
                ahead.push(name.join(entry?.file_name()));
            }
        } else {
            tar.append_data(&mut header, &name, File::open(&path)?)?;
        }
    }
    Ok(tar.into_inner()?.flush()?)
}
