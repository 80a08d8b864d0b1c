//! Finds the line of a field, given its path.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{self, DeserializeSeed};
use serde_path_to_error::Segment;
use toml::de::{DeTable, DeValue};

pub fn line(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

pub fn in_toml(text: &str, path: &[Segment]) -> Option<usize> {
    let root = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    let mut value = &root;
    let mut offset = None;
    for segment in path {
        let found = match (segment, value) {
            (Segment::Map { key }, DeValue::Table(table)) => {
                let entry = table.iter().find(|(name, _)| name.get_ref() == key);
                entry.map(|(name, value)| (name.span(), value))
            }
            (Segment::Seq { index }, DeValue::Array(items)) => {
                items.get(*index).map(|item| (item.span(), item))
            }
            _ => None,
        };
        let Some((span, inner)) = found else { break };
        value = inner.get_ref();
        offset = Some(span.start);
    }
    offset.map(|offset| line(text.as_bytes(), offset))
}

/// serde_json gives a position only in an error, so the walk fails on purpose when it reaches `path`.
pub fn in_json(text: &str, path: &[Segment]) -> Option<usize> {
    Walk(Some(path))
        .deserialize(&mut serde_json::Deserializer::from_str(text))
        .err()
        .map(|error| error.line())
}

/// Fails at a key that is there twice, of which a reader would silently keep the last.
pub fn check_json(text: &str) -> serde_json::Result<()> {
    Walk(None).deserialize(&mut serde_json::Deserializer::from_str(text))
}

/// Walks a JSON value. It holds the rest of the wanted path, or `None` once it has left that path.
#[derive(Clone, Copy)]
struct Walk<'a>(Option<&'a [Segment]>);

impl Walk<'_> {
    fn step(self, is_next: impl Fn(&Segment) -> bool) -> Self {
        Self(self.0.and_then(<[_]>::split_first).filter(|(next, _)| is_next(next)).map(|(_, rest)| rest))
    }

    fn pass<E: de::Error>(self) -> Result<(), E> {
        if self.0.is_some() { Err(E::custom("here")) } else { Ok(()) }
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident($($type:ty)?)),*) => {
        $(fn $method<E: de::Error>(self $(, _: $type)?) -> Result<(), E> {
            self.pass()
        })*
    };
}

impl<'de> de::Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    scalars!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if let Some([]) = self.0 {
            return self.pass();
        }
        let at = |n| self.step(|next| matches!(next, Segment::Seq { index } if *index == n));
        let mut count = 0;
        while items.next_element_seed(at(count))?.is_some() {
            count += 1;
        }
        self.pass()
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        if let Some([]) = self.0 {
            return self.pass();
        }
        let mut seen = BTreeSet::new();
        while let Some(name) = fields.next_key::<String>()? {
            let inner = self.step(|next| matches!(next, Segment::Map { key } if *key == name));
            if let Some([]) = inner.0 {
                return inner.pass();
            }
            if let Some(name) = seen.replace(name) {
                return Err(de::Error::custom(format!("the field `{name}` is there twice")));
            }
            fields.next_value_seed(inner)?;
        }
        self.pass()
    }
}
