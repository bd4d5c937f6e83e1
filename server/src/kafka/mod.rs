//! The Kafka API.
//!
//! `listener.rs` accepts a connection and `connection.rs` serves it. `requests.rs` reads its requests and starts each
//! in its turn. `dispatch.rs` finds a request's row in `apis.rs`, which names its handler in `api/`.

mod api;
mod api_info;
mod apis;
mod brokers;
mod client;
mod codes;
mod connection;
mod context;
mod convert;
mod coordinator;
mod dispatch;
mod fetch_history;
mod forward;
mod frame;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod layout;
#[rustfmt::skip]
mod layouts;
mod listener;
mod login;
mod requests;
mod rights;
mod route;
mod server;
mod socket;
mod stuck_producers;
mod trailing_gaps;

pub use self::brokers::{MAX_LANES, broker_id};
pub use self::dispatch::answer_forwarded;
pub use self::listener::serve;
pub use self::server::KafkaOptions;
