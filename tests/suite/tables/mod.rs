//! Tests Iceberg tables with the real binary and real query engines.

mod commands;
mod copies;
mod following;
mod shop;
