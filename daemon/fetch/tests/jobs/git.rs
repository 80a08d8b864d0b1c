use ramet_protocol::api::Code;
use ramet_protocol::fetch::{Credentials, Job, Report, Revision};

use crate::server::{reply, serve};
use crate::{Host, output, text};

const HISTORY: &str = "
    git config --global user.name Ann; git config --global user.email ann@example.com
    git init -q -b trunk origin; cd origin
    echo 1 >file; ln -s ./file link; echo >run; chmod +x run; git add .; git commit -qm one
    git tag -a v1 -m v1; git branch old/side; git branch other/trunk
    git checkout -q --detach; git commit -q --allow-empty -m pull; git update-ref refs/pull/1/head HEAD
    git checkout -q trunk; echo 2 >file; git commit -qam two; git update-server-info";

impl Host {
    fn shell(&self, script: &str) -> String {
        output(self.command("sh").args(["-ec", script]))
    }

    fn resolve(&self, url: &str, name: Option<&str>) -> Revision {
        match self.run(resolve(url, name, None)) {
            Report::Revision(revision) => revision,
            other => panic!("{other:?}"),
        }
    }

    /// Unpacks it as `tree`.
    fn check_out(&self, url: &str, revision: Revision, credentials: Option<Credentials>) {
        match self.run(Job::Checkout { url: url.into(), revision, credentials }) {
            Report::Tree { path } => {
                self.shell(&format!("rm -rf tree; mkdir tree; tar -xf '{}' -C tree", text(&path)))
            }
            other => panic!("{other:?}"),
        };
    }
}

fn resolve(url: &str, name: Option<&str>, credentials: Option<Credentials>) -> Job {
    Job::Resolve { url: url.into(), revision: name.map(Into::into), credentials }
}

#[test]
fn names_resolve_to_their_commits_which_check_out() {
    let host = Host::new();
    host.shell(HISTORY);
    host.shell("git config --global core.autocrlf true");
    let url = text(&host.path("origin"));
    let short = host.shell("git -C origin rev-parse --short trunk~");
    let cases = [
        (None, "trunk", Some("trunk")),
        (Some("trunk"), "trunk", Some("trunk")),
        (Some("old/side"), "trunk~", Some("old/side")),
        (Some("v1"), "trunk~", None),
        (Some(&short), "trunk~", None),
        (Some("refs/pull/1/head"), "refs/pull/1/head", None),
    ];
    for (name, target, branch) in cases {
        let commit = host.shell(&format!("git -C origin rev-parse {target}"));
        let revision = host.resolve(&url, name);
        assert_eq!(revision, Revision { commit: commit.clone(), branch: branch.map(Into::into) });
        host.check_out(&url, revision, None);
        let state = host.shell("cd tree; git rev-parse HEAD; git branch --show-current; git status --short");
        assert_eq!(state, format!("{commit}\n{}", branch.unwrap_or_default()).trim());
    }
    assert_eq!(host.shell("cd tree; test -x run; cat file; readlink link"), "1\n./file");
    host.refuses(resolve(&url, Some("side"), None), Code::FetchFailed, "no such branch");
}

#[test]
fn a_branch_that_has_moved_is_checked_out_where_it_was() {
    let host = Host::new();
    host.shell(HISTORY);
    let url = text(&host.path("origin"));
    let revision = host.resolve(&url, None);
    host.shell("cd origin; echo 3 >file; git commit -qam three");
    host.check_out(&url, revision, None);
    assert_eq!(host.shell("cd tree; cat file; git pull -q; cat file"), "2\n3");
}

#[test]
fn credentials_reach_the_server_and_nothing_else() {
    let host = Host::new();
    host.shell(HISTORY);
    host.shell("git config --global credential.helper store");
    let origin = host.path("origin/.git");
    let address = serve(move |request| {
        match std::fs::read(origin.join(request.path[1..].split('?').next().unwrap())) {
            _ if !request.is_from("ann:hunter2 '$x") => {
                reply(401, "WWW-Authenticate: Basic realm=\"r\"\r\n", b"")
            }
            Ok(bytes) => reply(200, "", &bytes),
            Err(_) => reply(404, "", b""),
        }
    });
    let url = format!("http://{address}/");
    let with_login = format!("http://ann:hunter2%20'$x@{address}/");
    let login = |password: &str| Some(Credentials { username: "ann".into(), password: password.into() });
    host.refuses(resolve(&url, None, None), Code::FetchFailed, "needs credentials");
    host.refuses(resolve(&url, None, login("a\nhost=b")), Code::BadRequest, "control character");
    let message =
        host.refuses(resolve(&with_login.replace("$x", ""), None, None), Code::FetchFailed, "Authentication");
    assert!(!message.contains("hunter2"), "{message}");

    let revision = host.resolve(&with_login, None);
    host.check_out(&url, revision.clone(), login("hunter2 '$x"));
    host.check_out(&with_login, revision, None);
    assert_eq!(host.shell("cat tree/file; grep -rl hunter2 . || true"), "2");
}

#[test]
fn text_is_never_an_option_or_a_program() {
    let host = Host::new();
    host.shell(HISTORY);
    for url in ["--upload-pack=true", "ext::true", "fd::9", "helper://x", "origin", "", "/a\nb"] {
        host.refuses(resolve(url, None, None), Code::BadRequest, "the repository's URL");
    }
    let url = text(&host.path("origin"));
    for name in ["--help", "tr*", "trunk~1", "a b", ""] {
        host.refuses(resolve(&url, Some(name), None), Code::BadRequest, "not the name of a branch");
    }
    let revision = Revision { commit: "--help".into(), branch: None };
    host.refuses(
        Job::Checkout { url, revision, credentials: None },
        Code::BadRequest,
        "not a full commit id",
    );
}
