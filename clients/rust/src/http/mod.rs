//! Blocking HTTP/1.1 on hyper. It knows nothing of the daemon's API.
//!
//! hyper needs no runtime, only to be polled. So the calling thread polls it, and sleeps in `poll(2)`
//! on the one socket in between. A request is written whole before any of its reply is read.

pub mod connection;
pub mod request;
mod transport;
