//! The tests that need the image `debian`.

mod debian;
mod node;
mod services;
