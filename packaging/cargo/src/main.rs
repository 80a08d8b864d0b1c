//! The `ramet` that `cargo install` leaves on the `PATH`. On first use it unpacks Ramet's programs into
//! the user's cache, and has the guest's parts built beside them. Then it becomes the real `ramet`.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::{env, result};

type Result<T> = result::Result<T, String>;

static PAYLOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/payload.tar"));

fn main() -> ExitCode {
    let Err(error) = run();
    eprintln!("ramet: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<Infallible> {
    let cache = cache().ok_or("cannot find a directory for the programs; set RAMET_CACHE")?;
    let root = cache.join(concat!("installed-", env!("PAYLOAD_KEY")));
    if !root.exists() {
        unpack(&root)
            .map_err(|error| format!("cannot unpack the programs into {}: {error}", cache.display()))?;
    }
    let words: Vec<_> = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let has_parts = variable("RAMET_GUEST_DIR").is_some() || root.join("bin/guest").exists();
    if !has_parts && may_run_a_guest(&words, variable("RAMET_URL").is_some()) {
        let mut build = Command::new(root.join("packaging/cargo/parts.sh"));
        succeed(build.stdin(Stdio::null()).stdout(io::stderr()).status())
            .map_err(|error| format!("cannot build the guest's parts: {error}"))?;
    }
    let program = root.join("bin/ramet");
    let error = Command::new(&program).arg0("ramet").args(env::args_os().skip(1)).exec();
    Err(format!("cannot run {}: {error}", program.display()))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn cache() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path::absolute(variable("RAMET_CACHE").or_else(|| Some(caches()?.join("ramet")))?).ok()
}

fn unpack(root: &Path) -> io::Result<()> {
    let draft = root.with_extension("partial");
    if let Some(parent) = root.parent() {
        fs::create_dir_all(parent)?;
    }
    let lock = File::create(root.with_file_name("installed.lock"))?;
    lock.lock()?;
    if root.exists() {
        return Ok(());
    }
    // Left by a first use that was interrupted, if it is there at all.
    let _ = fs::remove_dir_all(&draft);
    fs::create_dir(&draft)?;
    let mut tar = Command::new("tar");
    tar.args(["--extract", "--no-same-owner", "--file=-"]).current_dir(&draft);
    let mut tar = tar.stdin(Stdio::piped()).spawn()?;
    // If this fails, tar has failed or will, and says why.
    let _ = tar.stdin.take().map(|mut input| input.write_all(PAYLOAD));
    succeed(tar.wait())?;
    succeed(Command::new("sync").arg("--file-system").arg(&draft).status())?;
    fs::rename(draft, root)
}

fn succeed(status: io::Result<ExitStatus>) -> io::Result<()> {
    let status = status?;
    if status.success() { Ok(()) } else { Err(io::Error::other(status.to_string())) }
}

/// Building the kernel takes minutes, which help and a client of a daemon elsewhere should not wait for.
fn may_run_a_guest(words: &[String], is_remote: bool) -> bool {
    let mut own = words.iter().map(String::as_str).take_while(|word| *word != "--");
    if own.clone().any(|word| matches!(word, "-h" | "--help" | "-V" | "--version")) {
        return false;
    }
    match own.find(|word| !word.starts_with('-')) {
        None | Some("help" | "completions" | "man-pages" | "shutdown") => false,
        Some("serve" | "doctor" | "bench" | "on-kvm") => true,
        Some(_) => !is_remote,
    }
}
