use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use ramet_protocol::agent::ChangeKind::{self, Create, Modify, Remove, Rename};
use ramet_protocol::agent::client::{Client, Error};
use ramet_protocol::agent::frame::{self, Kind};
use ramet_protocol::agent::{FailureCode, FileChange, FileStatus, Input, Reply, Request};

use crate::{Agent, refusal};

fn write_request(path: &str, mode: Option<u32>, owner: Option<&str>) -> Request {
    Request::WriteFile {
        path: path.into(),
        user: None,
        mode,
        owner: owner.map(Into::into),
        defers_sync: false,
    }
}

fn next(client: &mut Client) -> Reply {
    client.receive().unwrap().message().unwrap()
}

impl Agent {
    fn ask(&self, request: Request) -> Result<Reply, Error> {
        self.connect().request(&request)
    }

    fn write(&self, name: &str, mode: Option<u32>) {
        let mut client = self.connect();
        assert_eq!(client.request(&write_request(&self.path(name), mode, None)).unwrap(), Reply::Ready);
        client.stream().write_all(&frame::data(b"text")).unwrap();
        client.send(&Input::End).unwrap();
        assert_eq!(next(&mut client), Reply::Done);
    }

    fn stat(&self, name: &str) -> FileStatus {
        match self.ask(Request::Stat { path: self.path(name), user: None }) {
            Ok(Reply::Status(status)) => status,
            other => panic!("{other:?}"),
        }
    }

    fn watch(&self, name: &str, recursive: bool) -> Client {
        let mut client = self.connect();
        let request = Request::Watch { path: self.path(name), user: None, recursive };
        assert_eq!(client.request(&request).unwrap(), Reply::Ready);
        client
    }

    fn expect(&self, watch: &mut Client, changes: &[(ChangeKind, &str)]) {
        for &(event_type, name) in changes {
            assert_eq!(next(watch), Reply::Changed(FileChange { event_type, filename: self.path(name) }));
        }
    }
}

#[test]
fn a_file_is_replaced_only_by_a_whole_one() {
    let agent = Agent::start();
    let path = agent.path("new/-a 'b' %20 é");
    let write = |content: &[u8]| {
        let mut client = agent.connect();
        assert_eq!(client.request(&write_request(&path, None, None)).unwrap(), Reply::Ready);
        client.stream().write_all(&frame::data(content)).unwrap();
        client
    };
    let mut whole = write(b"old");
    whole.send(&Input::End).unwrap();
    assert_eq!(whole.receive().unwrap().message::<Reply>().unwrap(), Reply::Done);
    let mut cut = write(b"half");
    cut.stream().shutdown(std::net::Shutdown::Write).unwrap();
    assert!(matches!(cut.receive().unwrap().message().unwrap(), Reply::Failed(_)));

    let mut reader = agent.connect();
    assert_eq!(reader.request(&Request::ReadFile { path, user: None }).unwrap(), Reply::Ready);
    let frame = reader.receive().unwrap();
    assert_eq!((frame.kind, &*frame.payload), (Kind::Data, &b"old"[..]));
    assert_eq!(fs::read_dir(agent.path("new")).unwrap().count(), 1);
}

#[test]
fn a_file_gets_the_mode_it_is_given_and_keeps_it() {
    let agent = Agent::start();
    agent.write("file", Some(0o750));
    agent.write("file", None);
    let status = agent.stat("file");
    assert_eq!((status.size, &*status.permissions, status.is_file), (4, "750", true));
    let path = agent.path("file");
    for request in [write_request(&path, Some(0o10000), None), write_request(&path, None, Some("no-such"))] {
        assert_eq!(refusal(agent.ask(request)), FailureCode::BadRequest);
    }
    let unknown = Request::Stat { path, user: Some("no-such".into()) };
    assert_eq!(refusal(agent.ask(unknown)), FailureCode::BadRequest);
}

#[test]
fn a_link_is_described_by_what_it_leads_to_if_that_exists() {
    let agent = Agent::start();
    let script = "mkdir d; touch -d @86400 d; ln -s d good; ln -s no bad; touch -d @-5 old; printf $(id -un)";
    let user = agent.run(script).stdout;
    let good = agent.stat("good");
    let bad = agent.stat("bad");
    assert!(good.is_symlink && good.is_directory && bad.is_symlink && !bad.is_directory && !bad.is_file);
    assert_eq!((&*good.modified, good.owner.as_bytes()), ("1970-01-02T00:00:00.000Z", &*user));
    assert_eq!(agent.stat("old").modified, "1970-01-01T00:00:00.000Z");
    assert_eq!(
        refusal(agent.ask(Request::Stat { path: agent.path("no"), user: None })),
        FailureCode::NotFound
    );
}

