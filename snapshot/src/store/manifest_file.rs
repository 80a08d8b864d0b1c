//! The bytes of a manifest: magic, format version, checksum, CBOR.

use crate::{Error, Manifest, Result, cbor};

const MAGIC: &[u8; 8] = b"RAMET-VM";
pub const VERSION: u32 = 1;
const HEADER_BYTES: usize = MAGIC.len() + 4 + 32;
/// Room for over twenty million extents.
pub const MAX_BYTES: u64 = 256 << 20;

pub fn encode(manifest: &Manifest) -> Result<Vec<u8>> {
    let body = cbor::encode(manifest)?;
    if (HEADER_BYTES + body.len()) as u64 > MAX_BYTES {
        return Err(Error::Invalid("the VM's disk is in too many pieces for a manifest".to_owned()));
    }
    Ok(with_header(&body))
}

pub fn with_header(body: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), blake3::hash(body).as_bytes(), body].concat()
}

pub fn decode(bytes: &[u8]) -> Result<Manifest> {
    let damaged = || Error::Invalid("its manifest is cut or altered".to_owned());
    let rest =
        bytes.strip_prefix(MAGIC).ok_or_else(|| Error::Invalid("its manifest is not Ramet's".to_owned()))?;
    let (version, rest) = rest.split_first_chunk().ok_or_else(damaged)?;
    let version = u32::from_le_bytes(*version);
    if version != VERSION {
        return Err(Error::Invalid(format!(
            "it has format {version}, and this Ramet reads {VERSION}; upgrade Ramet"
        )));
    }
    match rest.split_first_chunk::<32>() {
        Some((checksum, body)) if blake3::hash(body) == *checksum => cbor::decode(body),
        _ => Err(damaged()),
    }
}
