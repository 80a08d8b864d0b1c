//! The limits of images and repositories.
