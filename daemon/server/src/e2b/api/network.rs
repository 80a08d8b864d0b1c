//! Where a sandbox may connect, as an egress policy.

use axum::extract::State;
use axum::http::StatusCode;
use ramet_protocol::api::ChangePolicy;
use ramet_protocol::net::{Base, Rule};
use serde::{Deserialize, Serialize};

use super::extract::{Asked, Id};
use crate::e2b::fault::{Fault, Result};
use crate::state::Shared;

pub const EVERYTHING: &str = "0.0.0.0/0";

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Rules {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    /// Left out if absent, so that a request has the hash that it had before this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
}

impl Rules {
    /// In E2B an allow rule wins, and here a deny rule does. The two agree where all is denied, which
    /// is the base `none`, and where there are rules of only one kind.
    pub fn policy(self, allow_internet_access: Option<bool>) -> Result<ChangePolicy> {
        let internet = allow_internet_access.or(self.allow_internet_access);
        let allow = parse("allowOut", &self.allow_out)?;
        let deny = parse("denyOut", &self.deny_out)?;
        if internet == Some(false) || self.deny_out.iter().any(|rule| rule == EVERYTHING) {
            let egress = Some(Base::None);
            return Ok(ChangePolicy { egress, clear_rules: true, allow, ..ChangePolicy::default() });
        }
        if !allow.is_empty() && !deny.is_empty() {
            let message = format!("allowOut with denyOut is supported only where denyOut has {EVERYTHING}");
            return Err(Fault::invalid(message));
        }
        Ok(ChangePolicy { egress: internet.map(|_| Base::Internet), allow, deny, ..ChangePolicy::default() })
    }
}

fn parse(option: &str, rules: &[String]) -> Result<Vec<Rule>> {
    let rules = rules.iter().map(|rule| rule.parse());
    rules.collect::<Result<_, _>>().map_err(|error| Fault::invalid(format!("{option}: {error}")))
}

/// The rules replace those that it had.
pub async fn update(State(server): Shared, id: Id, asked: Asked<Rules>) -> Result<StatusCode> {
    let rules = asked?.0;
    if rules.allow_public_traffic.is_some() {
        return Err(Fault::invalid("allowPublicTraffic is set when a sandbox is created, and cannot change"));
    }
    let change = rules.policy(None)?;
    let change = ChangePolicy { egress: change.egress.or(Some(Base::Internet)), clear_rules: true, ..change };
    let id = server.sandboxes.get(&id?.0)?.vm.id;
    server.engine.change_policy(id.as_str(), change).await?;
    Ok(StatusCode::NO_CONTENT)
}
