//! A job's connection, with a shell script in the fetcher's place.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::thread::JoinHandle;

use futures_util::stream;
use tempfile::TempDir;

use super::*;

/// `$DIR` in the script is the order's directory.
async fn start(script: &str, job: Job) -> (Fetch, JoinHandle<()>, TempDir) {
    let root = tempfile::tempdir().unwrap();
    let program = root.path().join("fetch");
    let scratch = root.path().join("scratch");
    let directory = r#"read -r order; DIR=${order##*\"directory\":\"}; DIR=${DIR%\"*}"#;
    // Written by another process, since a file that this one has open for writing cannot be run.
    let write = ["-c", r#"printf '#!/bin/sh\n%s\n%s\n' "$1" "$2" >"$0""#];
    std::process::Command::new("sh").args(write).arg(&program).args([directory, script]).status().unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
    let runner = std::thread::spawn(move || runner::run(far, Ok(program), &scratch));
    near.set_nonblocking(true).unwrap();
    (Fetch::start_on(UnixStream::from_std(near).unwrap(), &job).await.unwrap(), runner, root)
}

fn assert_nothing_is_left(runner: JoinHandle<()>, root: &TempDir) {
    runner.join().unwrap();
    assert_eq!(fs::read_dir(root.path().join("scratch")).unwrap().count(), 0);
}

#[tokio::test]
async fn an_upload_arrives_whole_and_a_jobs_files_last_until_it_is_dropped() {
    let script = r#"cp "$DIR/../archive" "$DIR/tree"; echo "{\"type\":\"tree\",\"path\":\"$DIR/tree\"}""#;
    let (mut fetch, runner, root) = start(script, Job::Import { archive: PathBuf::new() }).await;
    fetch.upload(stream::iter(["one ", "", "two"].map(|piece| Ok(Bytes::from(piece))))).await.unwrap();
    let (Report::Tree { path }, fetch) = fetch.finish(&Progress::unwatched()).await.unwrap() else {
        panic!()
    };
    assert_eq!(fs::read_to_string(path).unwrap(), "one two");
    drop(fetch);
    assert_nothing_is_left(runner, &root);
}

#[tokio::test]
async fn a_fetcher_that_dies_is_an_error() {
    let (fetch, runner, root) = start("exit 3", Job::HostSettings).await;
    let error = fetch.finish(&Progress::unwatched()).await.err().unwrap();
    assert_eq!(
        (error.code, error.message.as_str()),
        (Code::FetchFailed, "ramet-fetch ended with exit status: 3")
    );
    assert_nothing_is_left(runner, &root);
}

#[tokio::test]
async fn dropping_a_job_ends_its_fetcher() {
    let (fetch, runner, root) = start("cat", Job::HostSettings).await;
    drop(fetch);
    assert_nothing_is_left(runner, &root);
}

#[tokio::test]
async fn a_fetcher_gets_only_the_variables_on_its_list() {
    // Cargo gives each test this one.
    assert!(std::env::var_os("CARGO_MANIFEST_DIR").is_some());
    let script = r#"env >"$DIR/env"; echo "{\"type\":\"tree\",\"path\":\"$DIR/env\"}""#;
    let (fetch, _runner, _root) = start(script, Job::HostSettings).await;
    let (Report::Tree { path }, _fetch) = fetch.finish(&Progress::unwatched()).await.unwrap() else {
        panic!()
    };
    let variables = fs::read_to_string(path).unwrap();
    assert!(variables.lines().any(|line| line.starts_with("PATH=")) && !variables.contains("CARGO_MANIFEST"));
}
