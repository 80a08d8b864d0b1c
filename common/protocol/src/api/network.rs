//! Published ports, and what a VM may do on the network.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::net::{Base, Egress, RateLimits, Rule};
use crate::size::Size;

/// A guest's TCP port to publish. As text, `[[ADDRESS:]HOST_PORT:]PORT` or `ADDRESS::PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Publish {
    #[cfg_attr(feature = "openapi", schema(value_type = u16, minimum = 1))]
    pub port: NonZeroU16,
    /// Default: a free one.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u16>, minimum = 1))]
    pub host_port: Option<NonZeroU16>,
    /// Default: 127.0.0.1 and ::1.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    pub host_address: Option<IpAddr>,
}

impl FromStr for Publish {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |part: &str| {
            part.parse().map_err(|_| format!("{part:?} is not a TCP port, which is a number from 1 to 65535"))
        };
        let address = |part: &str| {
            let bare = part.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(part);
            bare.parse().map_err(|_| format!("{part:?} is not an IP address"))
        };
        let (port, host_port, host_address) = match text.rsplitn(3, ':').collect::<Vec<_>>()[..] {
            [port, "", host] => (port, None, Some(host)),
            [port, host_port, host] => (port, Some(host_port), Some(host)),
            [port, host_port] => (port, Some(host_port), None),
            _ => (text, None, None),
        };
        Ok(Self {
            port: number(port)?,
            host_port: host_port.map(number).transpose()?,
            host_address: host_address.map(address).transpose()?,
        })
    }
}

/// A guest's port, published on the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub port: u16,
    pub host_port: u16,
    /// Absent for loopback.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    pub host_address: Option<IpAddr>,
    pub url: String,
    /// Why it does not work at present, such as another program having taken the host's port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// The URL of a listener, for a client on its host. No address stands for loopback.
