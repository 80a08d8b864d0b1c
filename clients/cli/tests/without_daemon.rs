//! What the command does when no daemon runs, or none can.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

/// Returns the exit status and standard error.
fn ramet(home: &Path, env: &[(&str, &str)], args: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ramet"));
    command.args(args).env("RAMET_HOME", home).env_remove("RAMET_URL").envs(env.iter().copied());
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn shutdown_and_bad_arguments_start_no_daemon() {
    let root = tempfile::tempdir().unwrap();
    let home = root.path().join("home");
    assert_eq!(ramet(&home, &[], &["shutdown"]), (0, String::new()));
    assert_eq!(ramet(&home, &[], &["vm", "create", "--memory", "lots"]).0, 2);
    assert_eq!(ramet(&home, &[], &["vm", "create", "--env", "NAME"]).0, 2);
    assert_eq!(ramet(&home, &[], &["vm", "create", "--name", "a_b"]).0, 1);
    assert!(!home.exists());
}

#[test]
fn a_daemon_that_cannot_start_gives_its_reason_in_one_line() {
    let home = tempfile::tempdir().unwrap();
    fs::create_dir(home.path().join("api-key")).unwrap();
    let (status, error) = ramet(home.path(), &[], &["vm", "list"]);
    assert_eq!((status, error.lines().count()), (1, 1), "{error}");
    assert!(error.starts_with("ramet: cannot start the daemon: cannot store the API key"), "{error}");
}

#[test]
fn a_daemon_elsewhere_is_never_replaced_by_a_local_one() {
    let root = tempfile::tempdir().unwrap();
    let home = root.path().join("home");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", server.local_addr().unwrap());
    std::thread::spawn(move || drop(server.accept()));
    let (status, error) = ramet(&home, &[("RAMET_URL", &url)], &["vm", "list"]);
    assert_eq!(status, 1);
    assert!(error.contains("the daemon did not answer"), "{error}");
    assert!(!home.exists());
}

#[test]
fn completions_and_man_pages_have_the_commands_and_not_the_hidden_ones() {
    let root = tempfile::tempdir().unwrap();
    for shell in ["bash", "zsh", "fish"] {
        let output = Command::new(env!("CARGO_BIN_EXE_ramet")).args(["completions", shell]).output().unwrap();
        let script = String::from_utf8(output.stdout).unwrap();
        assert!(script.contains("idle-timeout") && !script.contains("man-pages"), "{shell}");
    }
    let home = root.path().join("home");
    let pages = root.path().join("man1");
    assert_eq!(ramet(&home, &[], &["man-pages", pages.to_str().unwrap()]), (0, String::new()));
    assert!(fs::read_to_string(pages.join("ramet-vm-fork.1")).unwrap().contains("count"));
    assert!(!pages.join("ramet-man-pages.1").exists() && !home.exists());
}
