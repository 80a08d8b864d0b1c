//! Sealed layers of memory and disk, and the folders that store them.
