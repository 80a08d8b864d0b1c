//! `ramet token`.

use anyhow::Result;
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use ramet_protocol::api::{CreateToken, Grant, Token, TokenList};

use crate::daemon::connect;
use crate::options::values::whole_seconds;
use crate::output::{Output, notice, or_dash, table};

#[derive(Subcommand)]
pub enum Command {
    /// Print a new token, with which a client can run commands, open terminals and use files
    Create {
        /// A VM's id or name; may be repeated
        #[arg(long = "vm", value_name = "VM", required = true, value_parser = NonEmptyStringValueParser::new())]
        vms: Vec<String>,
        /// A Linux user that it may act as; may be repeated [default: any, root too]
        #[arg(long = "user", value_name = "U")]
        users: Vec<String>,
        /// Seconds, or like 30m, 12h or 7d [default: never]
        #[arg(long, value_name = "DURATION", value_parser = parse_seconds)]
        expires: Option<u64>,
    },
    /// List the tokens, without their secrets
    List,
    /// Revoke a token, and end its connections and the programs that it started
    Revoke {
        /// As `ramet token list` shows it, or the token itself
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        id: String,
    },
}

pub fn run(command: Command, output: Output) -> Result<()> {
    let client = connect::from_env()?;
    match command {
        Command::Create { vms, users, expires } => {
            let users = Some(users).filter(|users| !users.is_empty());
            let new = client.create_token(&CreateToken { vms, users, expires_in_seconds: expires })?;
            if !output.json {
                notice(format_args!(
                    "this is shown only once; `ramet token revoke {}` ends it",
                    new.details.id
                ));
            }
            output.result(&new, || format!("{}\n", new.token))
        }
        Command::List => {
            let TokenList { tokens } = client.list_tokens()?;
            let head = ["ID", "CREATED", "EXPIRES", "VMS (USERS)"].map(String::from);
            output.result(&tokens, || table([head].into_iter().chain(tokens.iter().map(row))))
        }
        Command::Revoke { id } => output.result(&client.revoke_token(&id)?, String::new),
    }
}

fn row(token: &Token) -> [String; 4] {
    [
        token.id.clone(),
        token.created_at.clone(),
        or_dash(token.expires_at.as_ref()),
        show_grants(&token.grants),
    ]
}

pub fn show_grants(grants: &[Grant]) -> String {
    let grant = |grant: &Grant| match &grant.allowed_users {
        Some(users) => format!("{} ({})", grant.vm_id, users.join(" ")),
        None => format!("{} (any)", grant.vm_id),
    };
    grants.iter().map(grant).collect::<Vec<_>>().join(", ")
}

fn parse_seconds(text: &str) -> Result<u64, &'static str> {
    whole_seconds(text).ok_or("write a duration of a second or more, like 90, 30m or 7d")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_duration_is_seconds_or_has_units() {
        assert_eq!(["90", "2s", "1h 30m", "7d"].map(super::parse_seconds), [90, 2, 5400, 604_800].map(Ok));
        for text in ["0", "5ms", "-1", "soon", ""] {
            assert!(super::parse_seconds(text).is_err(), "{text}");
        }
    }
}