pub fn listener_url(address: Option<IpAddr>, port: u16) -> String {
    match address.filter(|address| !address.is_unspecified()) {
        Some(address) => format!("http://{}", SocketAddr::new(address, port)),
        None => format!("http://localhost:{port}"),
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct PortList {
    pub ports: Vec<Port>,
}

/// Where a VM may connect, and how fast its network and disk are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default)]
pub struct Policy {
    pub egress: Egress,
    pub rate_limits: RateLimits,
}

/// A change of a [`Policy`]. What it does not name stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct ChangePolicy {
    pub egress: Option<Base>,
    /// Drop every rule before adding any.
    pub clear_rules: bool,
    /// Rules to drop, from either list.
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    pub remove: Vec<Rule>,
    /// Rules to add. Each takes the place of the same rule in the other list.
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    pub allow: Vec<Rule>,
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    pub deny: Vec<Rule>,
    /// Zero lifts a limit.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<super::SizeSchema>))]
    pub network_bytes_per_second: Option<Size>,
    #[cfg_attr(feature = "openapi", schema(value_type = Option<super::SizeSchema>))]
    pub disk_bytes_per_second: Option<Size>,
    pub disk_operations_per_second: Option<u64>,
}

impl Policy {
    /// This policy after `change`, or why there can be none such.
    pub fn with(&self, change: &ChangePolicy) -> Result<Self, String> {
        let Self { mut egress, rate_limits: old } = self.clone();
        egress.base = change.egress.unwrap_or(egress.base);
        for rule in &change.remove {
            if !self.egress.allow.contains(rule) && !self.egress.deny.contains(rule) {
                return Err(format!("there is no rule {:?} to remove", rule.to_string()));
            }
        }
        let stays = |rule: &Rule| !change.clear_rules && !change.remove.contains(rule);
        egress.allow.retain(|rule| stays(rule) && !change.deny.contains(rule));
        egress.deny.retain(|rule| stays(rule) && !change.allow.contains(rule));
        // First, so that the search for repeats is short.
        Egress { base: egress.base, allow: change.allow.clone(), deny: change.deny.clone() }.check()?;
        for (list, added) in [(&mut egress.allow, &change.allow), (&mut egress.deny, &change.deny)] {
            for rule in added {
                if !list.contains(rule) {
                    list.push(rule.clone());
                }
            }
        }
        egress.check()?;
        let rate_limits = RateLimits {
            network_bytes_per_second: change.network_bytes_per_second.unwrap_or(old.network_bytes_per_second),
            disk_bytes_per_second: change.disk_bytes_per_second.unwrap_or(old.disk_bytes_per_second),
            disk_operations_per_second: change
                .disk_operations_per_second
                .unwrap_or(old.disk_operations_per_second),
        };
        Ok(Self { egress, rate_limits })
    }
}

/// What has passed through a VM's network device, published ports and gateway since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase", default)]
pub struct Traffic {
    /// By the guest.
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// How often the egress policy said no.
    pub refusals: u64,
    /// Null if there has been none.
    pub last_traffic_unix_millis: Option<u64>,
}

impl Traffic {
    pub fn plus(self, other: Self) -> Self {
        Self {
            sent_bytes: self.sent_bytes.saturating_add(other.sent_bytes),
            received_bytes: self.received_bytes.saturating_add(other.received_bytes),
            refusals: self.refusals.saturating_add(other.refusals),
            last_traffic_unix_millis: self.last_traffic_unix_millis.max(other.last_traffic_unix_millis),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Refusals {
    /// Oldest first.
    pub refusals: Vec<crate::net::Refusal>,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json, to_value};

    use super::*;

    #[test]
    fn a_port_is_published_as_with_docker() {
        for (text, host_address, host_port) in [
            ("80", None, None),
            ("8080:80", None, Some(8080)),
            ("0.0.0.0:8080:80", Some("0.0.0.0"), Some(8080)),
            ("0.0.0.0::80", Some("0.0.0.0"), None),
            ("[::1]:8080:80", Some("::1"), Some(8080)),
        ] {
            let expected = json!({"port": 80, "hostPort": host_port, "hostAddress": host_address});
            assert_eq!(to_value(text.parse::<Publish>().unwrap()).unwrap(), expected);
        }
    }

    #[test]
    fn the_bad_part_of_a_port_is_named() {
        for (text, part) in
            [("", ""), ("0", "0"), ("70000:80", "70000"), ("80/udp", "80/udp"), (":80", ""), ("a:1:2", "a")]
        {
            assert!(text.parse::<Publish>().unwrap_err().starts_with(&format!("{part:?} is not")), "{text}");
        }
    }

    fn after(changes: &[Value]) -> Result<Value, String> {
        let change = |policy: Policy, change: &Value| policy.with(&from_value(change.clone()).unwrap());
        Ok(to_value(changes.iter().try_fold(Policy::default(), change)?.egress).unwrap())
    }

    #[test]
    fn a_change_adds_to_the_policy_and_never_opens_what_it_does_not_name() {
        let first = json!({"egress": "none", "allow": ["a.com"], "deny": [":25"]});
        let egress = after(&[first, json!({"allow": ["b.com", "a.com"], "diskBytesPerSecond": "1M"})]);
        assert_eq!(egress, Ok(json!({"base": "none", "allow": ["a.com", "b.com"], "deny": [":25"]})));
    }

    #[test]
    fn a_rule_can_be_moved_removed_or_cleared() {
        let then = |change| after(&[json!({"allow": ["a.com"], "deny": ["b.com"]}), change]);
        let lists =
            |allow: &[&str], deny: &[&str]| Ok(json!({"base": "internet", "allow": allow, "deny": deny}));
        assert_eq!(then(json!({"allow": ["b.com"]})), lists(&["a.com", "b.com"], &[]));
        assert_eq!(then(json!({"remove": ["a.com"]})), lists(&[], &["b.com"]));
        assert_eq!(then(json!({"clearRules": true, "deny": [":25"]})), lists(&[], &[":25"]));
        assert!(then(json!({"remove": ["c.com"]})).unwrap_err().contains("c.com"));
    }
}
