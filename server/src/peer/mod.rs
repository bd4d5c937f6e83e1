//! Carries the peer protocol (`cluster/src/protocol/`) over TCP and TLS, with one call at a time on each connection.
//!
//! Whoever gets through the handshake has full authority over the log.

mod channel;
pub(crate) mod fetch_relay;
mod listener;
mod tls;

pub use self::channel::PeerChannel;
pub use self::listener::{GroupsHandler, serve};
