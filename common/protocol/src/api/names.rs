//! Ids and names. No name looks like an id, so one word can stand for either.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_NAME_BYTES;

const ID_DIGITS: usize = 12;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {fault}")]
pub struct BadName {
    text: String,
    fault: &'static str,
}

/// Defines a string that has passed `$check`, which returns what is wrong with it.
macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = BadName;

            fn try_from(text: String) -> Result<Self, BadName> {
                let check: fn(&str) -> Option<&'static str> = $check;
                match check(&text) {
                    None => Ok(Self(text)),
                    Some(fault) => Err(BadName { text, fault }),
                }
            }
        }

        impl FromStr for $name {
            type Err = BadName;

            fn from_str(text: &str) -> Result<Self, BadName> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

checked_string!(
    /// `vm-` and twelve hexadecimal digits.
    VmId,
    |text| (!is_id(text, "vm-")).then_some("is not the id of a VM")
);
checked_string!(
    /// `snap-` and twelve hexadecimal digits.
    SnapshotId,
    |text| (!is_id(text, "snap-")).then_some("is not the id of a snapshot")
);
checked_string!(
    /// A DNS label in lower case.
    Name,
    fault_of_name
);

impl VmId {
    pub fn from_random(bytes: [u8; ID_DIGITS / 2]) -> Self {
        Self(format!("vm-{}", hex(&bytes)))
    }
}

impl SnapshotId {
    pub fn from_random(bytes: [u8; ID_DIGITS / 2]) -> Self {
        Self(format!("snap-{}", hex(&bytes)))
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_id(text: &str, prefix: &str) -> bool {
    text.strip_prefix(prefix).is_some_and(|digits| {
        digits.len() == ID_DIGITS && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    })
}

fn fault_of_name(text: &str) -> Option<&'static str> {
    let is_label = (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && !text.starts_with('-')
        && !text.ends_with('-');
    if !is_label {
        Some("is not a DNS label: a name has 1 to 63 lower-case letters, digits and inner hyphens")
    } else if is_id(text, "vm-") || is_id(text, "snap-") {
        Some("looks like an id; choose another name")
    } else if text == "snapshots" {
        Some("is taken by the route /v1/vms/snapshots; choose another name")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_dns_label() {
        for text in ["a", "build-7", "7", "vm-1", &"x".repeat(63)] {
            assert!(text.parse::<Name>().is_ok(), "{text}");
        }
        for text in ["", "-a", "a-", "A", "a_b", "a.b", "a b", "../a", "é", &"x".repeat(64)] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_name_cannot_hide_an_id_or_a_route() {
        let vm = VmId::from_random([0xab; 6]);
        let snapshot = SnapshotId::from_random([1; 6]);
        assert_eq!("vm-abababababab".parse(), Ok(vm.clone()));
        for text in [vm.as_str(), snapshot.as_str(), "snapshots"] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }
}
