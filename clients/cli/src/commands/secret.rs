//! `ramet secret`.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use ramet_protocol::api::{SecretList, SetSecret};
use ramet_protocol::limits::MAX_SECRET_BYTES;

use crate::daemon::connect;
use crate::output::{Output, table};

#[derive(Subcommand)]
pub enum Command {
    /// Store a secret, whose value is read from standard input
    Set {
        /// The variable that commands find it in
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
    /// List the secrets' names
    List,
    /// Remove a secret; commands no longer get it
    Delete {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
}

pub fn run(command: Command, output: Output) -> Result<()> {
    let client = connect::from_env()?;
    match command {
        Command::Set { name } => {
            if name.contains('=') {
                bail!("give the value on standard input, where no shell history or process list has it");
            }
            let value = read_value(&name).context("cannot read the value")?;
            output.result(&client.set_secret(&name, &SetSecret { value })?, String::new)
        }
        Command::List => {
            let SecretList { secrets } = client.list_secrets()?;
            let rows = secrets.iter().map(|secret| [secret.name.clone(), secret.updated_at.clone()]);
            output.result(&secrets, || table([["NAME", "UPDATED"].map(String::from)].into_iter().chain(rows)))
        }
        Command::Delete { name } => output.result(&client.delete_secret(&name)?, String::new),
    }
}

fn read_value(name: &str) -> io::Result<String> {
    if io::stdin().is_terminal() {
        let terminal = console::Term::stderr();
        terminal.write_str(&format!("value of {name} (not shown): "))?;
        return terminal.read_secure_line();
    }
    // More than the limit, so that the daemon refuses a long value instead of storing a truncated one.
    let text = io::read_to_string(io::stdin().take(2 * MAX_SECRET_BYTES as u64))?;
    Ok(without_line_end(&text).to_owned())
}

/// The one that `echo` or an editor adds is not part of the value.
fn without_line_end(text: &str) -> &str {
    text.strip_suffix("\r\n").or_else(|| text.strip_suffix('\n')).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_last_line_end_is_dropped() {
        assert_eq!(["a", "a\r\n", " a\nb \n\n"].map(super::without_line_end), ["a", "a", " a\nb \n"]);
    }
}
