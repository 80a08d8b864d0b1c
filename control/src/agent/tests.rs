//! The daemon against agents that say what each test tells them to.

use std::io::{Read, Write};
use std::thread;

use ramet_protocol::agent::frame::{self, Frame};
use ramet_protocol::agent::{Exited, Reply, Started};
use ramet_protocol::api::{Code, Encoding, ExecAwait, FileOrDirectory};
use ramet_protocol::limits::{MAX_EXEC_AWAIT_OUTPUT_BYTES, MAX_JSON_FILE};
use ramet_protocol::unix;
use tokio::sync::watch;

use super::{commands, files};
use crate::guest::{Gone, Guest, Presence};

/// A guest that answers one request with `frames`, after which its VM is `then`.
fn guest(frames: Vec<Vec<u8>>, then: Presence) -> Guest {
    let root = tempfile::tempdir().unwrap();
    let directory = root.path().join("long name ".repeat(20));
    std::fs::create_dir(&directory).unwrap();
    let vsock = directory.join("vsock");
    let listener = unix::bind(&vsock).unwrap();
    let (tell, presence) = watch::channel(Presence::Here);
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0; "CONNECT 1024\n".len()]).unwrap();
        stream.write_all(b"OK 1\n").unwrap();
        Frame::read(&mut stream).unwrap();
        let _ = stream.write_all(&frames.concat());
        tell.send_replace(then);
        drop((root, stream));
        // A sender that is dropped would read as a crash.
        while !tell.is_closed() {
            thread::sleep(std::time::Duration::from_millis(10));
        }
    });
    Guest { label: "web".into(), vsock, env: [].into(), slowness: 1, presence, meter: Default::default() }
}

fn reply(reply: Reply) -> Vec<u8> {
    frame::message(&reply).unwrap()
}

fn started() -> Vec<u8> {
    reply(Reply::Started(Started { id: "c1".into(), tty: false, dropped_bytes: 0 }))
}

fn command() -> ExecAwait {
    serde_json::from_str(r#"{"command": "true"}"#).unwrap()
}

#[tokio::test]
async fn output_over_the_limit_is_cut_and_the_reply_says_so() {
    let output = frame::data(&vec![b'a'; MAX_EXEC_AWAIT_OUTPUT_BYTES + 1]);
    let exited = reply(Reply::Exited(Exited { exit_code: 3, timed_out: false }));
    let result =
        commands::run(&guest(vec![started(), output, exited], Presence::Here), command()).await.unwrap();
    assert_eq!((result.stdout.len(), result.truncated), (MAX_EXEC_AWAIT_OUTPUT_BYTES, true));
    assert_eq!((result.exit_code, result.status_code), (3, 3));
}

#[tokio::test]
async fn a_caller_is_told_why_its_vm_went_away() {
    let error = commands::run(&guest(vec![started()], Presence::Gone(Gone::RolledBack)), command())
        .await
        .unwrap_err();
    assert_eq!(
        (error.code, &*error.message),
        (Code::VmGone, "cannot follow command c1: web was rolled back")
    );
}

#[tokio::test]
async fn a_broken_agent_is_an_error_and_never_an_exit_status() {
    for frames in [vec![started()], vec![vec![1, 255, 255, 255, 255]], vec![started(), reply(Reply::Done)]] {
        let error = commands::run(&guest(frames, Presence::Here), command()).await.unwrap_err();
        assert_eq!(error.code, Code::GuestFailed);
    }
}

#[tokio::test]
async fn a_binary_file_comes_as_base64_and_a_large_one_is_refused() {
    let file = |content: &[u8]| {
        guest(vec![reply(Reply::Ready), frame::data(content), reply(Reply::Done)], Presence::Here)
    };
    let read = files::read(&file(&[255]), "f".into()).await.unwrap();
    assert_eq!(read, FileOrDirectory::File { content: "/w==".into(), encoding: Encoding::Base64 });
    let large = file(&vec![0; MAX_JSON_FILE.0 as usize + 1]);
    assert_eq!(files::read(&large, "f".into()).await.unwrap_err().code, Code::TooLarge);
}
