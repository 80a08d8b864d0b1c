//! The daemon: database, lifecycle and HTTP API.
