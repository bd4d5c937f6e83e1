//! Keeps topics as Iceberg tables.
