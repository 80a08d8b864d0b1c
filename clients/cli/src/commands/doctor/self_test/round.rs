//! One guest's way through the verbs.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};

use super::lab::Lab;
use super::{SelfTestReport, facts};

/// Two seconds after a seal, the VMM maps the running guest's memory anew.
const UPKEEP: Duration = Duration::from_secs(3);
/// Prints the kernel's errors and warnings of a bug since the last time.
const NEW_KERNEL_ERRORS: &str = r"dmesg -c -r | sed -n 's/^<[0-3]>//p; s/^<4>WARNING/WARNING/p'";
const CLOCK_TOLERANCE_SECONDS: u64 = 2;

pub struct Round<'a> {
    pub lab: &'a Lab,
    pub report: &'a mut SelfTestReport,
    pub cpus: u32,
}

/// A VM, and how often the load in its memory has been asked to verify.
struct Guest {
    id: String,
    verified: u64,
}

impl Round<'_> {
    pub fn run(mut self) -> Result<()> {
        let cpus = self.cpus.to_string();
        let mut parent = self.step("boot", |lab| {
            let id = lab.ramet(&["vm", "create", "--cpus", &cpus, "--memory", "128M", "--disk", "64M"])?;
            let mut guest = Guest { id, verified: 0 };
            guest.verify(lab).map(|()| guest)
        })?;
        self.note_boot(&parent)?;
        let mut child = self.step("fork", |lab| parent.fork(lab))?;
        let mut grandchild = self.step("fork of a fork", |lab| child.fork(lab))?;
        self.finish(&child)?;
        self.step("suspend and resume", |lab| {
            lab.ramet(&["vm", "suspend", &grandchild.id])?;
            lab.ramet(&["vm", "start", &grandchild.id])?;
            grandchild.verify(lab)
        })?;
        self.finish(&grandchild)?;

        let verified_at_snapshot = parent.verified;
        let snapshot = self.step("snapshot", |lab| {
            let snapshot = lab.ramet(&["vm", "snapshot", &parent.id])?;
            thread::sleep(UPKEEP);
            parent.verify(lab).map(|()| snapshot)
        })?;
        self.step("rollback", |lab| {
            lab.ramet(&["vm", "rollback", &parent.id, &snapshot])?;
            parent.verified = verified_at_snapshot;
            parent.verify(lab)
        })?;
        self.finish(&parent)?;
        self.lab.ramet(&["snapshot", "delete", &snapshot]).map(drop)
    }

    fn step<T>(&mut self, name: &'static str, work: impl FnOnce(&Lab) -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let round = self.report.rounds + 1;
        let result =
            work(self.lab).with_context(|| format!("{name}, in round {round} with --cpus {}", self.cpus))?;
        self.report.note(name, start.elapsed());
        Ok(result)
    }

    /// What a kernel says of its CPU at boot is only noted. Any later error is a failure.
    fn note_boot(&mut self, guest: &Guest) -> Result<()> {
        let errors = self.lab.exec(&guest.id, NEW_KERNEL_ERRORS)?;
        self.report.boot_errors.extend(errors.lines().map(str::to_owned));
        if !self.report.facts.contains_key("guest CPU") {
            self.report.facts.extend(facts::of_guest(self.lab, &guest.id)?);
        }
        Ok(())
    }

    fn finish(&self, guest: &Guest) -> Result<()> {
        let errors = self.lab.exec(&guest.id, NEW_KERNEL_ERRORS)?;
        ensure!(errors.is_empty(), "the kernel of a guest with --cpus {} says: {errors}", self.cpus);
        self.lab.ramet(&["vm", "delete", &guest.id]).map(drop)
    }
}

impl Guest {
    /// The first call starts the load.
    fn verify(&mut self, lab: &Lab) -> Result<()> {
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let before = now();
        let answer = lab.exec(&self.id, "ramet-guest load verify && date +%s")?;
        let (count, time) =
            answer.split_once('\n').with_context(|| format!("the guest answered {answer:?}"))?;
        self.verified += 1;
        let wanted = self.verified;
        ensure!(count == wanted.to_string(), "the guest's memory is from check {count}, not {wanted}");
        let right = before.saturating_sub(CLOCK_TOLERANCE_SECONDS)..=now() + CLOCK_TOLERANCE_SECONDS;
        ensure!(right.contains(&time.parse()?), "the guest's clock says {time}, and the host's {right:?}");
        Ok(())
    }

    /// Verifies both sides.
    fn fork(&mut self, lab: &Lab) -> Result<Self> {
        let mut child = Self { id: lab.ramet(&["vm", "fork", &self.id])?, verified: self.verified };
        child.verify(lab).context("the child")?;
        self.verify(lab).context("the parent")?;
        Ok(child)
    }
}
