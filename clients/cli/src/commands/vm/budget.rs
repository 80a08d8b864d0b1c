//! `ramet vm budget`.

use anyhow::Result;
use clap::Args;
use ramet_client::Client;
use ramet_protocol::api::{Budget, ChangeBudget};

use super::name::VmName;
use crate::output::{self, Output, table};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    vm: VmName,
    /// time=2h, cpu=30m, commands=100, forks=10, network=1G, cost=5.00 or grace=30s; KIND=none removes a limit, and none all
    #[arg(value_name = "KIND=LIMIT")]
    changes: Vec<ChangeBudget>,
}

pub fn run(client: &Client, Options { vm, changes }: Options, output: Output) -> Result<()> {
    let budget = match changes.into_iter().reduce(ChangeBudget::then) {
        Some(change) => client.change_budget(&vm.vm, &change)?,
        None => client.get_budget(&vm.vm)?,
    };
    if budget.id.is_none() && !output.json {
        output::notice(format_args!("{} has no budget", vm.vm));
    }
    output.result(&budget, || table(rows(&budget)))
}

pub fn rows(budget: &Budget) -> impl Iterator<Item = [String; 2]> + use<> {
    budget.lines().into_iter().map(Into::into)
}
