//! The SSH gateway, with OpenSSH's clients, rsync and git.

mod access;
mod command_line;
mod files;
mod forwarding;
mod sessions;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use ramet_tests::{Ended, Home, Job, Vm, host, text};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use tempfile::TempDir;

use crate::support::{home, run, small, vm_from};

const ADD_ANN: &str =
    "echo ann:x:1000:1000::/home/ann:/bin/sh >>/etc/passwd; mkdir -p /home/ann; chown 1000 /home/ann";

/// Someone with a key pair, who knows the gateway's host key and nothing of this machine's
/// configuration, agent or keys. Every host name leads to the gateway.
struct SshClient {
    home: &'static Home,
    directory: TempDir,
}

impl SshClient {
    fn new(home: &'static Home, key_type: &str) -> Self {
        let person = Self { home, directory: host::scratch() };
        let status = home.status();
        let [key, known] = ["key", "known_hosts"].map(|name| person.path(name).display().to_string());
        run("ssh-keygen", &["-q", "-N", "", "-t", key_type, "-f", &key]);
        fs::write(&known, format!("gateway {}\n", status.ssh_host_key.unwrap())).unwrap();
        let config = format!(
            "HostName 127.0.0.1\nPort {}\nHostKeyAlias gateway\nStrictHostKeyChecking yes\n\
             UserKnownHostsFile \"{known}\"\nGlobalKnownHostsFile /dev/null\n\
             IdentityFile \"{key}\"\nIdentitiesOnly yes\nIdentityAgent none\nExitOnForwardFailure yes\n",
            status.ssh_port.unwrap()
        );
        fs::write(person.path("config"), config).unwrap();
        person
    }

    /// One whose key opens every VM.
    fn operator(home: &'static Home) -> Self {
        let person = Self::new(home, "ed25519");
        person.add_key(&[]);
        person
    }

    /// Returns the key's id.
    fn add_key(&self, scope: &[&str]) -> String {
        self.home.ramet(&[&["ssh-key", "add", text(&self.path("key.pub"))], scope].concat()).ok()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// It runs in this person's directory. A prompt for a password goes to the program `askpass` there.
    fn command(&self, program: &str) -> Command {
        let mut command = self.home.command(program);
        command.current_dir(self.directory.path()).env_remove("SSH_AUTH_SOCK");
        command.env("SSH_ASKPASS", self.path("askpass")).env("SSH_ASKPASS_REQUIRE", "force");
        command
    }

    /// `ssh`, `scp` or `sftp`.
    fn start(&self, program: &str, args: &[&str]) -> Job {
        Job::start(self.command(program).args(["-F", "config"]).args(args))
    }

    #[track_caller]
    fn ssh(&self, name: &str, command: &str) -> Ended {
        self.start("ssh", &[&at(name), command]).finish()
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        Job::run(self.command("sh").args(["-ec", script])).ok()
    }
}

fn at(name: &str) -> String {
    format!("{name}@gateway")
}

/// A small guest that has run this script, and is suspended.
fn suspended(script: &str) -> Vm<'static> {
    let vm = vm_from(small());
    if !script.is_empty() {
        vm.sh(script);
    }
    vm.go_through(&["suspend"]);
    vm
}

fn token(vm: &Vm, options: &[&str]) -> String {
    home().ramet(&[&["token", "create", "--vm", vm.id()], options].concat()).ok()
}

/// A terminal for a client's standard input. What is written to it is typed.
struct Keyboard(File);

impl Keyboard {
    fn new(rows: u16, cols: u16) -> Self {
        let keyboard =
            Self(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap().into());
        unlockpt(&keyboard.0).unwrap();
        keyboard.resize(rows, cols);
        keyboard
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.0, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    /// `shell` is a command for `sh`, with no arguments yet.
    fn start(&self, mut shell: Command, argv: &[&str]) -> Job {
        let name = ptsname(&self.0, Vec::new()).unwrap();
        Job::start(
            shell.args(["-c", r#"exec "$@" <"$0""#, name.to_str().unwrap()]).args(argv).env("TERM", "vt220"),
        )
    }

    fn press(&self, keys: &str) {
        std::io::Write::write_all(&mut &self.0, keys.as_bytes()).unwrap();
    }
}

/// The rest of the next line that has `marker` in it. A test spells its marker so that the echo of
/// what it types does not have it.
#[track_caller]
fn after(job: &mut Job, marker: &str) -> String {
    loop {
        if let Some((_, rest)) = job.line().split_once(marker) {
            return rest.trim().to_owned();
        }
    }
}
