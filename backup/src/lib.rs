//! Backs a store up while it runs, and makes a new store from a backup.
//!
//! A backup is not a store. It has **points**, each of which is a state and copies of the objects that the state refers
//! to. Points share their copies. The newest of a series of numbered **catalogs** lists the points that are kept.
//!
//! Invariant: every point of the newest catalog is whole, at every moment. A run writes its copies, commits the next
//! catalog with put-if-absent, and only then deletes what no later catalog can refer to (`sweep.rs`). So it may be
//! killed at any instant, or run twice at once.

mod catalog;
mod check;
mod copy;
mod erase;
mod error;
mod keep;
mod keys;
mod marker;
mod pin;
mod point;
mod put_back;
mod references;
mod restore;
mod run;
mod sweep;
#[cfg(test)]
mod tests;

pub use catalog::{Catalog, Point};
pub use check::{CheckReport, DamagedCopy};
pub use copy::CopyOptions;
pub use error::BackupError;
pub use keep::KeepPolicy;
pub use keys::CopyKey;
pub use point::{PointContents, StoredCopy};
pub use restore::{RestoreMode, RestoreReport};
pub use run::{BackupOptions, BackupReport, BackupRun};
use siltlog_store::Store;

/// The backup at one location. It keeps no state of its own.
#[derive(Clone)]
pub struct Backup {
    store: Store,
}

impl Backup {
    pub fn new(store: Store) -> Self {
        Self { store }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }
}
