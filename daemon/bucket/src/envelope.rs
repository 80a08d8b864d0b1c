//! The bytes of an object: a header, then its content compressed and, with a key, encrypted.

use std::fmt;

use ramet_protocol::limits::MIN_BUCKET_KEY_BYTES;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use crate::{Error, Result, random};

pub(crate) const FORMAT: u32 = 1;
const MAGIC: &[u8; 8] = b"RAMET-S3";
/// Magic, format, and a checksum or a salt.
const HEADER_BYTES: usize = MAGIC.len() + 4 + 32;
const LEVEL: i32 = 1;

/// What encrypts a bucket's objects, and hides their content from their names.
#[derive(Clone)]
pub struct Key {
    cipher: [u8; 32],
    names: [u8; 32],
    check: [u8; 32],
}

impl Key {
    /// The secret is not stretched, so it must be random and no password.
    pub fn new(secret: &str) -> Result<Self> {
        let secret = secret.trim_ascii().as_bytes();
        if secret.len() < MIN_BUCKET_KEY_BYTES {
            return Err(Error::Misused(format!(
                "a bucket's key has at least {MIN_BUCKET_KEY_BYTES} bytes; make one with `head -c 32 /dev/urandom | base64`"
            )));
        }
        Ok(Self {
            cipher: blake3::derive_key("ramet bucket 1 cipher", secret),
            names: blake3::derive_key("ramet bucket 1 names", secret),
            check: blake3::derive_key("ramet bucket 1 check", secret),
        })
    }

    /// Tells a wrong key from damage, and says nothing of the key.
    pub(crate) fn check(&self) -> String {
        blake3::Hash::from(self.check).to_string()
    }

    /// Each object has a key of its own, which is why its nonce can be constant.
    fn for_object(&self, salt: &[u8; 32]) -> Result<(LessSafeKey, Nonce)> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, blake3::keyed_hash(&self.cipher, salt).as_bytes());
        Ok((LessSafeKey::new(key.map_err(Error::local)?), Nonce::assume_unique_for_key([0; 12])))
    }
}

/// The name of an object that is addressed by its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ObjectName(ByteArray<32>);

impl ObjectName {
    pub(crate) fn of(key: Option<&Key>, content: &[u8]) -> Self {
        let hash = key.map_or_else(|| blake3::hash(content), |key| blake3::keyed_hash(&key.names, content));
        Self(ByteArray::new(hash.into()))
    }

    pub fn parse(text: &str) -> Option<Self> {
        blake3::Hash::from_hex(text).ok().map(|hash| Self(ByteArray::new(hash.into())))
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        blake3::Hash::from(self.0.into_array()).fmt(f)
    }
}

/// The most that an object takes whose content is within `limit`.
pub(crate) fn wrapped_limit(limit: usize) -> usize {
    HEADER_BYTES + zstd::zstd_safe::compress_bound(limit) + CHACHA20_POLY1305.tag_len()
}

/// The result is tied to `path`, so one object cannot be passed off as another.
pub(crate) fn wrap(key: Option<&Key>, path: &str, content: &[u8]) -> Result<Vec<u8>> {
    let mut body = zstd::bulk::compress(content, LEVEL).map_err(Error::local)?;
    let seal = match key {
        None => checksum(path, &body),
        Some(key) => {
            let salt = random()?;
            let (key, nonce) = key.for_object(&salt)?;
            key.seal_in_place_append_tag(nonce, Aad::from(path), &mut body).map_err(Error::local)?;
            salt
        }
    };
    Ok([&MAGIC[..], &FORMAT.to_le_bytes(), &seal, &body].concat())
}

/// An error says what is wrong with the object.
pub(crate) fn unwrap(
    key: Option<&Key>,
    path: &str,
    bytes: &mut [u8],
    limit: usize,
) -> Result<Vec<u8>, String> {
    let altered = || "is cut or altered".to_owned();
    let (_, rest) =
        bytes.split_first_chunk_mut().filter(|(magic, _)| *magic == MAGIC).ok_or("is not Ramet's")?;
    let (format, rest) = rest.split_first_chunk_mut().ok_or_else(altered)?;
    check_format(u32::from_le_bytes(*format))?;
    let (seal, body) = rest.split_first_chunk_mut().ok_or_else(altered)?;
    let body = match key {
        None if checksum(path, body) == *seal => body,
        None => return Err(altered()),
        Some(key) => {
            let (key, nonce) = key.for_object(seal).map_err(|error| error.to_string())?;
            key.open_in_place(nonce, Aad::from(path), body).map_err(|_| altered())?
        }
    };
    let length = zstd::zstd_safe::get_frame_content_size(body).ok().flatten().ok_or_else(altered)?;
    if length > limit as u64 {
        return Err(format!("holds more than its limit of {limit} bytes"));
    }
    zstd::bulk::decompress(body, length as usize).map_err(|_| altered())
}

pub(crate) fn check_format(format: u32) -> Result<(), String> {
    match format {
        FORMAT => Ok(()),
        _ => Err(format!("has format {format}, and this Ramet reads {FORMAT}; upgrade Ramet")),
    }
}

fn checksum(path: &str, body: &[u8]) -> [u8; 32] {
    blake3::Hasher::new().update(path.as_bytes()).update(&[0]).update(body).finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cut_changed_moved_or_swollen_object_opens() {
        let key = Key::new(&"k".repeat(32)).unwrap();
        let content = b"some content ".repeat(9);
        for key in [None, Some(&key)] {
            let whole = wrap(key, "a", &content).unwrap();
            assert_eq!(unwrap(key, "a", &mut whole.clone(), content.len()).unwrap(), content);
            assert!(unwrap(key, "a", &mut whole.clone(), content.len() - 1).unwrap_err().contains("limit"));
            assert!(unwrap(key, "b", &mut whole.clone(), 1000).is_err());
            for at in 0..whole.len() {
                let mut changed = whole.clone();
                assert!(unwrap(key, "a", &mut changed.clone()[..at], 1000).is_err());
                changed[at] ^= 2;
                let error = unwrap(key, "a", &mut changed, 1000).unwrap_err();
                assert_eq!(error.contains("upgrade Ramet"), (8..12).contains(&at), "{error}");
            }
        }
        assert!(unwrap(Some(&key), "a", &mut wrap(None, "a", &content).unwrap(), 1000).is_err());
    }
}
