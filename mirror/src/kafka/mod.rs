//! A client of any Kafka from 2.1 on, which does only what a mirror needs, and hands on record batches as they came.
//! Invariant: it only reads. No request of its creates a topic, joins a group or commits an offset.

mod brokers;
mod codes;
mod config;
mod connection;
mod fetch;
mod groups;
mod jaas;
mod keystore;
mod offsets;
mod pkcs12;
mod sasl;
mod source;
#[cfg(test)]
mod tests;
mod tls;
mod topology;

pub use self::config::ClientConfig;
pub use self::source::KafkaSource;
