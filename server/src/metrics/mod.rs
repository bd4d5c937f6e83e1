//! Prometheus metrics. `counters.rs` counts the listeners' traffic and the compactor's passes as they happen, and
//! the other files read all other metrics from the node and its state at each scrape.

mod counters;
mod mirror;
mod registry;
mod scrape;
mod tables;

pub use self::counters::Metrics;
pub(crate) use self::counters::{RecordTotals, Traffic};
pub(crate) use self::scrape::scrape;
