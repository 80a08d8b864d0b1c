//! A service as a unit file. The rules of quoting are those of systemd.syntax(7), and of
//! "Command lines" in systemd.service(5).

use std::collections::BTreeSet;
use std::fmt::Display;

use ramet_protocol::agent::{Exec, GUEST_PROGRAM};
use ramet_protocol::api::{Restart, RestartPolicy, Service, ServiceMode};
use ramet_protocol::limits::{MAX_SPEC_ENTRIES, MAX_UNIT_LINE_BYTES};

use crate::services::{self, Written};
use crate::{Error, Result, Step, text};

const REMOVE: &str = include_str!("scripts/remove.sh");
const UNIT_NAME_BYTES: usize = 255;
const UNIT_TYPES: [&str; 11] = [
    "service",
    "socket",
    "target",
    "timer",
    "path",
    "mount",
    "automount",
    "swap",
    "device",
    "slice",
    "scope",
];
/// Has a file for each one-shot that is not to run again. The scripts know it too.
const DONE: &str = "/var/lib/ramet/done";

/// The full name of a unit. One that names no type is a service.
pub fn name(id: &str) -> Result<String> {
    let has_type = id.rsplit_once('.').is_some_and(|(_, suffix)| UNIT_TYPES.contains(&suffix));
    let unit = if has_type { id.to_owned() } else { format!("{id}.service") };
    if text::is_word(id, ":_.@-") && !id.starts_with(['.', '@']) && unit.len() <= UNIT_NAME_BYTES {
        return Ok(unit);
    }
    Err(Error::bad(format!(
        "{id:?} cannot name a service: a name has up to {UNIT_NAME_BYTES} ASCII letters, digits, or any of :_.@-"
    )))
}

/// Where the file of a unit is, given its full name.
pub fn path(unit: &str) -> String {
    format!("/etc/systemd/system/{unit}")
}

/// The steps that write a service's file, start it, and wait until it has started.
pub fn install(service: &Service) -> Result<Vec<Step>> {
    Ok(vec![write(service)?, services::start(vec![Written::new(service, false)?])?])
}

/// Stops a unit and deletes its file. Its status is 4 if there is no such file.
pub fn remove(id: &str) -> Result<Exec> {
    let unit = name(id)?;
    Ok(Exec::argv(["/bin/sh", "-ec", REMOVE, "ramet", &unit, &path(&unit)]))
}

pub fn render(service: &Service) -> Result<String> {
    if service.exec.is_empty() {
        return Err(within(Error::bad("exec needs a command"), service));
    }
    render_as_is(&with_defaults(service.clone()), false).map_err(|error| within(error, service))
}

pub(crate) fn write(service: &Service) -> Result<Step> {
    Ok(file(path(&name(&service.name)?), render(service)?))
}

/// A drop-in. systemd reads those of a unit in the order of their names.
pub(crate) fn write_patch(patch: &Service, rank: usize) -> Result<Step> {
    let text = render_as_is(patch, true).map_err(|error| within(error, patch))?;
    let digest = blake3::hash(text.as_bytes()).to_hex();
    Ok(file(format!("{}.d/ramet-{rank:02}-{digest:.8}.conf", path(&name(&patch.name)?)), text))
}

pub(crate) fn within(error: Error, service: &Service) -> Error {
    error.within(format!("the service {:?}", service.name))
}

fn file(path: String, text: String) -> Step {
    Step::Write { path, bytes: text.into_bytes(), mode: Some(0o644), owner: None }
}

fn with_defaults(mut service: Service) -> Service {
    if *service.mode.get_or_insert(ServiceMode::Service) == ServiceMode::Oneshot {
        service.remain_after_exit.get_or_insert(true);
    } else {
        service.restart_policy.get_or_insert(RestartPolicy {
            policy: Restart::OnFailure,
            restart_sec: Some(1),
            start_limit_burst: None,
            start_limit_interval_sec: None,
        });
    }
    // Without a named user, systemd sets no HOME.
    service.user.get_or_insert_with(|| "root".into());
    if service.wanted_by.is_empty() {
        service.wanted_by.push("multi-user.target".into());
    }
    service
}

