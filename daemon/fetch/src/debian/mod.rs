//! The built-in `debian` image.

mod progress;

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use ramet_protocol::api::Code;
use ramet_protocol::fetch::{Image, ImageConfig, Progress};
use ramet_protocol::limits::DEBIAN_TIMEOUT;

use crate::environment::variable;
use crate::error::refusal;
use crate::host::apt::Apt;
use crate::image::OciLayers;
use crate::program;
use crate::stream::{Hasher, Watcher};

const SUITE: &str = "trixie";
const PACKAGES: &str =
    "systemd,systemd-sysv,dbus,git,curl,sudo,ca-certificates,procps,iproute2,netbase,less,xz-utils";
const CUSTOMIZE: &str = include_str!("customize.sh");
/// Part of the cache's key, for changes to the image that the three above do not show.
const REVISION: &str = "1";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const DISK: &str = "disk.img";
const RECORD: &str = "image.json";

pub fn image(mirror: Option<String>, refresh: bool, watcher: Watcher) -> Result<Image> {
    cached(mirror, refresh, watcher).context("cannot build the debian image")
}

fn cached(mirror: Option<String>, refresh: bool, watcher: Watcher) -> Result<Image> {
    let cache = cache()?;
    let key = Hasher::sha256().with([SUITE, PACKAGES, CUSTOMIZE, REVISION].join("\n").as_bytes()).finish();
    let folder = cache.join(format!("debian-{}", &key[key.len() - 16..]));
    let find = || {
        let image: Image = serde_json::from_slice(&fs::read(folder.join(RECORD)).ok()?).ok()?;
        Some(Image { path: folder.join(DISK), ..image }).filter(|image| image.path.is_file())
    };
    if let Some(image) = find().filter(|_| !refresh) {
        return Ok(image);
    }

    let lock = fs::create_dir_all(&cache).and_then(|()| File::create(cache.join("debian.lock")));
    let lock = lock.with_context(|| format!("cannot write to {}; set RAMET_CACHE", cache.display()))?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        watcher(Progress { message: "waiting for another build of the image".into(), ..Progress::default() });
        lock.lock()?;
    }
    if refresh || find().is_none() {
        let partial = cache.join("debian.partial");
        let _ = fs::remove_dir_all(&partial);
        fs::create_dir(&partial)?;
        build(mirror, &partial, watcher).inspect_err(|_| drop(fs::remove_dir_all(&partial)))?;
        let _ = fs::remove_dir_all(&folder);
        fs::rename(&partial, &folder)?;
    }
    find().context("it is gone from the cache")
}

/// The cache directory, which `guest-kernel/build.sh` uses too.
fn cache() -> Result<PathBuf> {
    let base = || {
        variable(&["XDG_CACHE_HOME"])
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".cache")))
    };
    let cache = variable(&["RAMET_CACHE"]).map(PathBuf::from).or_else(|| Some(base()?.join("ramet")));
    Ok(std::path::absolute(cache.context("there is no home directory; set RAMET_CACHE")?)?)
}

fn build(mirror: Option<String>, folder: &Path, watcher: Watcher) -> Result<()> {
    let mut command = mmdebstrap(mirror)?;
    let path = folder.join(DISK);
    let mut layers = OciLayers::create(&path)?;
    let mut hasher = Hasher::sha256();
    let mut stages = progress::Stages::default();
    watcher(stages.progress());
    let on_line = |line: &str| stages.read(line).into_iter().for_each(watcher);
    program::run(&mut command, b"", DEBIAN_TIMEOUT, on_line, |tar| layers.add(hasher.tap(tar)))?;

    let config = ImageConfig { env: [("LANG".into(), "C.UTF-8".into())].into(), ..ImageConfig::default() };
    let id = hasher.finish();
    let extents = layers.finish()?;
    let image = Image { id, digest: None, names: Vec::new(), path: DISK.into(), extents, config };
    fs::write(folder.join(RECORD), serde_json::to_vec(&image)?)?;
    fs::set_permissions(&path, Permissions::from_mode(0o444))?;
    [DISK, RECORD].iter().try_for_each(|name| Ok(File::open(folder.join(name))?.sync_all()?))
}

fn mmdebstrap(mirror: Option<String>) -> Result<Command> {
    // Anything else would be read as an option, a file or a line of sources.list.
    let is_url = |text: &String| {
        ["http://", "https://"].iter().any(|scheme| text.starts_with(scheme))
            && !text.contains(char::is_whitespace)
    };
    ensure!(
        mirror.iter().all(is_url),
        refusal(Code::BadRequest, "the Debian mirror is not an HTTP or HTTPS URL")
    );
    let lacking = |package| anyhow!("the host lacks the package {package}; install it, or use an OCI image");
    let succeeds = |program, arguments: &[&str]| {
        program::output(Command::new(program).args(arguments), b"", DEBIAN_TIMEOUT)
    };
    succeeds("mmdebstrap", &["--version"]).map_err(|_| lacking("mmdebstrap"))?;
    ensure!(Path::new(KEYRING).exists(), lacking("debian-archive-keyring"));

    let mode = if rustix::process::geteuid().is_root() {
        // In a namespace, no mount can be left behind. A container's root may not have one.
        if succeeds("unshare", &["--mount", "true"]).is_ok() { "unshare" } else { "root" }
    } else {
        succeeds("mmdebstrap", &["--unshare-helper", "true"]).map_err(|error| {
            anyhow!(
                "without root, mmdebstrap needs user namespaces, the package uidmap, and ranges for you in \
                 /etc/subuid and /etc/subgid ({error}); set those up, or use an OCI image"
            )
        })?;
        "unshare"
    };

    let apt = Apt::of_host();
    let mut command = Command::new("mmdebstrap");
    // The namespace's root is another user, who may not reach our own directories.
    command.current_dir("/").env("TMPDIR", "/var/tmp").env("LC_ALL", "C");
    command.envs(apt.proxies.iter().map(|(scheme, proxy)| (format!("{scheme}_proxy"), proxy)));
    command.args(["--verbose", "--variant=minbase", "--format=tar", "--architectures=amd64"]);
    command.args(["--dpkgopt=force-unsafe-io", "--aptopt=Acquire::Retries \"3\""]);
    command.args([format!("--mode={mode}"), format!("--keyring={KEYRING}"), format!("--include={PACKAGES}")]);
    command.args([&format!("--customize-hook={CUSTOMIZE}"), SUITE, "-"]);
    let (main, security) = match mirror {
        Some(mirror) => (mirror, None),
        None => apt.debian_mirrors(),
    };
    command.arg(format!("deb {main} {SUITE} main"));
    command.args(security.map(|security| format!("deb {security} {SUITE}-security main")));
    Ok(command)
}
