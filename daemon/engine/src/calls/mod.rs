//! What programs in a guest ask of the daemon.

mod budget;
mod context;
mod dispatch;
mod progress;
mod serve;
mod waits;

pub use serve::serve;
