//! The daemon against agents that say what each test tells them to.

use std::io::{Read, Write};
use std::sync::mpsc;
use std::thread;

use ramet_protocol::agent::frame::{self, Frame};
use ramet_protocol::agent::{
    ChangeKind, DirectoryEntry, Exec, Exited, FLUSH_VERSION, Failure, FailureCode, FileChange, FileKind,
    FileStatus, Reply, Request, Started, VERSION,
};
use ramet_protocol::api::{Code, ExecResult, WatchLine};
use ramet_protocol::limits::{
    MAX_AGENT_REPLY_VALUES, MAX_DIRECTORY_ENTRIES, MAX_EXEC_AWAIT_OUTPUT_BYTES, MAX_JSON_FILE,
    MAX_LISTED_UNITS,
};
use ramet_protocol::unix;
use tokio::sync::watch;

use super::systemd::Systemd;
use super::{commands, files};
use ramet_base::error::Result;
use ramet_base::host::TimeScale;
use ramet_machine::guest::{Guest, NewFile};
use ramet_machine::{Gone, Presence, Vsock};
use ramet_store::Attempt;
use ramet_store::{Database, samples};
use std::sync::Arc;

/// A guest that answers one request with `frames`, after which its VM is `then`.
fn guest(frames: Vec<Vec<u8>>, then: Presence) -> Guest {
    scripted(vec![frames], then).0
}

/// A guest that gives these answers in turn, and the requests that it got.
fn scripted(answers: Vec<Vec<Vec<u8>>>, then: Presence) -> (Guest, mpsc::Receiver<Request>) {
    scripted_at(VERSION, answers, then)
}

/// As [`scripted`], with an agent of this version.
fn scripted_at(version: u32, answers: Vec<Vec<Vec<u8>>>, then: Presence) -> (Guest, mpsc::Receiver<Request>) {
    let (note, requests) = mpsc::channel();
    let root = tempfile::tempdir().unwrap();
    let directory = root.path().join("long name ".repeat(20));
    std::fs::create_dir(&directory).unwrap();
    let vsock = directory.join("vsock");
    let listener = unix::bind(&vsock).unwrap();
    let (tell, presence) = watch::channel(Presence::Here);
    thread::spawn(move || {
        let mut last = None;
        for frames in answers {
            drop(last.take());
            let stream = last.insert(listener.accept().unwrap().0);
            stream.read_exact(&mut [0; "CONNECT 1024\n".len()]).unwrap();
            stream.write_all(b"OK 1\n").unwrap();
            let _ = note.send(Frame::read(stream).unwrap().message().unwrap());
            let _ = stream.write_all(&frames.concat());
        }
        tell.send_replace(then);
        drop((root, last));
        // A sender that is dropped would read as a crash.
        while !tell.is_closed() {
            thread::sleep(std::time::Duration::from_millis(10));
        }
    });
    let mut guest =
        Guest::over(Arc::new(Vsock::at(vsock)), &samples::vm("web"), version, presence, TimeScale::REAL);
    guest.env.clear();
    (guest, requests)
}

fn reply(reply: Reply) -> Vec<u8> {
    frame::message(&reply).unwrap()
}

fn started() -> Vec<u8> {
    reply(Reply::Started(Started { id: "c1".into(), tty: false, dropped_bytes: 0, kept_bytes: 0, pid: None }))
}

fn exited(exit_code: i32) -> Vec<u8> {
    reply(Reply::Exited(Exited { exit_code, timed_out: false }))
}

/// The answer to a `Stat` of a directory.
fn status() -> Vec<u8> {
    reply(Reply::Status(FileStatus {
        size: 0,
        is_file: false,
        is_directory: true,
        is_symlink: false,
        permissions: "755".into(),
        owner: "root".into(),
        group: "root".into(),
        modified: "1970-01-01T00:00:00Z".into(),
    }))
}

fn failed(code: FailureCode) -> Vec<u8> {
    reply(Reply::Failed(Failure::new(code, "no")))
}

