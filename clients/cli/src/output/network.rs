//! A VM's ports, network policy and traffic, as text.

use std::time::Duration;

use ramet_protocol::api::{Policy, Port, Traffic};
use ramet_protocol::net::{Base, Refusal};

use crate::output::{notice, table};

pub type Row = [String; 2];

fn row(name: &str, value: impl ToString) -> Row {
    [name.to_owned(), value.to_string()]
}

pub fn policy_rows(Policy { egress, rate_limits }: &Policy) -> Vec<Row> {
    let mut rows = vec![row("egress", if egress.base == Base::None { "none" } else { "internet" })];
    rows.extend(egress.allow.iter().map(|rule| row("allow", rule)));
    rows.extend(egress.deny.iter().map(|rule| row("deny", rule)));
    let rates = [
        ("network rate", rate_limits.network_bytes_per_second),
        ("disk rate", rate_limits.disk_bytes_per_second),
    ];
    let rates = rates.into_iter().filter(|(_, rate)| rate.0 > 0);
    rows.extend(rates.map(|(name, rate)| row(name, format!("{rate} a second"))));
    let operations = rate_limits.disk_operations_per_second;
    rows.extend((operations > 0).then(|| row("disk iops", operations)));
    rows
}

pub fn port_row(port: &Port) -> Row {
    let address = port.host_address.map(|address| format!(" on {address}")).unwrap_or_default();
    let error = port.error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
    row(&format!("port {}", port.port), format!("{}{address}{error}", port.url))
}

pub fn traffic_rows(traffic: &Traffic) -> Vec<Row> {
    let Traffic { sent_bytes, received_bytes, refusals, last_traffic_unix_millis } = traffic;
    let counts = format!("{sent_bytes} bytes sent, {received_bytes} received, {refusals} refusals");
    let last = last_traffic_unix_millis.map(|millis| row("last traffic", time(millis)));
    [row("traffic", counts)].into_iter().chain(last).collect()
}

/// As in `8080->80,8443->443`.
pub fn summary(ports: &[Port]) -> Option<String> {
    let each: Vec<_> = ports.iter().map(|port| format!("{}->{}", port.host_port, port.port)).collect();
    (!each.is_empty()).then(|| each.join(","))
}

/// Says which of a VM's ports do not work, and why.
pub fn warn(vm: &str, ports: &[Port]) {
    for port in ports {
        if let Some(error) = &port.error {
            notice(format_args!("port {} of {vm} does not work: {error}", port.port));
        }
    }
}

pub fn refusals(refusals: &[Refusal]) -> String {
    table(refusals.iter().map(|refusal| {
        let name = refusal.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let skipped = match refusal.skipped {
            0 => String::new(),
            count => format!(" (after {count} refusals that were not logged)"),
        };
        [
            time(refusal.unix_millis),
            refusal.protocol.clone(),
            format!("{}{name}", refusal.destination),
            format!("{}{skipped}", refusal.reason),
        ]
    }))
}

fn time(unix_millis: u64) -> String {
    ramet_base::clock::rfc3339(Duration::from_millis(unix_millis))
}
