//! What the daemon's work costs with many VMs on record.
//!
//! One VM is really created and suspended. The others are copies of it under other ids, made while
//! the daemon is down: its row and events in the database, and its folder, with the layers shared
//! by hard link as those of forks are. The VMs that are woken are such copies.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use ramet_protocol::api::{VmId, VmList, VmState};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::steps::{FIRST_COMMAND, millis};
use crate::lab::Lab;
use crate::products::daemon::Daemon;
use crate::race::{Contestant, race};
use crate::report::{Row, Target};
use crate::wait;

const SIZES: [usize; 2] = [10_000, 10];
/// As many as the smaller fleet has, so that both pages are full.
const PAGE: usize = 10;

struct Fleet {
    daemon: Daemon,
    size: usize,
    create: Value,
    /// From all over the fleet. Each run wakes the next.
    sleepers: Vec<VmId>,
}

pub fn run(lab: &Lab) -> Vec<Row> {
    lab.note(
        "A fleet's VMs are copies of one that was suspended, each with its own record and folder. They share \
         its layers, and publish no port.",
    );
    let mut contestants = SIZES.map(|size| Contestant::new(format!("{size} VMs"), Fleet::new(lab, size)));
    let [create] = race(lab.runs, &mut contestants, |fleet| Ok([fleet.create()?]));
    let [wake] = race(lab.runs, &mut contestants, |fleet| Ok([fleet.wake()?]));
    // These two are so short that one timer tick shows.
    let [list] = race(lab.runs * 10, &mut contestants, |fleet| Ok([fleet.list()?]));
    let [start] = race(lab.runs * 2, &mut contestants, |fleet| Ok([fleet.restart()?]));
    let rows = [
        ("create from a snapshot", create),
        ("wake", wake),
        ("one page of the list", list),
        ("daemon's start", start),
    ];
    rows.map(|(what, times)| {
        Row::times(format!("{what}, 10,000 suspended VMs"), &times, 1, Target::RatioAtMost(2.0))
    })
    .into()
}

impl Fleet {
    fn new(lab: &Lab, size: usize) -> Result<Self> {
        let mut daemon = lab.start_daemon()?;
        let first = daemon.create(&json!({"labels": {"fleet": "bench"}}))?;
        daemon.exec(&first, &[FIRST_COMMAND])?;
        daemon.apply(&first, "suspend")?;
        let create = json!({"snapshotId": daemon.apply(&first, "snapshot")?["id"]});
        daemon.stop()?;
        let ids: Vec<VmId> = (0..size).map(id).collect();
        copy_records(daemon.home(), &first, &ids)?;
        copy_folder(&daemon.home().join("vms"), &first, &ids)?;
        // Or the first syncs of the daemon would wait for all that.
        rustix::fs::syncfs(fs::File::open(daemon.home())?)?;
        daemon.start_again()?;
        daemon.delete(&first)?;
        let mut fleet =
            Self { daemon, size, create, sleepers: ids.into_iter().step_by(size / PAGE).collect() };
        // These bring the files into the page cache.
        fleet.create().and(fleet.wake())?;
        Ok(fleet)
    }

    fn create(&self) -> Result<f64> {
        let start = Instant::now();
        let vm = self.daemon.create(&self.create)?;
        self.daemon.exec(&vm, &[FIRST_COMMAND])?;
        let time = millis(start.elapsed());
        self.daemon.delete(&vm)?;
        Ok(time)
    }

    fn wake(&mut self) -> Result<f64> {
        self.sleepers.rotate_left(1);
        let start = Instant::now();
        self.daemon.exec(&self.sleepers[0], &[FIRST_COMMAND])?;
        let time = millis(start.elapsed());
        self.daemon.apply(&self.sleepers[0], "suspend")?;
        Ok(time)
    }

    fn list(&self) -> Result<f64> {
        let start = Instant::now();
        let page: VmList = self.daemon.get(&format!("/v1/vms?limit={PAGE}"))?;
        let time = millis(start.elapsed());
        let listed = page.vms.iter().filter(|vm| vm.state == VmState::Suspended).count();
        let counted = page.counts.suspended_count;
        ensure!(
            (listed, counted) == (PAGE, self.size as u64),
            "{listed} of {counted} suspended VMs are listed"
        );
        Ok(time)
    }

    /// Until its first answer.
    fn restart(&mut self) -> Result<f64> {
        self.daemon.stop()?;
        let start = Instant::now();
        self.daemon.start_again()?;
        self.list()?;
        Ok(millis(start.elapsed()))
    }
}

/// Real ids are random, so these are scattered over the indexes too. An odd factor repeats none.
fn id(index: usize) -> VmId {
    let [.., a, b, c, d, e, f] = (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes();
    VmId::from_random([a, b, c, d, e, f])
}

/// The database's own triggers keep its counts and its index of labels.
fn copy_records(home: &Path, from: &VmId, to: &[VmId]) -> Result<()> {
    let mut database = Connection::open(home.join("ramet.db"))?;
    let copies = database.transaction()?;
    copies.execute("CREATE TEMP TABLE copy AS SELECT * FROM vms WHERE id = ?", [from.as_str()])?;
    for id in to {
        let renamed = "UPDATE copy SET position = position + 1, id = ?1, folder = ?1";
        copies.prepare_cached(renamed)?.execute([id.as_str()])?;
        copies.prepare_cached("INSERT INTO vms SELECT * FROM copy")?.execute([])?;
        let events = "INSERT INTO events (subject, body) SELECT ?2, replace(body, ?1, ?2) FROM events WHERE subject = ?1";
        copies.prepare_cached(events)?.execute([from.as_str(), id.as_str()])?;
    }
    copies.execute("UPDATE positions SET last = (SELECT position FROM copy) WHERE name = 'vms'", [])?;
    Ok(copies.commit()?)
}

/// Layers and the manifest are never changed in place. The logs are, and so are not linked.
fn copy_folder(vms: &Path, from: &VmId, to: &[VmId]) -> Result<()> {
    let mut files = Vec::new();
    for entry in fs::read_dir(vms.join(from.as_str()))? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        let is_fixed = name == "manifest" || path.extension().is_some_and(|extension| extension == "layer");
        files.push((name, (!is_fixed).then(|| fs::read(&path)).transpose()?, path));
    }
    for id in to {
        wait::check_interrupt()?;
        let folder = vms.join(id.as_str());
        fs::create_dir(&folder)?;
        for (name, bytes, path) in &files {
            match bytes {
                Some(bytes) => fs::write(folder.join(name), bytes)?,
                None => fs::hard_link(path, folder.join(name))?,
            }
        }
    }
    Ok(())
}
