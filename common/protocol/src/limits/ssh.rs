//! The limits of the SSH gateway.

/// Connections at once. More wait in the backlog.
pub const MAX_SSH_CONNECTIONS: usize = 1024;
/// How long a connection has to authenticate.
pub const SSH_LOGIN_SECONDS: u64 = 60;
/// Refused attempts in one connection. A client's opening question and each key that it offers count.
pub const MAX_SSH_LOGIN_ATTEMPTS: usize = 12;
/// Sessions, forwarded connections and listeners at once: of one identity, or of one of the operator's connections.
pub const MAX_SSH_CHANNELS: usize = 256;
/// The same in a connection's whole life: the library keeps a note of each one that the gateway closed.
pub const MAX_SSH_CHANNELS_EVER: usize = 100_000;
/// How much input the daemon holds for a channel that the guest does not read.
pub const SSH_WINDOW_BYTES: u32 = 1 << 20;
/// The text of all of one session's requests: its command, variables and the like.
pub const MAX_SSH_REQUEST_BYTES: usize = 512 << 10;
/// How long a client may leave the gateway's questions unanswered, or its output unread.
pub const SSH_SILENCE_SECONDS: u64 = 300;
/// Public keys, of the operator and all identities together.
pub const MAX_SSH_KEYS: usize = 10_000;
/// The line of one public key, with its comment.
pub const MAX_SSH_KEY_BYTES: usize = 4096;
pub const MIN_SSH_RSA_BITS: u32 = 2048;
/// How long a guest tries each address of a forwarded connection.
pub const SSH_DIAL_SECONDS: u64 = 20;
/// One SFTP request or reply, as in OpenSSH.
pub const MAX_SFTP_PACKET_BYTES: usize = 256 << 10;
/// Open files and directories of one SFTP session.
pub const MAX_SFTP_HANDLES: usize = 512;
