//! Translates Kafka's protocol, HTTP and the peer protocol into calls on a [`siltlog_node::Node`]. Only this crate has
//! sockets, and it holds no rule of the log.
//!
//! Invariant: whatever bytes a client sends, they cost at most its own connection.

mod acceptor;
pub mod auth;
mod frontend;
pub mod http;
pub mod kafka;
mod limits;
pub mod metrics;
pub mod peer;
mod receive;
mod source;
mod stall;

pub use frontend::Frontend;
pub use limits::Limits;
