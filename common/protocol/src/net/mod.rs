//! A VM's network: its fixed addresses, its back end, its egress policy and its rate limits.

mod rule;

use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_DNS_SERVERS, MAX_EGRESS_RULES};
use crate::size::Size;
pub use rule::{BadRule, Cidr, Rule, Target};

/// Every guest has this address, each on a network of its own. The block is set aside for
/// benchmarks (RFC 2544), so it hides no network that a guest may be allowed to reach.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 249, 2);
pub const GUEST_NETWORK: Cidr = Cidr::new(GUEST_ADDRESS, 24);
/// The guest's router and its DNS server.
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 249, 1);
/// What [`HOST_NAME`] resolves to in a guest.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 249, 254);
pub const HOST_NAME: &str = "host.ramet.internal";
pub const GUEST_MAC: [u8; 6] = [0x02, 0x72, 0x61, 0x6d, 0x00, 0x02];
pub const GATEWAY_MAC: [u8; 6] = [0x02, 0x72, 0x61, 0x6d, 0x00, 0x01];

/// In the environment of `ramet-vmm`: the IPv4 address that [`HOST_NAME`] leads to. Default 127.0.0.1.
pub const HOST_ADDRESS_VARIABLE: &str = "RAMET_HOST_ADDRESS";

/// What a VM keeps across stop, suspend, snapshot and fork.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Settings {
    pub backend: Backend,
    pub egress: Egress,
    pub rate_limits: RateLimits,
    /// Where DNS queries go. Empty means the host's resolvers.
    pub dns: Vec<SocketAddr>,
}

/// A change of [`Settings`]: each field that is present replaces its namesake whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    pub backend: Option<Backend>,
    pub egress: Option<Egress>,
    pub rate_limits: Option<RateLimits>,
    pub dns: Option<Vec<SocketAddr>>,
}

impl Settings {
    /// These settings after `change`, or why no VM can have them.
    pub fn with(&self, change: &Network) -> Result<Self, String> {
        let changed = Self {
            backend: change.backend.as_ref().unwrap_or(&self.backend).clone(),
            egress: change.egress.as_ref().unwrap_or(&self.egress).clone(),
            rate_limits: change.rate_limits.unwrap_or(self.rate_limits),
            dns: change.dns.as_ref().unwrap_or(&self.dns).clone(),
        };
        changed.egress.check()?;
        if changed.dns.len() > MAX_DNS_SERVERS {
            return Err(format!("a VM has at most {MAX_DNS_SERVERS} DNS servers, not {}", changed.dns.len()));
        }
        if matches!(changed.backend, Backend::Tap(_)) && changed.egress != Egress::default() {
            return Err("an egress policy needs the NAT; filter a TAP device with the host's firewall".into());
        }
        if matches!(changed.backend, Backend::Tap(_)) && !changed.dns.is_empty() {
            return Err("DNS servers are for the NAT; behind a TAP device, the guest asks its gateway".into());
        }
        Ok(changed)
    }
}

/// In JSON: `"nat"`, `{"tap": "tap0"}` or `"none"`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Backend {
    #[default]
    Nat,
    /// An existing TAP device that this user may open. It serves one VM at a time.
    Tap(String),
    /// A VM that boots so has no network device. One that is restored so keeps it, and reaches nothing.
    None,
}

/// Where a guest may connect. A `deny` rule wins over everything else.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Egress {
    pub base: Base,
    /// Rules such as `example.com`, `*.example.com:443`, `10.0.0.0/8:5432` or `:25`.
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    pub allow: Vec<Rule>,
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    pub deny: Vec<Rule>,
}

impl Egress {
    pub fn check(&self) -> Result<(), String> {
        match self.allow.len() + self.deny.len() {
            0..=MAX_EGRESS_RULES => Ok(()),
            count => Err(format!("an egress policy has at most {MAX_EGRESS_RULES} rules, not {count}")),
        }
    }
}

/// What a guest may reach where no rule applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = EgressBase))]
#[serde(rename_all = "camelCase")]
pub enum Base {
    /// Public addresses, apart from the host's own.
    #[default]
    Internet,
    None,
}

impl FromStr for Base {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "internet" => Ok(Self::Internet),
            "none" => Ok(Self::None),
            _ => Err(format!("egress is `internet` or `none`, not {text:?}")),
        }
    }
}

/// Zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct RateLimits {
    /// In each direction.
    #[cfg_attr(feature = "openapi", schema(value_type = u64))]
    pub network_bytes_per_second: Size,
    /// Reads and writes together.
    #[cfg_attr(feature = "openapi", schema(value_type = u64))]
    pub disk_bytes_per_second: Size,
    pub disk_operations_per_second: u64,
}

/// One line of [`crate::vmm::REFUSALS_FILE`], as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Refusal {
    pub unix_millis: u64,
    /// `tcp`, `udp`, `icmp` or `dns`.
    pub protocol: String,
    /// `ADDRESS:PORT`, an address for ICMP, or a name for DNS.
    pub destination: String,
    /// A name that the guest had resolved to that address.
    pub name: Option<String>,
    pub reason: String,
    /// How many refusals before this one came too fast to be logged.
    pub skipped: u64,
}

/// Keys of [`crate::vmm::Status::counters`]. Each counts from the start of the VM's process.
pub mod counter {
    /// Bytes that the guest sent.
    pub const SENT_BYTES: &str = "net.sentBytes";
    pub const RECEIVED_BYTES: &str = "net.receivedBytes";
    /// Malformed frames and descriptor chains.
    pub const DROPPED: &str = "net.dropped";
    pub const REFUSED: &str = "net.refused";
    /// Flows that are open now.
    pub const FLOWS: &str = "net.flows";
    /// Those of them on which the guest may be waiting for an answer.
    pub const AWAITING: &str = "net.awaiting";
    /// When the last IPv4 packet passed, or zero. TCP that only keeps a connection alive does not count.
    pub const LAST_TRAFFIC_UNIX_MILLIS: &str = "net.lastTrafficUnixMillis";
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(json: &str) -> Network {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn a_change_keeps_what_it_does_not_name() {
        let closed = Settings::default().with(&change(r#"{"egress": {"base": "none"}}"#)).unwrap();
        let slow = closed.with(&change(r#"{"rateLimits": {"networkBytesPerSecond": "1M"}}"#)).unwrap();
        assert_eq!(
            (slow.egress.base, slow.rate_limits.network_bytes_per_second),
            (Base::None, Size(1 << 20))
        );
    }

    #[test]
    fn a_policy_that_would_not_be_enforced_is_refused() {
        let tap = change(r#"{"backend": {"tap": "tap0"}, "egress": {"deny": [":25"]}}"#);
        assert!(Settings::default().with(&tap).unwrap_err().contains("needs the NAT"));
    }
}
