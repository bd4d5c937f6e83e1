//! Tests Iceberg tables with the real binary and real query engines.

mod commands;
mod copies;
mod engines;
mod engines_edges;
mod erasure;
mod following;
mod shop;
