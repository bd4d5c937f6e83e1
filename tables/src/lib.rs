//! Keeps topics as Iceberg tables.

mod error;
pub mod iceberg;
pub mod storage;

pub use error::TableError;
pub use storage::{StoredMetadata, TableStore, TableVersion, store_url};
