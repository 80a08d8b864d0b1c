//! `ramet vm race`.

use std::io::{self, Write};

use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use ramet_client::Client;
use ramet_protocol::agent::Program;
use ramet_protocol::api::{Encoding, RaceVm, RacerResult};

use crate::options::values::{parse_timeout, parse_variable};
use crate::output::{self, Output};

#[derive(Args)]
pub struct Options {
    /// The VM's id or name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    vm: String,
    /// Commands for the guest's shell, each as one argument
    #[arg(value_name = "SHELL COMMAND", required = true)]
    commands: Vec<String>,
    /// USER[:GROUP], by name or number [default: the VM's user, or root]
    #[arg(long, short)]
    user: Option<String>,
    /// [default: the VM's working directory, or the user's home]
    #[arg(long, short, value_name = "DIR")]
    workdir: Option<String>,
    /// A variable for the commands; may be repeated
    #[arg(long, short, value_name = "K=V", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// A command that takes longer has failed
    #[arg(long, value_name = "SECONDS", value_parser = parse_timeout)]
    timeout: Option<u64>,
}

/// Passes on the winner's output.
pub fn run(client: &Client, options: Options, output: Output) -> Result<()> {
    let request = RaceVm {
        commands: options.commands.iter().cloned().map(Program::Shell).collect(),
        user: options.user,
        workdir: options.workdir,
        env: options.env.into_iter().collect(),
        timeout_ms: options.timeout,
        encoding: if output.json { Encoding::Utf8 } else { Encoding::Base64 },
    };
    let race = client.race(&options.vm, &request)?;
    output.result(&race, String::new)?;
    let entries = race.results.iter().zip(&options.commands).enumerate().filter(|_| !output.json);
    for (index, (result, command)) in entries {
        let is_winner = race.winner == Some(index);
        output::notice(format_args!("command {} {}: {}", index + 1, outcome(result, is_winner), command));
        if is_winner {
            io::stdout().write_all(&BASE64_STANDARD.decode(&result.stdout)?)?;
            io::stdout().flush()?;
        }
        if is_winner || race.winner.is_none() {
            io::stderr().write_all(&BASE64_STANDARD.decode(&result.stderr)?)?;
            if result.truncated {
                output::notice("the rest of its output was over the limit, and dropped");
            }
        }
    }
    if race.winner.is_none() {
        bail!("no command succeeded, so {} is as it was", options.vm);
    }
    Ok(())
}

fn outcome(result: &RacerResult, is_winner: bool) -> String {
    match (result.exit_code, &result.error) {
        _ if is_winner => "won".to_owned(),
        _ if result.timed_out => "timed out".to_owned(),
        (Some(code), _) => format!("ended with status {code}"),
        (None, Some(error)) => format!("was lost ({error})"),
        (None, None) => "was outrun".to_owned(),
    }
}
