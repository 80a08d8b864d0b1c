//! A command's arguments and environment: what its user would have after logging in.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use ramet_protocol::agent::{Exec, Failure, Program};
use rustix::fs::{Access, access};

use super::user::User;
use super::{bad_request, long_script};
use crate::{BIN_DIRECTORY, DEFAULT_PATH};

const BASH: &str = "/bin/bash";

/// No value of the environment is in `argv`, which every user of the guest can see.
pub struct Login {
    pub argv: Vec<String>,
    pub environment: BTreeMap<String, String>,
}

impl Login {
    pub fn new(exec: &Exec, user: &User, vm_id: &str) -> Result<Self, Failure> {
        let mut login = Self { argv: Vec::new(), environment: BTreeMap::new() };
        login.set("PATH", DEFAULT_PATH);
        login.set("HOME", &user.home);
        login.set("USER", &user.name);
        login.set("LOGNAME", &user.name);
        login.set("RAMET_VM_ID", vm_id);
        if exec.tty.is_some() {
            login.set("TERM", "xterm");
        }
        match &exec.command {
            Program::Argv(argv) => login.argv.clone_from(argv),
            Program::Shell(script) => login.use_shell(script, &user.home),
        }
        if let Some(shell) = &user.shell {
            login.set("SHELL", shell);
        }
        for (name, value) in &exec.env {
            if name.is_empty() || name.contains('=') {
                // What follows an equals sign may be a secret.
                let shown = name.split_inclusive('=').next().unwrap_or_default();
                return Err(bad_request(format!("{shown:?} cannot be the name of an environment variable")));
            }
            login.set(name, value);
        }
        let path = login.environment.entry("PATH".into()).or_default();
        if !path.split(':').any(|directory| directory == BIN_DIRECTORY) {
            path.extend([if path.is_empty() { "" } else { ":" }, BIN_DIRECTORY]);
        }
        long_script::move_to_environment(&mut login.argv, &mut login.environment);
        Ok(login)
    }

    fn set(&mut self, name: &str, value: &str) {
        self.environment.insert(name.into(), value.into());
    }

    /// A login shell proper would mix its profile's output into the command's, and lose its `PATH`.
    fn use_shell(&mut self, script: &str, home: &str) {
        let shell = [BASH, "/bin/sh"].into_iter().find(|shell| access(*shell, Access::EXEC_OK).is_ok());
        let shell = shell.unwrap_or("sh");
        self.set("SHELL", shell);
        let system_wide = fs::read_to_string("/etc/environment").unwrap_or_default();
        assignments(&system_wide).for_each(|(name, value)| self.set(name, value));

        let exists = |path: &String| Path::new(path).exists();
        let names: &[_] =
            if shell == BASH { &[".bash_profile", ".bash_login", ".profile"] } else { &[".profile"] };
        let own = names.iter().map(|name| format!("{home}/{name}")).find(exists);
        let profiles = Some("/etc/profile".into()).filter(exists).into_iter().chain(own);
        let profiles: String = profiles.map(|path| path + "\n").collect();
        let mut script = script.to_owned();
        if !profiles.is_empty() {
            self.set("RAMET_PROFILES", &profiles);
            self.set("RAMET_LOGIN", include_str!("login.sh"));
            // Keep this on the script's first line, so that the line numbers in its errors stay right.
            script.insert_str(0, r#"eval "$RAMET_LOGIN"; "#);
        }
        self.argv = vec![shell.into(), "-c".into(), script];
    }
}

/// The lines of `/etc/environment`, as pam_env(8) reads them.
fn assignments(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter(|line| !line.contains('\0')).filter_map(|line| {
        let (name, value) = line.trim().trim_start_matches("export ").split_once('=')?;
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let unquoted =
            ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
        is_name.then_some((name, unquoted.unwrap_or(value)))
    })
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn the_environment_file_is_read_without_a_shell() {
        let found: Vec<_> = assignments("# A=1\nB=\"x $y\"\r\nexport C='='\nnothing\n=3\n").collect();
        assert_eq!(found, [("B", "x $y"), ("C", "=")]);
    }

    #[test]
    fn a_profile_adds_to_the_path_but_neither_replaces_it_nor_disturbs_the_command() {
        let directory = tempfile::tempdir().unwrap();
        let profile = directory.path().join("a profile");
        let text = "echo hello; read x; cd /; PATH=/first:/usr/bin:/usr/games:/last; export A=1; false";
        fs::write(&profile, text).unwrap();
        for shell in ["/bin/sh", BASH] {
            let mut command = Command::new(shell);
            command.args(["-c", r#"eval "$RAMET_LOGIN"; echo "$PATH $A $PWD$RAMET_LOGIN""#]).env_clear();
            command.env("PATH", "/image:/bin").env("RAMET_LOGIN", include_str!("login.sh"));
            command.env("RAMET_PROFILES", format!("/no/such\n{}\n", profile.display())).current_dir("/usr");
            let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
            assert_eq!(output, "/first:/image:/bin:/last 1 /usr\n", "{shell}");
        }
    }
}
