//! What images and specs need of the host. `default` needs none of it.

use std::path::Path;
use std::process::{Command, Stdio};

use ramet_protocol::parts;

use super::report::{Check, Status};

const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub fn examine() -> [Check; 3] {
    [fetcher(), debian(), git()]
}

fn fetcher() -> Check {
    let name = "images";
    match parts::fetcher() {
        Ok(path) => Check::passed(name, format!("{} pulls and imports them", path.display())),
        Err(missing) => {
            let detail = format!("{} is missing, so the only image is default", missing.path.display());
            Check::failed(name, Status::Warning, detail, missing.remedy)
        }
    }
}

fn debian() -> Check {
    let name = "debian image";
    let (detail, fix) = if !succeeds("mmdebstrap", &["--version"]) || !Path::new(DEBIAN_KEYRING).exists() {
        (
            "cannot be made without mmdebstrap and Debian's keys",
            "sudo apt install mmdebstrap debian-archive-keyring",
        )
    } else if !rustix::process::geteuid().is_root() && !succeeds("mmdebstrap", &["--unshare-helper", "true"])
    {
        (
            "cannot be made, since mmdebstrap gets no user namespace",
            "sudo apt install uidmap, give yourself ranges in /etc/subuid and /etc/subgid, and allow user namespaces",
        )
    } else {
        return Check::passed(name, "mmdebstrap can make it");
    };
    Check::failed(name, Status::Warning, detail, fix)
}

fn git() -> Check {
    let name = "git";
    match succeeds("git", &["--version"]) {
        true => Check::passed(name, "clones the repositories of specs"),
        false => Check::failed(
            name,
            Status::Warning,
            "missing, so no spec can have a repository",
            "sudo apt install git",
        ),
    }
}

fn succeeds(program: &str, arguments: &[&str]) -> bool {
    Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .is_ok_and(|output| output.status.success())
}
