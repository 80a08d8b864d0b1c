//! `ramet-vmm` with no daemon.

use std::path::{Path, PathBuf};
use std::process::Command;

use ramet_client::{Client, Endpoint, Request};
use ramet_protocol::environment::CHECK_SEALS_VARIABLE;
use ramet_protocol::vmm::Status;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Job, TIMEOUT, guest_file, programs, wait_until};

pub struct Socket(pub PathBuf);

impl Socket {
    fn exchange(&self, method: &str, route: &str, body: &str) -> anyhow::Result<(u16, Vec<u8>)> {
        let client = Client::new(Endpoint::Unix(self.0.clone())).with_timeout(TIMEOUT);
        client.exchange(Request::new(method, route).body("application/json", body.to_owned()))
    }

    #[track_caller]
    fn expect(&self, method: &str, route: &str, body: &str) -> String {
        let (status, reply) = self.exchange(method, route, body).unwrap();
        let reply = String::from_utf8_lossy(&reply).into_owned();
        assert_eq!(status, 200, "{method} {route} {body}: {reply}");
        reply
    }

    #[track_caller]
    pub fn post<T: DeserializeOwned>(&self, route: &str, body: &Value) -> T {
        serde_json::from_str(&self.expect("POST", route, &body.to_string())).unwrap()
    }

    /// Asserts the status, and a message of one line that has `cause` in it.
    #[track_caller]
    pub fn refuses(&self, route: &str, body: impl ToString, status: u16, cause: &str) {
        let body = body.to_string();
        let (found, reply) = self.exchange("POST", route, &body).unwrap();
        assert_eq!(found, status, "{route} {body}: {}", String::from_utf8_lossy(&reply));
        let failure: Value = serde_json::from_slice(&reply).unwrap();
        let message = failure["message"].as_str().unwrap();
        assert!(message.contains(cause) && !message.contains('\n'), "{body} should say {cause:?}: {message}");
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        serde_json::from_str(&self.expect("GET", "/vm", "")).unwrap()
    }

    #[track_caller]
    pub fn console(&self) -> String {
        self.expect("GET", "/console", "")
    }

    /// Returns the counters once the work that follows a seal is done.
    #[track_caller]
    pub fn settled(&self) -> Status {
        wait_until("the VM's upkeep is done", || {
            let counters = self.status().counters;
            counters.get("upkeepPending") == Some(&0) && counters["memory.rebasing"] == 0
        });
        self.status()
    }
}

/// Ends its VM when dropped.
pub struct Vmm {
    pub socket: Socket,
    pub dir: PathBuf,
    process: Option<Job>,
}

impl Vmm {
    pub fn command() -> Command {
        let mut command = Command::new(programs().join("ramet-vmm"));
        command.env(CHECK_SEALS_VARIABLE, "1");
        command
    }

    /// The place of a process that a fork is to start.
    pub fn planned(directory: &Path, name: &str) -> Self {
        Self {
            socket: Socket(directory.join(format!("{name}.sock"))),
            dir: directory.join(name),
            process: None,
        }
    }

    #[track_caller]
    pub fn start(directory: &Path, name: &str) -> Self {
        let mut vmm = Self::planned(directory, name);
        let mut process =
            Job::start(Self::command().arg("--socket").arg(&vmm.socket.0).arg("--dir").arg(&vmm.dir));
        process.line();
        vmm.process = Some(process);
        vmm
    }

    /// A body for `/boot`: a small guest with no agent, whose init is this shell script.
    pub fn machine(script: &str) -> Value {
        json!({
            "kernel": guest_file("vmlinux"),
            "disk": guest_file("default-small.img"),
            "memory": "64M",
            "args": format!("init=/bin/sh -- -c \"{script}\""),
        })
    }

    /// Boots a guest that counts on its console.
    #[track_caller]
    pub fn boot_counter(&self) {
        let script = "while :; do n=$((n + 1)); echo count $n; sleep 0.2; done";
        self.socket.post::<Status>("/boot", &Self::machine(script));
        self.check_counting();
    }

    /// The numbers on the console's whole lines.
    pub fn counts(&self) -> Vec<u32> {
        let number = |line: &str| line.strip_prefix("count ")?.strip_suffix("\r\n")?.parse().ok();
        self.socket.console().split_inclusive('\n').filter_map(number).collect()
    }

    #[track_caller]
    pub fn check_counting(&self) {
        let before = self.counts().len();
        wait_until("the guest counts on", || self.counts().len() > before);
    }

    /// An entry for the `children` of `/fork`.
    pub fn as_child(&self) -> Value {
        json!({ "socket": self.socket.0, "dir": self.dir })
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        // It may have ended already, or never have started.
        let _ = self.socket.exchange("POST", "/kill", "");
    }
}
