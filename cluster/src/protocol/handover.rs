//! The messages with which a partition's new writer asks the old one to finish a producer's earlier batches.

use prost::Message;

/// Names one producer's use of one partition, in the same way on every node.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct ProducerPartition {
    /// A hash of the producer and the topic.
    #[prost(fixed64, tag = "1")]
    pub producer_topic: u64,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
}

/// Asks a writer to answer once it has finished the batches that it has received for these partitions.
#[derive(Clone, PartialEq, Message)]
pub struct HandoverRequest {
    #[prost(message, repeated, tag = "1")]
    pub keys: Vec<ProducerPartition>,
    /// A connection that closed longer ago than this did so before the waiting batches reached the new writer.
    #[prost(uint32, tag = "2")]
    pub age_ms: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct HandoverResponse {
    /// The old writer has closed a connection without storing such batches, so their client will send them again.
    #[prost(bool, tag = "1")]
    pub must_resend: bool,
}
