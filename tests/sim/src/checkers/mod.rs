//! Models of what the log guarantees. Each one panics as soon as it sees a guarantee broken.
//!
//! `seeds.rs` and `docs/testing.md` quote some of the panic messages, so change those in all three places or in none.

pub mod chain;
pub mod collection;
pub mod erasure;
pub mod groups;
pub mod history;
pub mod schemas;
pub mod transactions;
