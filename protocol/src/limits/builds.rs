//! The limits of builds and secrets.
