//! The options that set a VM's egress policy and rate limits.

use clap::Args;
use ramet_protocol::api::ChangePolicy;
use ramet_protocol::net::{Base, Rule};
use ramet_protocol::size::Size;

#[derive(Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyOptions {
    /// What the VM may reach where no rule applies; `internet` leaves out the host and private addresses
    #[arg(long, value_name = "internet|none")]
    egress: Option<Base>,
    /// Let the VM reach this: example.com, *.example.com:443, 10.0.0.0/8, host.ramet.internal:5432
    #[arg(long, value_name = "HOST_OR_CIDR")]
    allow: Vec<Rule>,
    /// Keep the VM from this, whatever is allowed; :PORT names a port alone
    #[arg(long, value_name = "HOST_OR_CIDR")]
    deny: Vec<Rule>,
    /// The most bytes a second on the network, each way; 0 for no limit
    #[arg(long, value_name = "SIZE")]
    network_rate: Option<Size>,
    /// The most bytes a second read from and written to the disk; 0 for no limit
    #[arg(long, value_name = "SIZE")]
    disk_rate: Option<Size>,
    /// The most disk operations a second; 0 for no limit
    #[arg(long, value_name = "N")]
    disk_iops: Option<u64>,
}

#[derive(Args)]
pub struct ChangeOptions {
    #[command(flatten)]
    policy: PolicyOptions,
    /// Drop this allow or deny rule
    #[arg(long, value_name = "RULE")]
    remove: Vec<Rule>,
    /// Drop every rule before adding any
    #[arg(long)]
    clear_rules: bool,
}

impl From<PolicyOptions> for ChangePolicy {
    fn from(options: PolicyOptions) -> Self {
        Self {
            egress: options.egress,
            allow: options.allow,
            deny: options.deny,
            network_bytes_per_second: options.network_rate,
            disk_bytes_per_second: options.disk_rate,
            disk_operations_per_second: options.disk_iops,
            ..Self::default()
        }
    }
}

impl From<ChangeOptions> for ChangePolicy {
    fn from(ChangeOptions { policy, remove, clear_rules }: ChangeOptions) -> Self {
        Self { remove, clear_rules, ..policy.into() }
    }
}
