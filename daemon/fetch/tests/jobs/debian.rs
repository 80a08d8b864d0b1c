//! What surrounds mmdebstrap, with a script in its place. The tests with guests use the real one.

use std::io::{BufRead, BufReader, Read};

use ramet_protocol::api::Code;
use ramet_protocol::fetch::{Job, Report};

use crate::fixtures::tar;
use crate::{Host, output, reports};

fn host(script: &str) -> Host {
    let mut host = Host::new();
    host.configure_apt("deb http://mirror.invalid/debian stable main", "");
    host.write("root.tar", tar().file("etc/debian_version", "13").end());
    host.install("mmdebstrap", &format!("[ \"$1\" = --verbose ] || exit 0\ncd\n{script}"));
    host
}

fn job(refresh: bool) -> Job {
    Job::Debian { mirror: None, refresh }
}

#[test]
fn the_image_is_built_once_from_the_hosts_mirror_until_it_is_refreshed() {
    let host =
        host("for last; do :; done; echo \"$last\" >>builds; echo 'I: creating tarball' >&2; cat root.tar");
    let builds = || std::fs::read_to_string(host.path("builds")).unwrap();
    let all = [host.start(job(false)), host.start(job(false))].map(reports).concat();
    assert!(all.iter().any(|report| matches!(report, Report::Progress(progress) if progress.done > 90)));
    assert_eq!(all.iter().filter(|report| matches!(report, Report::Image(_))).count(), 2);
    let disk = host.image(job(false));
    assert!(disk.image.path.starts_with(host.path(".cache/ramet")));
    assert_eq!(disk.read("etc/debian_version"), "13");
    assert_eq!(builds(), "deb http://mirror.invalid/debian trixie main\n");
    host.image(job(true));
    assert_eq!(builds().lines().count(), 2);
}

#[test]
fn a_failed_build_says_why_and_keeps_the_last_image() {
    let host = host("cat root.tar; [ ! -e broken ] || { echo 'E: no such mirror' >&2; exit 1; }");
    let id = host.image(job(false)).image.id;
    host.write("broken", "");
    host.refuses(job(true), Code::FetchFailed, "no such mirror");
    host.refuses(Job::Debian { mirror: Some("--help".into()), refresh: true }, Code::BadRequest, "mirror");
    assert_eq!(host.image(job(false)).image.id, id);
}

#[test]
fn the_end_of_input_ends_the_build() {
    let host = host("exec 3>alive; echo 'I: creating tarball' >&2; sleep 600");
    output(host.command("mkfifo").arg("alive"));
    let mut child = host.start(job(false));
    let mut alive = std::fs::File::open(host.path("alive")).unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().contains("writing")).unwrap().unwrap();
    assert!(!child.wait().unwrap().success());
    // This ends once no process holds the pipe.
    assert_eq!(alive.read(&mut [0]).unwrap(), 0);
}
