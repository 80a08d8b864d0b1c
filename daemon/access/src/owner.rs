//! Who started a command, as far as that can be revoked.

use std::fmt;
use std::sync::Arc;

use ramet_base::error::Result;
use ramet_protocol::limits::MAX_USER_BYTES;

use crate::changes::Access;

/// The guest keeps it, as text, with the command's processes, so it goes into every copy of that guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    /// The id of a token or an SSH key.
    credential: String,
    /// These two ids are empty for an SSH key of the operator.
    identity: String,
    grant: String,
    user: String,
}

/// A caller whose commands get an [`Owner`].
#[derive(Clone)]
pub struct Starter {
    access: Arc<Access>,
    /// Each command has its own user.
    owner: Arc<Owner>,
}

impl Starter {
    pub(crate) fn new(access: &Arc<Access>, credential: &str, identity: &str, grant: &str) -> Self {
        let owner = Owner {
            credential: credential.into(),
            identity: identity.into(),
            grant: grant.into(),
            user: String::new(),
        };
        Self { access: access.clone(), owner: Arc::new(owner) }
    }

    pub fn with_operators_key(access: &Arc<Access>, id: &str) -> Self {
        Self::new(access, id, "", "")
    }

    pub fn owner_as(&self, user: Option<&str>) -> Owner {
        // A name that is too long for any grant is stored as the empty name, which no grant has either.
        let user = Some(user.unwrap_or("root")).filter(|user| user.len() <= MAX_USER_BYTES);
        Owner { user: user.unwrap_or_default().into(), ..Owner::clone(&self.owner) }
    }

    /// Call it once a command has started. A revocation that came while the command was on its way to the
    /// guest has missed it, so this announces the change again.
    pub fn check_again(&self, owner: &Owner) {
        if owner.is_revoked(&self.access).unwrap_or(true) {
            self.access.announce_change();
        }
    }
}

impl Owner {
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.splitn(4, ' ').map(String::from);
        Some(Self {
            credential: words.next()?,
            identity: words.next()?,
            grant: words.next()?,
            user: words.next()?,
        })
    }

    /// Only a recorded revocation counts. An id that is merely unknown has expired, went with its VM, or is
    /// another daemon's.
    pub fn is_revoked(&self, access: &Access) -> Result<bool> {
        if access.database.is_any_revoked([&self.credential, &self.identity, &self.grant])? {
            return Ok(true);
        }
        let allowed =
            access.database.grant_by_id(&self.identity, &self.grant)?.and_then(|grant| grant.allowed_users);
        Ok(allowed.is_some_and(|users| !users.contains(&self.user)))
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} {}", self.credential, self.identity, self.grant, self.user)
    }
}
