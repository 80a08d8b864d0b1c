//! Each job, through the program. Images are checked by `e2fsck` and read back by `debugfs`.

mod archives;
mod debian;
mod fixtures;
mod git;
mod host;
mod layers;
mod registry;
mod retries;
mod server;

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use ramet_protocol::api::Code;
use ramet_protocol::fetch::{Image, Job, Order, Report};
use tempfile::TempDir;

/// A user's account, with nothing of ours in its environment.
struct Host {
    home: TempDir,
    env: Vec<(&'static str, String)>,
}

impl Host {
    fn new() -> Self {
        Self { home: TempDir::with_prefix("a home ").unwrap(), env: Vec::new() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, bytes).unwrap();
        path
    }

    /// Puts a shell script on the PATH.
    fn install(&self, name: &str, script: &str) {
        // A file that we wrote ourselves could still be open in another test's fork, and not run.
        let source = self.write("bin/source", format!("#!/bin/sh\n{script}\n"));
        output(self.command("install").arg(source).arg(self.path("bin").join(name)));
    }

    fn command(&self, program: &str) -> Command {
        let path =
            format!("{}:{}:/usr/sbin:/sbin", self.path("bin").display(), std::env::var("PATH").unwrap());
        let mut command = Command::new(program);
        command.env_clear().env("PATH", path).env("HOME", self.home.path()).env("GIT_CONFIG_NOSYSTEM", "1");
        command.envs(self.env.iter().cloned()).current_dir(self.home.path());
        command
    }

    fn start(&self, job: Job) -> Child {
        let directory = TempDir::new_in(&self.home).unwrap().keep();
        let mut command = self.command(env!("CARGO_BIN_EXE_ramet-fetch"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let order = serde_json::to_string(&Order { job, directory }).unwrap();
        writeln!(child.stdin.as_mut().unwrap(), "{order}").unwrap();
        child
    }

    fn run(&self, job: Job) -> Report {
        reports(self.start(job)).pop().unwrap()
    }

    #[track_caller]
    fn image(&self, job: Job) -> Disk<'_> {
        let image = match self.run(job) {
            Report::Image(image) => image,
            other => panic!("{other:?}"),
        };
        // It also succeeds after questions about some things, such as wrong totals.
        let check = output(self.command("e2fsck").arg("-fn").arg(&image.path));
        assert!(!check.contains('?'), "{check}");
        Disk { host: self, image }
    }

    /// Returns the message.
    #[track_caller]
    fn refuses(&self, job: Job, code: Code, cause: &str) -> String {
        match self.run(job) {
            Report::Failed(failure) if failure.code == code && failure.message.contains(cause) => {
                failure.message
            }
            other => panic!("wanted {code:?} with {cause:?}, got {other:?}"),
        }
    }
}

fn reports(mut child: Child) -> Vec<Report> {
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let reports = lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
    child.wait().unwrap();
    reports
}

#[track_caller]
fn bytes(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {out}{errors}");
    output.stdout
}

#[track_caller]
fn output(command: &mut Command) -> String {
    String::from_utf8_lossy(&bytes(command)).trim().into()
}

struct Disk<'a> {
    host: &'a Host,
    image: Image,
}

impl Disk<'_> {
    fn debugfs(&self, request: &str) -> Vec<u8> {
        bytes(self.host.command("debugfs").args(["-R", request]).arg(&self.image.path))
    }

    /// With single spaces between its words.
    fn ask(&self, request: &str) -> String {
        Vec::from_iter(String::from_utf8_lossy(&self.debugfs(request)).split_whitespace()).join(" ")
    }

    fn read(&self, path: &str) -> String {
        self.ask(&format!("cat {path}"))
    }

    /// The names in a directory, with spaces between.
    fn list(&self, path: &str) -> String {
        let listing = String::from_utf8(self.debugfs(&format!("ls -p {path}"))).unwrap();
        Vec::from_iter(listing.lines().filter_map(|line| line.split('/').nth(5)).skip(2)).join(" ")
    }

    #[track_caller]
    fn has(&self, path: &str, facts: &[&str]) {
        let stat = self.ask(&format!("stat {path}"));
        facts.iter().for_each(|fact| assert!(stat.contains(fact), "no {fact:?} in {stat}"));
    }
}

fn text(path: &Path) -> String {
    path.to_str().unwrap().into()
}
