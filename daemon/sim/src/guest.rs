//! A simulated guest's memory: all that a snapshot, a suspend or a fork carries along, and that a boot loses.

use std::collections::BTreeMap;

use ramet_base::clock::unix_millis;
use ramet_protocol::agent::{Answer, Call, CallId, Command, Exec, Notices, Program, Started, WakeRequests};
use serde::{Deserialize, Serialize};

/// As a shell reports a SIGKILL.
const KILLED_STATUS: i32 = 137;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct GuestMemory {
    pub text: String,
    pub cpu_percent: u32,
    pub wake_requests: WakeRequests,
    pub notices: Notices,
    pub unanswered: BTreeMap<CallId, Call>,
    pub answers: BTreeMap<CallId, Answer>,
    pub commands: Vec<GuestCommand>,
}

/// `sleep SECONDS`, `exit STATUS` and `echo TEXT` do as they say. Any other command succeeds at once.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GuestCommand {
    pub id: String,
    pub exit_code: i32,
    pub output: String,
    /// In Unix milliseconds.
    pub ends_at: u64,
    text: String,
    owner: Option<String>,
}

impl GuestMemory {
    /// Returns the command's id. A command that has this id already is not started again.
    pub fn start(&mut self, exec: Exec) -> String {
        let id = exec.id.unwrap_or_else(|| format!("{:016x}", random_id()));
        if self.command(&id).is_some() {
            return id;
        }
        let text = match exec.command {
            Program::Shell(script) => script,
            Program::Argv(words) => words.join(" "),
        };
        let mut command = GuestCommand {
            id: id.clone(),
            exit_code: 0,
            output: String::new(),
            ends_at: unix_millis(),
            text: text.clone(),
            owner: exec.owner,
        };
        match text.split_once(' ') {
            Some(("sleep", seconds)) => command.ends_at += seconds.parse().unwrap_or(0) * 1000,
            Some(("exit", status)) => command.exit_code = status.parse().unwrap_or(2),
            Some(("echo", words)) => command.output = format!("{words}\n"),
            _ => {}
        }
        self.commands.push(command);
        id
    }

    pub fn command(&self, id: &str) -> Option<&GuestCommand> {
        self.commands.iter().find(|command| command.id == id)
    }

    /// Those that still have a process, in order.
    pub fn owners(&self) -> Vec<String> {
        let running = self.commands.iter().filter(|command| command.is_running());
        let mut owners: Vec<_> = running.filter_map(|command| command.owner.clone()).collect();
        owners.sort();
        owners.dedup();
        owners
    }

    pub fn kill_commands_of(&mut self, owners: &[String]) {
        for command in &mut self.commands {
            if command.is_running() && command.owner.as_ref().is_some_and(|owner| owners.contains(owner)) {
                command.ends_at = unix_millis();
                command.exit_code = KILLED_STATUS;
            }
        }
    }
}

impl GuestCommand {
    pub fn is_running(&self) -> bool {
        unix_millis() < self.ends_at
    }

    pub fn started(&self) -> Started {
        Started { id: self.id.clone(), tty: false, dropped_bytes: 0, kept_bytes: 0, pid: None }
    }

    pub fn listed(&self) -> Command {
        Command {
            id: self.id.clone(),
            command: self.text.clone(),
            pid: None,
            exit_code: (!self.is_running()).then_some(self.exit_code),
            user: None,
            terminal: None,
            tty: None,
            started_at_ms: None,
            ended_at_ms: None,
            attached_count: 0,
        }
    }
}

/// Random, as the real agent's are, so that a guest that went back in time does not use one again.
pub(crate) fn random_id() -> u64 {
    u64::from_le_bytes(ramet_base::random().expect("the kernel gives random bytes"))
}
