//! What systemd is told. It is all under `/run`, so the image's own files in `/etc` override it.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use ramet_protocol::agent::{GUEST_PROGRAM, PORT};
use ramet_protocol::limits::{ENTRYPOINT_STOP_SECONDS, MAX_AGENT_CONNECTIONS};
use ramet_protocol::net::GATEWAY_ADDRESS;

use crate::{BIN_DIRECTORY, DEFAULT_PATH};

pub const DIRECTORY: &str = "/run/systemd/system";

const MASKED: [&str; 4] = [
    // It would ask questions at the console, and hold the boot up for the answers.
    "systemd-firstboot.service",
    // In an image without udev, the boot would wait 90 seconds for its device.
    "serial-getty@ttyS0.service",
    // Commands run while systemd still starts, so it must not cover their files.
    "tmp.mount",
    "run-lock.mount",
];

pub fn install() -> io::Result<()> {
    for (name, description, settings) in units() {
        let common = "DefaultDependencies=no\nIgnoreOnIsolate=yes";
        fs::write(place(name)?, format!("[Unit]\nDescription={description}\n{common}\n{settings}"))?;
        // A guest whose boot fails must still be open to repair.
        for target in ["sysinit", "emergency"] {
            symlink(format!("../{name}"), place(&format!("{target}.target.wants/{name}"))?)?;
        }
    }
    settings().into_iter().try_for_each(|(path, text)| fs::write(place(path)?, text))?;
    MASKED.into_iter().try_for_each(|name| symlink("/dev/null", place(name)?))
}

/// Makes the directory of a file, whose path may be relative to that of the units.
fn place(path: &str) -> io::Result<PathBuf> {
    let path = Path::new(DIRECTORY).join(path);
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    Ok(path)
}

/// Without the default dependencies, the agent is among the first to start and is never stopped.
fn units() -> [(&'static str, &'static str, String); 4] {
    // The host's connections wait here while the agent starts again.
    let socket = format!(
        "[Socket]
ListenStream=vsock::{PORT}
Backlog={MAX_AGENT_CONNECTIONS}
TriggerLimitIntervalSec=0
"
    );
    // It goes ahead of the other early services, with which it would share the first vCPU. Output
    // to the journal would make it wait for that. What commands left running outlives it.
    let agent = format!(
        "StartLimitIntervalSec=0
Before=systemd-journald.service systemd-sysctl.service systemd-udev-trigger.service
[Service]
Type=exec
ExecStart={GUEST_PROGRAM} agent
Restart=always
StandardOutput=null
StandardError=null
OOMScoreAdjust=-1000
OOMPolicy=continue
KillMode=process
Delegate=pids
DelegateSubgroup=agent
TasksMax=infinity
LimitNOFILE=16384:524288
KeyringMode=inherit
"
    );
    let commands = format!(
        "Conflicts=shutdown.target
Before=shutdown.target
RefuseManualStop=yes
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStop=-{GUEST_PROGRAM} wind-down
TimeoutStopSec=infinity
StandardOutput=null
"
    );
    let booted = format!(
        "After=basic.target multi-user.target
Conflicts=shutdown.target
ConditionPathExists={}
[Service]
ExecStart={GUEST_PROGRAM} note-end-of-boot
StandardOutput=null
",
        super::STARTING_FILE
    );
    [
        ("ramet-agent.socket", "Ramet's agent's socket", socket),
        ("ramet-agent.service", "Ramet's agent", agent),
        ("ramet-commands.service", "Ends Ramet's commands at shutdown", commands),
        ("ramet-booted.service", "Tells Ramet when the boot has finished", booted),
    ]
}

fn settings() -> [(&'static str, String); 4] {
    // The host would cut the power long before the usual 90 seconds.
    let manager = format!(
        "[Manager]
DefaultTimeoutStopSec={ENTRYPOINT_STOP_SECONDS}
DefaultEnvironment=PATH={DEFAULT_PATH}:{BIN_DIRECTORY}
"
    );
    [
        ("/run/systemd/system.conf.d/10-ramet.conf", manager),
        ("/run/systemd/resolved.conf.d/10-ramet.conf", format!("[Resolve]\nDNS={GATEWAY_ADDRESS}\n")),
        // In place of the rule that would empty /tmp under the first commands.
        ("/run/tmpfiles.d/tmp.conf", "d /tmp 1777 root root -\nd /var/tmp 1777 root root -\n".into()),
        // This program stays mounted through a shutdown.
        (r"run-ramet-bin-ramet\x2dguest.mount.d/ramet.conf", "[Unit]\nDefaultDependencies=no\n".into()),
    ]
}
