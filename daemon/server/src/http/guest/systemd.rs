//! Running systemd's tools in a guest.

use std::collections::BTreeMap;

use ramet_base::error::{Error, Result};
use ramet_machine::guest::{CollectedOutput, CommandSequence, Guest, short};
use ramet_protocol::agent::{Exec, GUEST_PROGRAM};
use ramet_protocol::api::{Code, Encoding, ExecResult, ServiceStatus};
use ramet_protocol::limits::{MAX_EXEC_AWAIT_OUTPUT_BYTES, MAX_LISTED_UNITS, SYSTEMCTL_SECONDS};
use ramet_store::Attempt;

/// Once this is there, systemd answers, even while it still starts its units.
const SOCKET: &str = "/run/systemd/private";
const PROPERTIES: &str = "--property=Id,ActiveState,SubState,LoadState,Description";

/// A guest whose init is systemd, as one of its users.
pub struct Systemd<'a> {
    commands: CommandSequence<'a>,
    user: Option<String>,
}

impl<'a> Systemd<'a> {
    pub async fn reach(guest: &'a Guest, user: Option<String>, attempt: Attempt) -> Result<Self> {
        if !guest.exists(SOCKET).await? {
            // The agent answers before systemd has begun.
            let await_ready = with_timeout(guest, Exec::argv([GUEST_PROGRAM, "await-ready"]));
            guest.exec(await_ready).await?.wait(|_, _| {}).await?;
            if !guest.exists(SOCKET).await? {
                let message = "it does not run systemd; use an image that does, such as debian";
                return Err(Error::new(Code::WrongState, message));
            }
        }
        Ok(Self { commands: CommandSequence::new(guest, attempt), user })
    }

    pub async fn run(&mut self, exec: Exec) -> Result<ExecResult> {
        let exec =
            Exec { user: self.user.clone().or(exec.user.clone()), ..with_timeout(self.commands.guest, exec) };
        let mut running = self.commands.exec(exec).await?;
        let mut output = CollectedOutput::default();
        let exited = running.wait(|kind, bytes| output.push(kind, bytes)).await?;
        Ok(output.into_result(running.started, exited, Encoding::Utf8))
    }

    /// The whole output of a command that must succeed.
    pub async fn read(&mut self, exec: Exec) -> Result<String> {
        match self.run(exec).await? {
            result if result.exit_code != 0 => Err(Error::new(Code::GuestFailed, failure_reason(&result))),
            result if result.truncated => Err(Error::new(
                Code::TooLarge,
                format!("the answer is over {MAX_EXEC_AWAIT_OUTPUT_BYTES} bytes"),
            )),
            result => Ok(result.stdout),
        }
    }

    /// Those of these units, or patterns, that exist, in the order of their names.
    pub async fn statuses(&mut self, units: &[String]) -> Result<Vec<ServiceStatus>> {
        let shown = self.read(systemctl(&["show", "--all", PROPERTIES], units)).await?;
        if shown.matches("\n\n").count() >= MAX_LISTED_UNITS {
            return Err(Error::new(Code::TooLarge, format!("it has over {MAX_LISTED_UNITS} such units")));
        }
        Ok(parse_statuses(&shown))
    }

    pub async fn status(&mut self, unit: &str) -> Result<ServiceStatus> {
        self.statuses(&[unit.into()]).await?.pop().ok_or_else(|| no_such(unit))
    }
}

pub fn systemctl(verb: &[&str], units: &[String]) -> Exec {
    let options = ["systemctl", "--no-ask-password", "--no-pager"].iter().chain(verb).chain(&["--"]);
    Exec::argv(options.copied().chain(units.iter().map(String::as_str)))
}

pub fn no_such(unit: &str) -> Error {
    Error::new(Code::NotFound, format!("there is no {unit}"))
}

/// Why a command failed: the end of what it wrote, since a journal has the cause last.
pub fn failure_reason(result: &ExecResult) -> String {
    let output = [result.stdout.trim(), result.stderr.trim()].join("\n");
    let reversed: String = output.trim().chars().rev().collect();
    match short(&reversed).chars().rev().collect::<String>() {
        _ if result.timed_out => "it did not finish in time; systemd may still be at it".into(),
        end if end.is_empty() => format!("it failed with status {}", result.exit_code),
        end => end,
    }
}

fn with_timeout(guest: &Guest, exec: Exec) -> Exec {
    let default_ms = guest.scale.seconds(SYSTEMCTL_SECONDS).as_millis() as u64;
    Exec { timeout_ms: exec.timeout_ms.or(Some(default_ms)), ..exec }
}

fn parse_statuses(shown: &str) -> Vec<ServiceStatus> {
    let mut by_name = BTreeMap::new();
    for block in shown.split("\n\n") {
        let property = |name: &str| {
            block.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
        };
        let name = property("Id").strip_suffix(".service").unwrap_or(property("Id"));
        if !name.is_empty() && property("LoadState") != "not-found" {
            let status = ServiceStatus {
                name: name.into(),
                active_state: property("ActiveState").into(),
                sub_state: property("SubState").into(),
                load_state: property("LoadState").into(),
                description: property("Description").into(),
            };
            by_name.insert(name, status);
        }
    }
    by_name.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_unit_that_exists_is_listed_once() {
        let web = "Id=web.service\nDescription=a=b\nLoadState=loaded\nActiveState=active\nSubState=running\n";
        let shown = [web, "Id=ghost.service\nLoadState=not-found\n", web, "nonsense\n"].join("\n");
        let [status] = &parse_statuses(&shown)[..] else { panic!() };
        assert_eq!((&*status.name, &*status.description, &*status.sub_state), ("web", "a=b", "running"));
    }
}
