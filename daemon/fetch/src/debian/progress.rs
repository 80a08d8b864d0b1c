//! Turns what `mmdebstrap --verbose` says into a percentage.

use ramet_protocol::fetch::Progress;

/// How mmdebstrap announces each stage, what we call it, and the percentage at which it ends.
const STAGES: [(&str, &str, u64); 6] = [
    ("", "reading Debian's package lists", 5),
    ("I: downloading packages", "downloading the base system", 15),
    ("I: installing essential", "installing the base system", 40),
    ("I: installing remaining", "installing systemd and tools", 90),
    ("I: running --customize-hook", "configuring the system", 93),
    ("I: creating tarball", "writing the file system", 100),
];

#[derive(Default)]
pub struct Stages {
    stage: usize,
    /// How many packages apt last said it would install.
    packages: u64,
    /// The steps done in this stage. A package takes one in the first stage that has steps, two in the second
    /// and three in the third.
    steps: u64,
}

impl Stages {
    /// Returns the progress if this line changed it.
    pub fn read(&mut self, line: &str) -> Option<Progress> {
        let before = self.progress();
        if let Some(stage) = (self.stage + 1..STAGES.len()).find(|stage| line.starts_with(STAGES[*stage].0)) {
            self.stage = stage;
            self.steps = 0;
        } else if let Some((counts, _)) = line.split_once(" newly installed") {
            self.packages = counts.rsplit(' ').next()?.parse::<u16>().ok()?.into();
        } else if ["Get:", "Unpacking ", "Setting up "].iter().any(|step| line.starts_with(step)) {
            self.steps += 1;
        }
        Some(self.progress()).filter(|now| *now != before)
    }

    pub fn progress(&self) -> Progress {
        let start = self.stage.checked_sub(1).map_or(0, |before| STAGES[before].2);
        let (_, message, end) = STAGES[self.stage];
        let steps = self.packages * self.stage as u64;
        let part = ((end - start) * self.steps.min(steps)).checked_div(steps).unwrap_or(0);
        Progress { message: message.into(), done: start + part, total: 100 }
    }
}
