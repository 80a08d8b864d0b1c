//! A create from a spec whose layers are cached, beside a resume of a VM that was made from it.

use std::time::Instant;

use anyhow::{Result, ensure};
use ramet_protocol::api::VmId;
use serde_json::{Value, json};

use super::steps::millis;
use crate::lab::Lab;
use crate::race::{Contestant, race};
use crate::report::{Row, Series, Target, Unit};

const MEASURE: &str = "create from a cached spec";
const TARGET: Target = Target::RatioAtMost(1.5);
const ASK_SERVER: &[&str] = &["wget", "-qO-", "http://127.0.0.1/"];

/// It needs no download. Its page differs from build to build, which shows that none is repeated.
fn spec() -> Value {
    json!({"spec": {
        "image": "default",
        "files": {"/srv/www/head": {"content": "built as "}},
        "setup": ["cat /srv/www/head /proc/sys/kernel/random/uuid >/srv/www/index.html", "httpd -h /srv/www"],
    }})
}

pub fn run(lab: &Lab) -> Vec<Row> {
    vec![match times(lab) {
        Ok(times) => Row::times(MEASURE, &times, 1, TARGET),
        Err(error) => Row::failed(MEASURE, Unit::Milliseconds, &error, TARGET),
    }]
}

/// Each is until the server in the guest has answered.
fn times(lab: &Lab) -> Result<Vec<Series>> {
    let daemon = lab.start_daemon()?;
    let spec = spec();
    let sleeper = daemon.create(&spec)?;
    let page = daemon.exec(&sleeper, ASK_SERVER)?;
    daemon.apply(&sleeper, "suspend")?;

    let trial = |sleeper: &mut Option<&VmId>| {
        let start = Instant::now();
        let vm = match sleeper {
            Some(vm) => daemon.apply(vm, "start").map(|_| vm.clone())?,
            None => daemon.create(&spec)?,
        };
        let replied = millis(start.elapsed());
        ensure!(daemon.exec(&vm, ASK_SERVER)? == page, "the spec was built again");
        let answered = millis(start.elapsed());
        let verb = if sleeper.is_some() { "resume" } else { "create" };
        lab.log(format_args!("spec {verb}: {answered:.1} ms, of which the reply {replied:.1}"));
        match sleeper {
            Some(_) => daemon.apply(&vm, "suspend").map(drop)?,
            None => daemon.delete(&vm)?,
        }
        Ok([answered])
    };
    let mut contestants =
        [Contestant::new("Ramet", Ok(None)), Contestant::new("plain resume", Ok(Some(&sleeper)))];
    // The run in which the resumed VM's working set is learnt.
    race(1, &mut contestants, trial);
    let [times] = race(lab.runs, &mut contestants, trial);
    Ok(times)
}
