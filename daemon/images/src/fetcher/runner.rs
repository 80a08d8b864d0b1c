//! The side of a job that starts `ramet-fetch`, and owns its directory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use ramet_base::error::{Context, Error, Result};
use ramet_base::home::private_directory;
use ramet_base::layout::remove_folder;
use ramet_base::random;
use ramet_protocol::api::{Code, Failure};
use ramet_protocol::environment::restrict_to_job;
use ramet_protocol::fetch::{Job, Order, Report};
use ramet_protocol::limits::{MAX_FETCHER_LINE_BYTES, MAX_IMPORTED_ARCHIVE};
use ramet_protocol::parts::Missing;
use tracing::warn;

/// Waits for the daemon to begin a job on this connection. False if it ends first.
pub fn is_called(daemon: &UnixStream) -> bool {
    rustix::net::recv(daemon, &mut [0], rustix::net::RecvFlags::PEEK).is_ok_and(|(_, length)| length > 0)
}

/// Serves one job, in a directory of its own under `scratch`.
pub fn run(daemon: UnixStream, program: Result<PathBuf, Missing>, scratch: &Path) {
    let directory = scratch.join(format!("fetch-{:x}", u128::from_ne_bytes(random().unwrap_or_default())));
    if let Err(error) = run_job(&daemon, program, &directory) {
        report(&daemon, error);
    }
    drop(daemon);
    remove_folder(&directory).unwrap_or_else(|error| warn!("{error}"));
}

fn run_job(daemon: &UnixStream, program: Result<PathBuf, Missing>, directory: &Path) -> Result<()> {
    let mut input = BufReader::new(daemon);
    let mut line = Vec::new();
    (&mut input).take(MAX_FETCHER_LINE_BYTES).read_until(b'\n', &mut line)?;
    let mut job: Job = serde_json::from_slice(&line).map_err(Error::internal)?;
    let program = program?;
    let work = directory.join("work");
    private_directory(&work).context(format!("cannot make {}", work.display()))?;
    if let Job::Import { archive } = &mut job {
        *archive = directory.join("archive");
        receive(&mut input, archive).context("cannot store the archive")?;
    }
    let mut command = Command::new(&program);
    restrict_to_job(&mut command, &job);
    let order = serde_json::to_string(&Order { job, directory: work }).map_err(Error::internal)? + "\n";

    let (orders, mut to_fetcher) = io::pipe()?;
    let (mut reports, from_fetcher) = io::pipe()?;
    // In a group of its own, Ctrl-C at the daemon's terminal ends it by way of the daemon.
    command.stdin(orders).stdout(from_fetcher).stderr(Stdio::inherit()).process_group(0);
    let mut fetcher = command.spawn().context(format!("cannot run {}", program.display()))?;
    // It holds the fetcher's ends of the pipes.
    drop(command);
    thread::scope(|scope| {
        scope.spawn(move || {
            // If it has ended already, its status says why.
            let _ = to_fetcher.write_all(order.as_bytes());
            let _ = io::copy(&mut input, &mut io::sink());
        });
        let _ = io::copy(&mut reports, &mut &*daemon);
        drop(reports);
        // The daemon reads this only if no last report came before it.
        let status = fetcher.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        report(daemon, Error::new(Code::FetchFailed, format!("ramet-fetch ended with {status}")));
    });
    Ok(())
}

fn receive(input: &mut impl Read, path: &Path) -> Result<()> {
    let mut archive = File::create_new(path)?;
    let mut total = 0u64;
    loop {
        let mut length = [0; 8];
        input.read_exact(&mut length)?;
        let length = u64::from_be_bytes(length);
        total = total.saturating_add(length);
        if length == 0 {
            return Ok(());
        } else if total > MAX_IMPORTED_ARCHIVE.0 {
            return Err(Error::new(Code::TooLarge, format!("it is over {MAX_IMPORTED_ARCHIVE}")));
        }
        io::copy(&mut input.take(length), &mut archive)?;
    }
}

fn report(mut daemon: &UnixStream, Error { code, message }: Error) {
    let line = serde_json::to_string(&Report::Failed(Failure { code, message })).unwrap_or_default() + "\n";
    // A daemon that has gone needs no report.
    let _ = daemon.write_all(line.as_bytes()).and_then(|()| daemon.shutdown(Shutdown::Write));
}
