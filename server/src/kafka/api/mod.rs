//! The handlers. Each translates one Kafka request into calls on the node, and the outcome into Kafka's response.

pub(super) mod acls;
pub(super) mod cluster;
pub(super) mod configs;
pub(super) mod fetch;
pub(super) mod find_coordinator;
pub(super) mod groups;
pub(super) mod list_offsets;
pub(super) mod metadata;
pub(super) mod produce;
mod produce_response;
pub(super) mod replicas;
pub(super) mod sasl;
pub(super) mod topics;
pub(super) mod transactions;
pub(super) mod users;
