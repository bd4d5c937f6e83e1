//! The log's state, as a pure state machine. [`decide`] turns submissions into facts, and [`State::apply`] moves the
//! state on by the facts of a commit.
//!
//! Promise: the same commits give the same state on every node, whether it replays them all or starts from a
//! checkpoint. Nothing here does I/O, reads a clock or draws a random number. Stored bytes that cannot be applied give
//! a [`Contradiction`], which says whether they are damaged or were written by a newer version.
//!
//! Each feature has a module, which holds its part of the state, decides its requests and applies its facts. The file
//! of the same name in `proto/` defines their stored form. The remaining modules only dispatch to the features: by a
//! `match` on the kind of request or fact, and through the `Feature` trait for everything else.

// The features.
pub mod access;
pub mod backups;
pub mod claims;
mod cluster;
mod collection;
pub mod erasures;
pub mod groups;
mod idempotency_keys;
mod level;
mod log;
pub mod mirrors;
mod producers;
pub mod schemas;
mod sessions;
pub mod tables;
mod topics;
pub mod transactions;

// What they share.
mod apply;
mod checkpoint;
mod checkpoint_codec;
mod clamp;
mod decide;
mod feature;
mod ids;
mod number;
mod offset;
mod producer_epoch;
mod proto;
mod salvage;
mod state;
mod submission;
#[cfg(test)]
mod tests;

pub use apply::*;
pub use checkpoint::*;
pub use cluster::*;
pub use collection::*;
pub use decide::*;
pub use idempotency_keys::*;
pub use ids::*;
pub use level::*;
pub use log::*;
pub use offset::*;
pub use producer_epoch::*;
pub use producers::*;
pub use salvage::*;
pub use schemas::{SchemaId, SchemaVersion};
pub use sessions::*;
pub use state::*;
pub use submission::*;
pub use topics::*;
