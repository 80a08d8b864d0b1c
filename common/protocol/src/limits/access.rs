//! The limits of tokens, and of the API's TCP port.

/// The most identities, and the most tokens that have not expired.
pub const MAX_IDENTITIES: usize = 100_000;
pub const MAX_TOKENS: usize = 100_000;
/// The most VMs that one request for a token names.
pub const MAX_TOKEN_VMS: usize = 1000;
/// The most Linux users in one grant, and the longest name of one.
pub const MAX_GRANT_USERS: usize = 64;
pub const MAX_USER_BYTES: usize = 128;
/// The longest life of a token that expires: ten years.
pub const MAX_TOKEN_SECONDS: u64 = 3650 * 24 * 60 * 60;
/// How many requests and streams one identity has under way, and how many reads and writes of files
/// beside those. More wait.
pub const MAX_TOKEN_REQUESTS: usize = 256;
pub const MAX_TOKEN_FILE_REQUESTS: usize = 8;
/// How many wrong credentials in a minute are refused at once, on all listeners together. Each further
/// refusal is held back. A right credential never waits, so guessing locks nobody out.
pub const MAX_PROMPT_REFUSALS: u32 = 600;
pub const REFUSAL_DELAY_SECONDS: u64 = 2;
/// How many connections the TCP port serves at once, WebSockets apart. The others wait in the backlog.
pub const MAX_API_CONNECTIONS: usize = 4096;
/// How long a connection has for its TLS handshake, and for the head of each request.
pub const API_HANDSHAKE_SECONDS: u64 = 60;
pub const API_IDLE_SECONDS: u64 = 120;
/// The largest head of a request on the TCP port.
pub const MAX_API_HEAD_BYTES: usize = 256 << 10;
/// The longest name of a terminal.
pub const MAX_TERMINAL_NAME_BYTES: usize = 64;
/// How long a revocation waits for a running guest to end the processes that it covers. The daemon then
/// replies, and keeps trying. Ten times this on an emulated host.
pub const REVOCATION_SECONDS: u64 = 5;
/// How long a client's machine may leave TCP's keepalive probes unanswered before it counts as gone.
pub const API_VANISHED_SECONDS: u64 = 180;
/// How long the URL that `ramet ui` prints signs in.
pub const PAGE_TICKET_SECONDS: u64 = 600;
