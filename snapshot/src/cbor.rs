//! CBOR with named fields, the encoding of all saved state.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).map_err(|error| Error::Invalid(error.to_string()))?;
    Ok(bytes)
}

pub fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T> {
    let value = ciborium::from_reader(&mut bytes).map_err(|error| {
        Error::Invalid(match error {
            ciborium::de::Error::Semantic(_, reason) => reason,
            _ => "it is not well-formed CBOR".to_owned(),
        })
    })?;
    if bytes.is_empty() { Ok(value) } else { Err(Error::Invalid("it has bytes after its end".to_owned())) }
}