#[test]
fn trees_are_made_and_removed_only_when_asked_and_never_through_a_link() {
    let agent = Agent::start();
    let make =
        |name, recursive| agent.ask(Request::MakeDirectory { path: agent.path(name), user: None, recursive });
    let remove =
        |name, recursive| agent.ask(Request::Remove { path: agent.path(name), user: None, recursive });
    assert_eq!(refusal(make("a/b", false)), FailureCode::NotFound);
    make("a/b", true).and_then(|_| make("a/b", true)).unwrap();
    assert_eq!(refusal(make("a/b", false)), FailureCode::BadRequest);
    assert_eq!(refusal(remove("a", false)), FailureCode::BadRequest);
    assert_eq!(refusal(remove("a/b/..", true)), FailureCode::BadRequest);
    symlink("a", agent.path("link")).unwrap();
    remove("link/", true).unwrap();
    assert!(Path::new(&agent.path("a/b")).exists());
    remove("a", true).unwrap();
    assert_eq!(refusal(remove("a", true)), FailureCode::NotFound);
}

#[test]
fn a_watch_follows_directories_that_come_and_move_and_ends_with_its_own() {
    let agent = Agent::start();
    agent.run("mkdir -p top/old outside/deep");
    let mut watch = agent.watch("top", true);
    agent.write("top/old/file", None);
    agent.write("top/old/file", None);
    agent.expect(&mut watch, &[(Create, "top/old/file"), (Modify, "top/old/file")]);
    // The last change of each step shows that the watch has dealt with those before it.
    agent.run("mv top/old top/new; mv outside top/in; : >top/mark");
    agent.expect(
        &mut watch,
        &[(Rename, "top/old"), (Rename, "top/new"), (Rename, "top/in"), (Create, "top/mark")],
    );
    agent.run(
        "rm top/new/file; : >top/in/deep/file; mv top/in out; rm out/deep/file top/mark; rmdir top/new top",
    );
    agent.expect(&mut watch, &[(Remove, "top/new/file"), (Create, "top/in/deep/file"), (Rename, "top/in")]);
    agent.expect(&mut watch, &[(Remove, "top/mark"), (Remove, "top/new"), (Remove, "top")]);
    assert_eq!(next(&mut watch), Reply::Done);
}

#[test]
fn a_watch_misses_nothing_in_a_tree_that_is_made_at_once() {
    let agent = Agent::start();
    let mut watch = agent.watch("", true);
    agent.run("mkdir -p a/b/c/d; : >a/b/c/d/file");
    let deepest = Reply::Changed(FileChange { event_type: Create, filename: agent.path("a/b/c/d/file") });
    assert!((0..16).any(|_| next(&mut watch) == deepest));
}

#[test]
fn a_watch_on_a_file_outlasts_its_replacement_and_ignores_its_neighbours() {
    let agent = Agent::start();
    agent.write("file", None);
    let mut watch = agent.watch("file", false);
    agent.run("echo >other; mv other file; echo >>file; rm file");
    agent.expect(&mut watch, &[(Rename, "file"), (Modify, "file"), (Remove, "file")]);
    assert_eq!(next(&mut watch), Reply::Done);
}

#[test]
fn a_tree_is_described_to_a_depth_without_entering_links_and_can_be_moved() {
    let agent = Agent::start();
    agent.run("mkdir -p top/a/b/c && touch top/z && ln -s a top/link");
    let below = |name, depth| match agent.ask(Request::Describe { path: agent.path(name), user: None, depth })
    {
        Ok(Reply::Entries { entries }) => entries,
        other => panic!("{other:?}"),
    };
    let paths: Vec<_> = below("top", 2).into_iter().map(|entry| entry.path).collect();
    assert_eq!(paths, ["top/a", "top/a/b", "top/link", "top/z"].map(|name| agent.path(name)));
    assert_eq!(below("top/link", 0)[0].link.as_deref(), Some("a"));

    let rename = |to| agent.ask(Request::Rename { path: agent.path("top"), user: None, to: agent.path(to) });
    assert_eq!(rename("new/place").unwrap(), Reply::Done);
    assert_eq!(below("new/place", 9).len(), 5);
    assert_eq!(refusal(rename("other/place")), FailureCode::NotFound);
    assert!(!Path::new(&agent.path("other")).exists());
}
