//! One rule of an egress policy, and its text.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// `TARGET`, `TARGET:PORTS` or `:PORTS`, where the ports are one number or `FIRST-LAST`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    pub target: Target,
    /// Of TCP and UDP. A rule without ports covers ping too.
    pub ports: Option<RangeInclusive<u16>>,
}

/// Names are in lower case, with no final dot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Any,
    Name(String),
    /// `*.NAME`: every name below this one, at any depth, but not itself.
    Below(String),
    Addresses(Cidr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cidr {
    first: Ipv4Addr,
    prefix: u8,
}

impl Cidr {
    /// The block of `prefix` bits, at most 32, that holds `address`.
    pub const fn new(address: Ipv4Addr, prefix: u8) -> Self {
        Self { first: Ipv4Addr::from_bits(address.to_bits() & mask(prefix)), prefix }
    }

    pub const fn netmask(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(mask(self.prefix))
    }

    pub const fn prefix(self) -> u8 {
        self.prefix
    }

    pub fn contains(self, address: Ipv4Addr) -> bool {
        Self::new(address, self.prefix) == self
    }
}

const fn mask(prefix: u8) -> u32 {
    (u64::MAX << (32 - prefix)) as u32
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{rule:?} is not an egress rule: {why}")]
pub struct BadRule {
    rule: String,
    why: &'static str,
}

impl FromStr for Rule {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        parse(&text.trim().to_ascii_lowercase()).map_err(|why| BadRule { rule: text.to_owned(), why })
    }
}

fn parse(text: &str) -> Result<Rule, &'static str> {
    if text.contains("://") {
        return Err("give the host alone, like example.com:443, not a URL");
    }
    if text.starts_with('[') || text.split('/').next().is_some_and(|host| host.parse::<Ipv6Addr>().is_ok()) {
        return Err("guests have IPv4 only");
    }
    let (target, ports) = match text.split_once(':') {
        Some((target, ports)) => {
            (target, Some(parse_ports(ports).ok_or("a port is 1 to 65535, or a range like 8000-8099")?))
        }
        None => (text, None),
    };
    let target = match target {
        "" if ports.is_none() => return Err("it is empty"),
        "" | "*" => Target::Any,
        _ if target.bytes().all(|byte| byte.is_ascii_digit() || b"./".contains(&byte)) => {
            Target::Addresses(parse_cidr(target).ok_or("write addresses like 10.1.2.3 or 10.0.0.0/8")?)
        }
        _ => match target.strip_prefix("*.") {
            Some(name) => Target::Below(parse_name(name)?),
            None => Target::Name(parse_name(target)?),
        },
    };
    Ok(Rule { target, ports })
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|ports| *ports.start() > 0 && !ports.is_empty())
}

fn parse_cidr(text: &str) -> Option<Cidr> {
    let (address, prefix) = text.split_once('/').unwrap_or((text, "32"));
    Some(Cidr::new(address.parse().ok()?, prefix.parse().ok().filter(|prefix| *prefix <= 32)?))
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    if name.len() <= 253 && name.split('.').all(is_label) {
        Ok(name.to_owned())
    } else {
        Err("write a name in ASCII, like example.com or *.example.com")
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Any if self.ports.is_some() => Ok(()),
            Target::Any => f.write_str("*"),
            Target::Name(name) => f.write_str(name),
            Target::Below(name) => write!(f, "*.{name}"),
            Target::Addresses(Cidr { first, prefix: 32 }) => write!(f, "{first}"),
            Target::Addresses(Cidr { first, prefix }) => write!(f, "{first}/{prefix}"),
        }?;
        match &self.ports {
            Some(ports) if ports.start() == ports.end() => write!(f, ":{}", ports.start()),
            Some(ports) => write!(f, ":{}-{}", ports.start(), ports.end()),
            None => Ok(()),
        }
    }
}

impl TryFrom<String> for Rule {
    type Error = BadRule;

    fn try_from(text: String) -> Result<Self, BadRule> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_prints_as_it_was_written() {
        for text in ["a.com", "*.a.com:443", "10.0.0.0/8:5432", "10.1.2.3", "0.0.0.0/0", ":25", ":1-99", "*"]
        {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), text);
        }
        assert_eq!(" Example.COM. ".parse::<Rule>(), "example.com".parse());
    }

    #[test]
    fn a_bad_rule_is_named() {
        let ports = [":0", "a.com:", "a.com:70000", ":9-1"];
        let targets =
            ["", "a..com", "a.*.com", "*a.com", "a.com/x", "10.0.0.0/33", "10.0.0", "::1", "http://a.com"];
        for text in ports.into_iter().chain(targets) {
            assert!(text.parse::<Rule>().unwrap_err().to_string().starts_with(&format!("{text:?} is not")));
        }
    }
}
