//! The limits of specs.

/// The largest spec file.
pub const MAX_SPEC_BYTES: usize = 16 << 20;
/// The most words, signs, spaces and line ends of a TOML spec, where a string or a comment counts once.
pub const MAX_TOML_TOKENS: usize = 1_000_000;
/// The most memory for the steps that a spec comes to.
pub const MAX_SPEC_STEPS_BYTES: usize = 2 * MAX_SPEC_BYTES;
/// How deep specs can be nested.
pub const MAX_SPEC_DEPTH: usize = 32;
/// The most layers that a spec can come to.
pub const MAX_SPEC_LAYERS: usize = 64;
/// The most entries of any one list in a spec, and the most files.
pub const MAX_SPEC_ENTRIES: usize = 1024;
/// The longest command of a step. Linux takes no argument over 128 KiB.
pub const MAX_STEP_COMMAND_BYTES: usize = 100 << 10;
/// The longest line of a unit file. systemd reads none over 1 MiB.
pub const MAX_UNIT_LINE_BYTES: usize = 100 << 10;
/// How long a step of a build may take, unless it is a set-up command that says otherwise.
pub const STEP_TIMEOUT_SECONDS: u32 = 3600;