async fn run_as(guest: &Guest, attempt: Attempt) -> Result<ExecResult> {
    let command = serde_json::from_str(r#"{"command": "true"}"#).unwrap();
    Ok(commands::run(guest, attempt, command).await?.0)
}

async fn run(guest: &Guest) -> Result<ExecResult> {
    run_as(guest, Attempt::fresh().unwrap()).await
}

/// Gives each next try of one request that has a key.
fn tries() -> impl Fn() -> Attempt {
    let home = tempfile::tempdir().unwrap();
    let database = Arc::new(Database::open(home.path()).unwrap());
    database.begin_request("key".into(), String::new(), [7; 32], 0).unwrap();
    move || {
        let _kept = &home;
        Attempt::keyed(database.clone(), &database.request("key", 0).unwrap().unwrap(), true)
    }
}

#[tokio::test]
async fn output_over_the_limit_is_cut_and_the_reply_says_so() {
    let output = frame::data(&vec![b'a'; MAX_EXEC_AWAIT_OUTPUT_BYTES + 1]);
    let result = run(&guest(vec![started(), output, exited(3)], Presence::Here)).await.unwrap();
    assert_eq!((result.stdout.len(), result.truncated), (MAX_EXEC_AWAIT_OUTPUT_BYTES, true));
    assert_eq!((result.exit_code, result.status_code), (3, 3));
}

#[tokio::test]
async fn a_caller_is_told_why_its_vm_went_away() {
    let error = run(&guest(vec![started()], Presence::Gone(Gone::RolledBack))).await.unwrap_err();
    assert_eq!(
        (error.code, &*error.message),
        (Code::VmGone, "cannot follow command c1: web was rolled back")
    );
}

#[tokio::test]
async fn a_broken_agent_is_an_error_and_never_an_exit_status() {
    for frames in [vec![started()], vec![vec![1, 255, 255, 255, 255]], vec![started(), reply(Reply::Done)]] {
        let error = run(&guest(frames, Presence::Here)).await.unwrap_err();
        assert_eq!(error.code, Code::GuestFailed);
    }
}

#[tokio::test]
async fn a_reply_of_too_many_values_is_not_parsed_but_the_largest_directory_is() {
    let lists = serde_json::json!({ "type": "done", "more": vec![[0]; MAX_AGENT_REPLY_VALUES / 2] });
    let error = run(&guest(vec![frame::message(&lists).unwrap()], Presence::Here)).await.unwrap_err();
    assert!(error.message.ends_with("too many values"), "{error}");

    let entry = DirectoryEntry { name: r#"",[{,"#.into(), kind: FileKind::File };
    let listing = reply(Reply::Directory { entries: vec![entry; MAX_DIRECTORY_ENTRIES] });
    let read = files::read(&guest(vec![listing], Presence::Here), "/d", None).await;
    assert!(matches!(read, Ok(files::Content::Directory(_))));
}

#[tokio::test]
async fn an_answer_of_systemd_over_a_limit_is_refused_and_not_cut() {
    for output in [vec![b'a'; MAX_EXEC_AWAIT_OUTPUT_BYTES + 1], b"Id=a\n\n".repeat(MAX_LISTED_UNITS)] {
        let answers = vec![vec![status()], vec![started(), frame::data(&output), exited(0)]];
        let (guest, _) = scripted(answers, Presence::Here);
        let mut systemd = Systemd::reach(&guest, None, Attempt::fresh().unwrap()).await.unwrap();
        assert_eq!(systemd.statuses(&["*".into()]).await.unwrap_err().code, Code::TooLarge);
    }
}

#[tokio::test]
async fn a_file_comes_whole_and_a_large_one_is_refused() {
    let file = |content: &[u8]| {
        guest(vec![reply(Reply::Ready), frame::data(content), reply(Reply::Done)], Presence::Here)
    };
    let read = files::read(&file(&[255]), "/f", None).await.unwrap();
    assert_eq!(read, files::Content::File(vec![255]));
    let large = file(&vec![0; MAX_JSON_FILE.0 as usize + 1]);
    assert_eq!(files::read(&large, "/f", None).await.unwrap_err().code, Code::TooLarge);
}

#[tokio::test]
async fn no_refusal_of_a_guest_is_a_fault_of_the_server() {
    use FailureCode::*;
    for code in [BadRequest, NotFound, Denied, NoSpace, Exhausted, Unsupported, Internal] {
        let error = run(&guest(vec![failed(code)], Presence::Here)).await.unwrap_err();
        assert!((400..500).contains(&error.code.http_status()), "{code:?}");
    }
}

#[test]
fn a_command_takes_from_its_vm_only_what_it_does_not_say() {
    let mut guest = guest(vec![], Presence::Here);
    (guest.user, guest.workdir) = (Some("app".into()), Some("/srv".into()));
    guest.env = [("A".into(), "vm".into()), ("B".into(), "vm".into())].into();
    let plain = guest.with_defaults(Exec::default());
    assert_eq!((&plain.user, &plain.workdir, &plain.env), (&guest.user, &guest.workdir, &guest.env));
    for (own, workdir) in [("sub", "/srv/sub"), ("/tmp", "/tmp")] {
        let env = [("A".into(), "own".into())].into();
        let exec = Exec { user: Some("root".into()), workdir: Some(own.into()), env, ..Exec::default() };
        let exec = guest.with_defaults(exec);
        assert_eq!((exec.user.as_deref(), exec.workdir.as_deref()), (Some("root"), Some(workdir)));
        assert_eq!(exec.env.values().collect::<Vec<_>>(), ["own", "vm"]);
    }
}

#[tokio::test]
async fn output_that_holds_a_secret_is_marked_in_any_encoding() {
    for (output, is_marked) in [("is hunter2!", true), ("plain", false)] {
        let mut guest = guest(vec![started(), frame::data(output.as_bytes()), exited(0)], Presence::Here);
        guest.mask = ramet_base::mask::Mask::new(["hunter2"], Vec::new());
        let asked = serde_json::from_str(r#"{"command": "true", "encoding": "base64"}"#).unwrap();
        let result = commands::run(&guest, Attempt::fresh().unwrap(), asked).await;
        assert_eq!(result.unwrap().1.is_some(), is_marked);
    }
}

#[tokio::test]
async fn a_command_that_may_have_started_is_attached_to_and_never_sent_again() {
    let answers = vec![vec![], vec![started(), exited(7)], vec![failed(FailureCode::NotFound)]];
    let ((guest, requests), next_try) = (scripted(answers, Presence::Here), tries());
    assert_eq!(run_as(&guest, next_try()).await.unwrap_err().code, Code::GuestFailed);
    assert_eq!(run_as(&guest, next_try()).await.unwrap().exit_code, 7);
    assert_eq!(run_as(&guest, next_try()).await.unwrap_err().code, Code::KeyConflict);

    let Ok(Request::Exec(Exec { id: Some(id), .. })) = requests.recv() else { panic!() };
    assert_eq!(requests.try_iter().collect::<Vec<_>>(), vec![Request::Attach { id }; 2]);
}

#[tokio::test]
async fn a_command_that_the_guest_refused_can_be_tried_again() {
    let answers = vec![vec![failed(FailureCode::Exhausted)], vec![started(), exited(0)]];
    let ((guest, requests), next_try) = (scripted(answers, Presence::Here), tries());
    assert!(run_as(&guest, next_try()).await.is_err());
    assert_eq!(run_as(&guest, next_try()).await.unwrap().exit_code, 0);
    assert_eq!(requests.recv().unwrap(), requests.recv().unwrap());
}

#[tokio::test]
async fn a_watch_says_why_it_ended() {
    let change = FileChange { event_type: ChangeKind::Create, filename: "/root/a".into() };
    let frames = vec![reply(Reply::Ready), reply(Reply::Changed(change.clone()))];
    let mut guest = guest(frames, Presence::Gone(Gone::Suspended));
    guest.workdir = Some("/root".into());
    let mut lines = super::watch::watch(&guest, None, serde_json::from_str("{}").unwrap()).await.unwrap();
    assert_eq!(lines.recv().await, Some(WatchLine::Change(change)));
    let Some(WatchLine::End { code, message, .. }) = lines.recv().await else { panic!() };
    assert_eq!((code, &*message, lines.recv().await), (Some(Code::VmGone), "web was suspended", None));
}

#[tokio::test]
async fn a_guest_that_has_started_up_without_systemd_is_told_so() {
    let missing = || vec![failed(FailureCode::NotFound)];
    let (guest, _) = scripted(vec![missing(), vec![started(), exited(0)], missing()], Presence::Here);
    let error = Systemd::reach(&guest, None, Attempt::fresh().unwrap()).await.err().unwrap();
    assert!(error.code == Code::WrongState && error.message.contains("does not run systemd"), "{error}");
}

#[tokio::test]
async fn a_write_is_flushed_for_an_agent_that_does_not_do_that_itself() {
    let answers = vec![vec![reply(Reply::Ready), reply(Reply::Done)], vec![started(), exited(0)]];
    let (guest, requests) = scripted_at(FLUSH_VERSION - 1, answers, Presence::Here);
    files::write(&guest, "/f", None, NewFile::default(), b"").await.unwrap();
    assert_eq!(requests.try_iter().nth(1), Some(Request::Session(Exec::argv(["sync"]))));
}

#[tokio::test]
async fn a_path_starts_where_a_command_does_and_a_tilde_is_a_home() {
    let home = || vec![reply(Reply::Home { path: "/home/app".into() })];
    for (workdir, path, answers, expected) in [
        (Some("/srv"), "/a", vec![], "/a"),
        (Some("/srv"), "./a/.", vec![], "/srv/./a/."),
        (Some("/srv"), "~/a", vec![home()], "/home/app/a"),
        (Some("/srv"), "~app/a", vec![home()], "/home/app/a"),
        (Some("/srv"), "~$draft.doc", vec![vec![failed(FailureCode::BadRequest)]], "/srv/~$draft.doc"),
        (None, "a", vec![home(), vec![status()]], "/home/app/a"),
        (None, "a", vec![home(), vec![failed(FailureCode::NotFound)]], "/a"),
    ] {
        let (mut guest, _) = scripted(answers, Presence::Here);
        guest.user = Some("app".into());
        guest.workdir = workdir.map(String::from);
        assert_eq!(guest.resolve(None, path).await.unwrap(), expected);
    }
}
