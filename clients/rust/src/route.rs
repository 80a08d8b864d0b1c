//! Building routes from text that a user chose.

use std::fmt::Display;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// Percent-encodes text as one segment of a path, or one value in a query.
pub fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    match text {
        // Unescaped, a VM of this name would be taken for the route /v1/vms/snapshots.
        "snapshots" => "%73napshots".to_owned(),
        _ => utf8_percent_encode(text, RESERVED).to_string(),
    }
}

/// A route of the VM with this id or name. `rest` is empty or starts with a slash.
pub fn of_vm(vm: &str, rest: &str) -> String {
    format!("/v1/vms/{}{rest}", escape(vm))
}

/// A route of the snapshot with this id or name. `rest` is empty or starts with a slash.
pub fn of_snapshot(snapshot: &str, rest: &str) -> String {
    format!("/v1/vms/snapshots/{}{rest}", escape(snapshot))
}

/// A query string, which prints with its `?` unless it is empty.
#[derive(Default)]
pub struct Query(String);

impl Query {
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        let separator = if self.0.is_empty() { '?' } else { '&' };
        self.0 += &format!("{separator}{name}={}", escape(&value.to_string()));
        self
    }

    /// Adds the parameter once for each value, so not at all for `None`.
    pub fn with_each(self, name: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        values.into_iter().fold(self, |query, value| query.with(name, value))
    }

    /// Adds `name=true` if the flag is set.
    pub fn with_flag(self, name: &str, is_set: bool) -> Self {
        self.with_each(name, is_set.then_some(true))
    }

    pub fn with_labels(self, labels: &[(String, String)]) -> Self {
        self.with_each("label", labels.iter().map(|(key, value)| format!("{key}={value}")))
    }
}

impl Display for Query {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_text_cannot_change_the_route() {
        assert_eq!(escape("a-1/../b?c %\r\n"), "a-1%2F%2E%2E%2Fb%3Fc%20%25%0D%0A");
    }

    #[test]
    fn a_query_has_only_the_parameters_that_are_given() {
        assert_eq!(Query::default().with_flag("all", false).to_string(), "");
        let query = Query::default().with_labels(&[("a".into(), "b&c".into())]).with_flag("all", true);
        assert_eq!(query.to_string(), "?label=a%3Db%26c&all=true");
    }
}
