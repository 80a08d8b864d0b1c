//! `ramet-fetch`: see `ramet_protocol::fetch`.

use std::io::{self, BufRead, Read, Write};
use std::process::ExitCode;

use ramet_protocol::api::{Code, Failure};
use ramet_protocol::fetch::{Job, Order, Report};
use ramet_protocol::limits::MAX_FETCH_MEMORY;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const MAX_ORDER_BYTES: u64 = 1 << 20;

fn main() -> ExitCode {
    ramet_protocol::resolver::use_built_in_sources();
    if std::env::args_os().len() > 1 {
        eprintln!("ramet-fetch is run by the daemon, and takes no arguments; see `ramet image --help`");
        return ExitCode::from(2);
    }
    let last = match read_order() {
        Ok(order) => {
            std::thread::spawn(|| {
                let _ = io::copy(&mut io::stdin(), &mut io::sink());
                ramet_fetch::give_up()
            });
            if matches!(order.job, Job::Pull { .. } | Job::Import { .. }) {
                limit_memory();
            }
            ramet_fetch::run(order, &|progress| send(&Report::Progress(progress)))
        }
        Err(error) => Report::Failed(Failure {
            code: Code::BadRequest,
            message: format!("ramet-fetch cannot read its order: {error}"),
        }),
    };
    send(&last);
    ExitCode::from(u8::from(matches!(last, Report::Failed(_))))
}

fn read_order() -> io::Result<Order> {
    let mut line = Vec::new();
    io::stdin().lock().take(MAX_ORDER_BYTES).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

/// The registry client holds a whole reply before it shows its size.
fn limit_memory() {
    let old = getrlimit(Resource::Data);
    let current = old.current.unwrap_or(u64::MAX).min(MAX_FETCH_MEMORY.0);
    let _ = setrlimit(Resource::Data, Rlimit { current: Some(current), ..old });
}

fn send(report: &Report) {
    let sent = serde_json::to_string(report).map(|line| writeln!(io::stdout(), "{line}"));
    if !matches!(sent, Ok(Ok(()))) {
        ramet_fetch::give_up();
    }
}
