//! The public keys that the gateway lets in.

use ramet_access::Access;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{AddSshKey, Code, SshKey};
use ramet_protocol::limits::{MAX_SSH_KEY_BYTES, MIN_SSH_RSA_BITS};
use ramet_protocol::text::without_bom;
use ramet_store::Attempt;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{HashAlg, PublicKey};

/// Checks a user's key, and lets it in from now on.
pub async fn add_key(access: &Access, attempt: &Attempt, asked: AddSshKey) -> Result<SshKey> {
    let key = parse(&asked.public_key)?;
    let public_key = key.to_openssh().map_err(Error::bad_request)?;
    access.add_ssh_key(attempt, AddSshKey { public_key, ..asked }, fingerprint(&key)).await
}

pub fn fingerprint(key: &PublicKey) -> String {
    key.fingerprint(HashAlg::Sha256).to_string()
}

/// No error quotes the text, which may be a private key.
fn parse(text: &str) -> Result<PublicKey> {
    let text = without_bom(text).trim();
    let refuse = |why: &str| Err(Error::bad_request(format!("publicKey: {why}")));
    if text.contains("PRIVATE KEY") {
        return refuse("this is a private key; give the .pub file beside it");
    }
    if text.len() > MAX_SSH_KEY_BYTES || text.contains(char::is_control) {
        return refuse(&format!("a key is one line of at most {MAX_SSH_KEY_BYTES} bytes"));
    }
    let Ok(key) = PublicKey::from_openssh(text) else {
        return refuse(
            "expected a line like \"ssh-ed25519 AAAA... comment\", with no options and no certificate",
        );
    };
    match key.key_data() {
        KeyData::Rsa(rsa) if rsa.key_size() < MIN_SSH_RSA_BITS => {
            refuse(&format!("an RSA key needs at least {MIN_SSH_RSA_BITS} bits"))
        }
        KeyData::Ed25519(_) | KeyData::Ecdsa(_) | KeyData::Rsa(_) => Ok(key),
        _ => Err(Error::new(
            Code::UnsupportedOption,
            format!(
                "a key of type {:.64} is not supported; use Ed25519, ECDSA or RSA",
                key.algorithm().as_str()
            ),
        )),
    }
}
