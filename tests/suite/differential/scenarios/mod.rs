//! The scenarios of the differential test. Each follows Kafka's responses, so that most of its requests are valid and
//! the rest are nearly valid.

mod admin;
mod batches;
mod classic;
mod cluster;
mod configs;
mod consumer;
mod log;
mod offsets;
mod scripted;
mod transactions;

pub use self::scripted::SCRIPTED;
use super::harness::Scenario;

/// The scenarios that run once for each seed. A scenario's name is mixed into the seed, so renaming one changes its
/// requests.
pub const SEEDED: &[(&str, Scenario)] = &[
    ("admin", admin::run),
    ("log", log::run),
    ("batches", batches::run),
    ("classic", classic::run),
    ("consumer", consumer::run),
    ("transactions", transactions::run),
];

/// A timeout that never expires during a scenario.
const TIMEOUT_MS: i32 = 600_000;
