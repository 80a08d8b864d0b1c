//! The process that runs one VM, and its launcher.
