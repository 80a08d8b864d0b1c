//! Who is calling, and what they may do. Every interface of the daemon asks here, so all give the same
//! answers.
//!
//! The [`Authenticator`] turns a secret into a [`Caller`]. A caller that is admitted to a VM gets an
//! [`ActiveGrant`], which tells it when that right ends. [`Access`] gives rights and takes them away.

mod authenticate;
mod caller;
mod changes;
mod grant;
mod issue;
mod owner;
mod permits;
mod ssh_keys;
mod ticket;

pub use authenticate::Authenticator;
pub use caller::{Caller, Credential, Proof, TOKEN_PREFIX, refusal};
pub use changes::{Access, Enforcer};
pub use grant::ActiveGrant;
pub use owner::{Owner, Starter};
pub use permits::{Permit, PermitKind, Permits};
