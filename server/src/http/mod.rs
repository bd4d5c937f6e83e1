//! The HTTP server: the API, the schema registry, the Iceberg catalog, the console, metrics and health checks.
//!
//! `listener.rs` accepts connections and builds the router, `connection.rs` serves one connection, and `api/`,
//! `registry/` and `catalog/` have the handlers. `server.rs` has what they all share.

mod api;
mod auth;
mod body;
mod catalog;
mod connection;
mod console;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod history;
mod listener;
mod openapi;
mod origin;
mod problem;
mod record_body;
mod registry;
mod report_cache;
mod response;
mod server;
mod startup;
mod storage_cost;

pub use self::listener::serve;
pub use self::server::HttpOptions;
use self::server::{HttpServer, SMALL_WORK_BYTES, wait_for_capacity, within_sync_timeout};
pub use self::startup::answer_while_waiting;
