//! The daemon's outside: the HTTP API, its adapters, the gateway, and the start of the daemon.
//!
//! A route reads its request, calls the [`ramet_engine::Engine`] or a [`ramet_machine::guest::Guest`], and shapes
//! the reply. It decides nothing about a VM. Each module uses only those in its own row and below:
//!
//! | modules | job |
//! |---|---|
//! | `serve`, [`listen`], [`tls`] | opening the sockets, and putting the daemon together |
//! | `router`, `gateway` | what the API's listeners serve, and the proxy to guests' ports |
//! | `e2b`, `http`, `freestyle` | Ramet's own routes, and what the clients of E2B and Freestyle expect |
//! | `state`, `idempotency`, `requests` | what all requests share |
//!
//! # Locks
//!
//! A task takes the server's locks in this order, and all of them before any of the engine's:
//!
//! 1. An identity's permit, for a request with a token.
//! 2. An `Idempotency-Key`: of a request to Ramet's API, or of a create in E2B's.
//! 3. A sandbox. Only a fork holds several, and nobody else knows their ids yet.
//! 4. A permit to end a sandbox at its timeout.
//! 5. A systemd service of one VM, while it is added.
//!
//! The engine's admission of a verb may come between them, since that never waits.

// The engine's futures nest more deeply than the compiler follows by default.
#![recursion_limit = "256"]

mod e2b;
mod freestyle;
mod gateway;
mod http;
mod idempotency;
pub mod listen;
mod requests;
mod router;
mod serve;
mod state;
#[cfg(test)]
mod tests;
pub mod tls;

pub use self::http::page::ROUTE as PAGE_ROUTE;
pub use serve::{Options, serve};
