//! The limits of the HTTP API.
