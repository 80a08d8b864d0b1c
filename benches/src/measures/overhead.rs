//! What the daemon's API and the command line add to the time of the VMM's own socket.

use super::steps::{self, GUEST};
use super::targets::API;
use crate::lab::Lab;
use crate::products::product::Interface;
use crate::products::product::Product;
use crate::race::race;
use crate::report::{Row, Series, Target};

const TARGET: Target = Target::RatioAtMost(1.2);

pub fn run(lab: &Lab) -> Vec<Row> {
    let products = [("API", API), ("CLI", Product::Daemon(Interface::Cli)), ("VMM's socket", Product::Ramet)];
    let mut contestants = steps::set_up_at_once(products, |product| {
        let mut vm = steps::guest(lab, product, GUEST, "1M")?;
        steps::prepare_resumes(lab, &mut *vm)?;
        Ok(vm)
    });
    let mut rows = Vec::new();
    if lab.wants("overhead-resume") {
        let [times] = race(lab.runs, &mut contestants, |vm| Ok([steps::resume_and_suspend(lab, &mut **vm)?]));
        rows.extend(over_the_socket("resume", &times));
    }
    if lab.wants("overhead-fork") {
        for contestant in &mut contestants {
            contestant.step(|vm| steps::resume(lab, &mut **vm));
        }
        let [times] = race(lab.runs, &mut contestants, |vm| Ok([steps::fork(lab, &mut **vm)?.to_answer]));
        rows.extend(over_the_socket("fork", &times));
    }
    rows
}

fn over_the_socket(verb: &str, times: &[Series]) -> [Row; 2] {
    [
        Row::times(format!("{verb} through the API"), times, 2, TARGET),
        Row::times(format!("{verb} through the CLI"), &times[1..], 1, TARGET),
    ]
}
