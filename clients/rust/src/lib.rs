//! A blocking client of the daemon's HTTP API, for the CLI, the benchmarks and the tests.
//!
//! - [`Client`] has a typed method for each route that they use. When the daemon refuses a call, the
//!   error holds a [`Failure`](ramet_protocol::api::Failure).
//! - [`Client::begin`] and [`Client::exchange`] send any [`Request`] and return any status. They serve
//!   for bad input, and for other servers on Unix sockets.
//! - [`websocket`] has the streams of commands, terminals and copies.
//!
//! The client's start-up is part of every command's time. So it starts no runtime and no thread, and
//! loads no certificate, unless the URL is `https`.

mod api;
mod client;
mod endpoint;
mod events;
mod http;
mod route;
mod tls;
mod updates;
pub mod websocket;

pub use client::Client;
pub use endpoint::{Endpoint, Remote};
pub use events::{EventFilter, EventStream, StreamedEvent};
pub use http::connection::{Pending, Reply};
pub use http::request::Request;
pub use route::escape;
pub use updates::Updates;
