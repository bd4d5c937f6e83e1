//! The sequences. Each steers by Kafka's answers, so that most of its requests are valid and the rest nearly so.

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
use super::stage::Scene;

pub const SEEDED: &[(&str, Scene)] = &[
    ("admin", admin::play),
    ("log", log::play),
    ("batches", batches::play),
    ("classic", classic::play),
    ("consumer", consumer::play),
    ("transactions", transactions::play),
];

/// Long enough never to run out.
const PATIENCE_MS: i32 = 600_000;