fn render_as_is(service: &Service, is_patch: bool) -> Result<String> {
    let unit = name(&service.name)?;
    check(service, &unit)?;
    let done = (service.delete_after_success == Some(true)).then(|| format!("{DONE}/{unit}"));
    let restart = service.restart_policy;
    let mut file = File::default();

    file.0.push("[Unit]".into());
    file.set("Description", (!is_patch).then_some(&service.name));
    file.set("After", names(service.after.iter().chain(&service.requires))?);
    file.set("Requires", names(&service.requires)?);
    file.set("OnFailure", names(&service.on_failure)?);
    // The unit itself stays, since those that require it could not start without it.
    file.set("ConditionPathExists", done.iter().map(|done| format!("!{done}")));
    file.set("StartLimitBurst", restart.and_then(|restart| restart.start_limit_burst));
    file.set("StartLimitIntervalSec", restart.and_then(|restart| restart.start_limit_interval_sec));

    file.0.push("\n[Service]".into());
    let notifies = service.ready_signal == Some(true);
    let kind = service.mode.map(|mode| if mode == ServiceMode::Oneshot { "oneshot" } else { "exec" });
    file.set("Type", if notifies { Some("notify") } else { kind });
    file.set("NotifyAccess", (notifies || service.watchdog_sec.is_some()).then_some("all"));
    file.set("RemainAfterExit", service.remain_after_exit);
    let owner = service.user.as_deref().map(text::owner).transpose()?;
    let group = service.group.as_deref().map(text::account).transpose()?;
    file.set("User", owner.map(|(user, _)| user));
    file.set("Group", group.or(owner.and_then(|(_, group)| group)));
    file.set("WorkingDirectory", service.workdir.as_deref().map(directory).transpose()?);
    file.set("Environment", service.env.iter().map(|(name, value)| quoted(&format!("{name}={value}"))));
    if let Some((last, first)) = service.exec.split_last() {
        file.set("ExecStart", is_patch.then_some(""));
        let key = if service.mode == Some(ServiceMode::Oneshot) { "ExecStart" } else { "ExecStartPre" };
        file.set(key, first.iter().map(|script| command(script)));
        file.set("ExecStart", [command(last)]);
    }
    file.set("ExecStartPost", service.ready_port.map(|port| command(&await_port(port.get()))));
    file.set("ExecStartPost", notifies.then(|| format!("+{GUEST_PROGRAM} ready")));
    file.set("ExecStartPost", done.iter().map(|done| format!("+/usr/bin/install -D /dev/null {done}")));
    file.set(
        "TimeoutSec",
        service.timeout_sec.map(|n| if n == 0 { "infinity".into() } else { n.to_string() }),
    );
    file.set("WatchdogSec", service.watchdog_sec);
    file.set("Restart", restart.map(|restart| policy(restart.policy)));
    file.set("RestartSec", restart.and_then(|restart| restart.restart_sec));

    file.0.push("\n[Install]".into());
    file.set("WantedBy", names(&service.wanted_by)?);
    if file.0.iter().any(|line| line.len() > MAX_UNIT_LINE_BYTES) {
        return Err(Error::bad(format!("a command is over {MAX_UNIT_LINE_BYTES} bytes; put it in a file")));
    }
    Ok(file.0.join("\n") + "\n")
}

/// Refuses what systemd would ignore, or refuse only in the guest.
fn check(service: &Service, unit: &str) -> Result<()> {
    if !unit.ends_with(".service") || unit.ends_with("@.service") {
        return Err(Error::bad("that names another type of unit, or a template"));
    }
    let lists = [&service.exec, &service.after, &service.requires, &service.on_failure, &service.wanted_by];
    if lists.iter().any(|list| list.len() > MAX_SPEC_ENTRIES) {
        return Err(Error::bad(format!("a list can have at most {MAX_SPEC_ENTRIES} entries")));
    }
    if service.exec.iter().any(|script| script.trim().is_empty() || script.contains('\0')) {
        return Err(Error::bad("a command in exec is empty or has a zero byte"));
    }
    text::check_env(&service.env)?;
    let is_variable =
        |name: &str| text::is_word(name, "_") && !name.starts_with(|c: char| c.is_ascii_digit());
    if let Some(name) = service.env.keys().find(|name| !is_variable(name)) {
        return Err(Error::bad(format!("systemd takes no variable named {name:?}")));
    }
    let always = service.restart_policy.is_some_and(|restart| restart.policy == Restart::Always);
    let misfits = [
        (ServiceMode::Oneshot, "readySignal", service.ready_signal == Some(true)),
        (ServiceMode::Oneshot, "readyPort", service.ready_port.is_some()),
        (ServiceMode::Oneshot, "the restart policy always", always),
        (ServiceMode::Service, "deleteAfterSuccess", service.delete_after_success == Some(true)),
        (ServiceMode::Service, "remainAfterExit", service.remain_after_exit == Some(true)),
    ];
    match misfits.iter().find(|(mode, _, is_set)| *is_set && service.mode == Some(*mode)) {
        Some((ServiceMode::Oneshot, option, _)) => Err(Error::bad(format!("{option} is not for a one-shot"))),
        Some((_, option, _)) => Err(Error::bad(format!("{option} is only for the mode oneshot"))),
        None => Ok(()),
    }
}

#[derive(Default)]
struct File(Vec<String>);

impl File {
    /// A line for each value.
    fn set(&mut self, key: &str, values: impl IntoIterator<Item = impl Display>) {
        self.0.extend(values.into_iter().map(|value| format!("{key}={value}")));
    }
}

fn names<'a>(ids: impl IntoIterator<Item = &'a String>) -> Result<BTreeSet<String>> {
    ids.into_iter().map(|id| name(id)).collect()
}

fn policy(restart: Restart) -> &'static str {
    match restart {
        Restart::No => "no",
        Restart::OnFailure => "on-failure",
        Restart::OnAbnormal => "on-abnormal",
        Restart::Always => "always",
    }
}

/// The command line for a script. Bash execs a simple command, which is then the service's main process.
fn command(script: &str) -> String {
    format!("/bin/bash -ec -- {}", quoted(script).replace('$', "$$"))
}

/// systemd would let it wait on after the service has ended.
fn await_port(port: u16) -> String {
    let connects = format!("(: </dev/tcp/127.0.0.1/{port} || : </dev/tcp/::1/{port}) 2>/dev/null");
    format!("until {connects}; do test -d /proc/${{MAINPID:-none}}; sleep 0.2; done")
}

fn quoted(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        '\\' | '"' => format!("\\{c}"),
        '%' => "%%".into(),
        '\n' => "\\n".into(),
        _ if c.is_ascii_control() => format!("\\x{:02x}", c as u8),
        _ => c.into(),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

/// This setting has no quoting. A slash at the end keeps a space or backslash that would be there.
fn directory(workdir: &str) -> Result<String> {
    let path = text::path(workdir, None)?.replace('%', "%%");
    if path.contains(char::is_control) {
        return Err(Error::bad("a unit file cannot hold a workdir with a control character"));
    }
    Ok(if path.ends_with([' ', '\\']) { path + "/" } else { path })
}
