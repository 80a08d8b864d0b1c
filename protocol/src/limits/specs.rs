//! The limits of specs.
