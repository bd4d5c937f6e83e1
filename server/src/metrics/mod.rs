//! Prometheus metrics. `meters.rs` counts the listeners' traffic and the compactor's passes as they happen, and
//! `scrape.rs` reads all other metrics from the node and its state at each scrape.

mod meters;
mod registry;
mod scrape;

pub use self::meters::Meters;
pub(crate) use self::meters::{RecordTotals, Traffic};
pub(crate) use self::scrape::scrape;
