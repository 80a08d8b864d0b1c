//! The key by which clients know the gateway. It is made once for each data directory.

use std::{fs, io};

use ramet_base::error::{Context, Error, Result};
use ramet_base::home::{Home, write_private};
use ramet_base::random;
use russh::keys::PrivateKey;
use russh::keys::ssh_key::LineEnding;
use russh::keys::ssh_key::private::Ed25519Keypair;

pub fn load(home: &Home) -> Result<PrivateKey> {
    let path = home.path().join("ssh-host-key");
    let key = match fs::read(&path) {
        Ok(text) => PrivateKey::from_openssh(text).map_err(|error| {
            Error::internal(format!("{error}; remove it to get a new one, of which clients will warn"))
        }),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let key = PrivateKey::from(Ed25519Keypair::from_seed(&random()?));
            let text = key.to_openssh(LineEnding::LF).map_err(Error::internal)?;
            write_private(&path, &text).map(|()| key).map_err(Error::from)
        }
        Err(error) => Err(error.into()),
    };
    key.context(format!("cannot use the SSH host key {}", path.display()))
}
