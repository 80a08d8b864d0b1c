//! A daemon's VM, through the CLI.

use std::thread;

use std::path::PathBuf;

use ramet_protocol::api::{self, VmState};

use crate::{Ended, Home, Job, Socket};

/// Deleted when dropped.
pub struct Vm<'a> {
    home: &'a Home,
    id: String,
}

impl<'a> Vm<'a> {
    pub fn new(home: &'a Home, id: String) -> Self {
        Self { home, id }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// A path in the guest, as `vm cp` takes it.
    pub fn path(&self, path: &str) -> String {
        format!("{}:{path}", self.id)
    }

    /// Starts `ramet vm VERB VM ARGS`.
    pub fn begin(&self, verb: &str, args: &[&str]) -> Job {
        self.home.start(&[&["vm", verb, &self.id], args].concat())
    }

    #[track_caller]
    pub fn attempt(&self, verb: &str, args: &[&str]) -> Ended {
        self.begin(verb, args).finish()
    }

    /// Carries out verbs that take no arguments, in order.
    #[track_caller]
    pub fn go_through(&self, verbs: &[&str]) {
        for verb in verbs {
            self.attempt(verb, &[]).ok();
        }
    }

    /// The output of a script, every step of which must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.attempt("exec", &[&format!("set -e\n{script}")]).ok()
    }

    /// Returns once the script is running.
    #[track_caller]
    pub fn begin_sh(&self, script: &str) -> Job {
        let mut job = self.begin("exec", &[&format!("echo running; {script}")]);
        assert_eq!(job.line(), "running");
        job
    }

    #[track_caller]
    pub fn fork(&self) -> Self {
        let [child] = self.forks();
        child
    }

    #[track_caller]
    pub fn forks<const N: usize>(&self) -> [Self; N] {
        let ids = self.attempt("fork", &["--count", &N.to_string()]).ok();
        let children: Vec<_> = ids.lines().map(|id| Self::new(self.home, id.to_owned())).collect();
        children.try_into().unwrap_or_else(|_| panic!("asked for {N} forks, and got: {ids}"))
    }

    /// Returns the snapshot's id.
    #[track_caller]
    pub fn snapshot(&self) -> String {
        self.attempt("snapshot", &[]).ok()
    }

    #[track_caller]
    pub fn inspect(&self) -> api::Vm {
        self.home.json(&["vm", "inspect", &self.id])
    }

    #[track_caller]
    pub fn set(&self, options: &[&str]) {
        self.attempt("set", options).ok();
    }

    #[track_caller]
    pub fn wait_for(&self, state: VmState) {
        self.home.wait_for_state(&self.id, &state.to_string());
    }

    #[track_caller]
    pub fn folder(&self) -> PathBuf {
        self.home.path().join("vms").join(self.inspect().vm_instance_id)
    }

    /// The socket of the VM's present process.
    #[track_caller]
    pub fn socket(&self) -> Socket {
        Socket(self.home.path().join(format!("run/{}.sock", self.inspect().vm_instance_id)))
    }
}

impl Drop for Vm<'_> {
    fn drop(&mut self) {
        if !thread::panicking() {
            return self.go_through(&["delete"]);
        }
        let console = self.attempt("logs", &[]).text();
        eprintln!("{}\n{console:.3000}", self.attempt("inspect", &[]).text());
        self.home.print_logs();
        self.attempt("delete", &[]);
    }
}
