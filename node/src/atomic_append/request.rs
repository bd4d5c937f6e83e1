//! What a front end brings to an atomic append, and what it gets back.

use std::sync::Arc;

use siltlog_admin::AdminError;
use siltlog_metadata::{FirstOffset, State};
use siltlog_segment::Record;
use siltlog_store::Grant;
use siltlog_writer::AppendError;
use tokio::time::Instant;

use super::key::RequestKey;

/// A request to store records in one topic, all of them or none.
pub struct AppendRequest<R> {
    pub topic: String,
    /// If this is set, only the topic with this id may take the records, and no topic is created.
    pub topic_id: Option<String>,
    /// Whether a missing topic may be created.
    pub auto_create: bool,
    pub records: R,
    pub key: Option<RequestKey>,
    /// When this node began to read the request. Any pause of this node after that counts against the life of its key.
    pub arrived_ms: i64,
    /// When the request stops waiting for the store.
    pub deadline: Instant,
}

/// A request's records, in whatever form the client sent them. They may be read several times.
pub trait RecordSource: Send + Sync + 'static {
    type Error: From<AppendRequestError> + Send + 'static;

    /// Shows `visit` each record in order, with its partition if the client has chosen one. A record without a
    /// timestamp gets `now_ms`.
    fn for_each(
        &self,
        now_ms: i64,
        visit: impl FnMut(Option<u32>, &Record<'_>) -> Result<(), AppendRequestError>,
    ) -> Result<(), Self::Error>;

    /// Whether an error of [`Self::for_each`] would be the same for any topic.
    fn is_malformed(error: &Self::Error) -> bool;
}

/// The limits and the rights of the client that has sent a request. `E` is the front end's error.
#[expect(async_fn_in_trait, reason = "callers know the concrete type, and so whether its futures are Send")]
pub trait AppendClient<E> {
    /// Holds the memory for the response.
    type ResponsePermit;

    /// Runs work that reads all of the records, where it holds up no other request.
    async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T;

    /// A state that holds everything committed before this call.
    async fn head(&self) -> Result<Arc<State>, E>;

    /// Takes the request's memory from the writer's budget.
    async fn take_memory(&mut self) -> Result<Grant, E>;

    /// Reserves the memory for the response. This is called before the records are stored, since afterwards the client
    /// cannot be told to try again.
    async fn reserve_response(&self, record_count: usize) -> Result<Self::ResponsePermit, E>;

    /// Fails unless the client may write to the topic.
    async fn check_write(&self, topic: &str) -> Result<(), E>;

    /// Fails unless the client may create the topic.
    async fn check_create(&self, topic: &str) -> Result<(), E>;
}

/// Where a request's records are in the log.
pub struct StoredRecords<P> {
    /// The partition of each record, in the request's order.
    pub partitions: Vec<u32>,
    /// Where the records begin in each partition. From there they lie one after another.
    pub first_offsets: Vec<FirstOffset>,
    /// The size of the batches that were stored, or `None` if an earlier request with the same key stored them.
    pub stored_bytes: Option<usize>,
    pub response_permit: P,
}

/// Why an atomic append failed. The request stored nothing, unless the error is [`AppendError::OutcomeUnknown`].
#[derive(Debug)]
pub enum AppendRequestError {
    NoSuchTopic(String),
    /// The topic that now has the name is not the one whose id the client gave.
    WrongTopicId {
        topic: String,
        id: String,
    },
    /// A record names a partition that the topic does not have.
    NoSuchPartition {
        partition: u32,
        partition_count: u32,
    },
    /// The idempotency key has been used in this topic with another body.
    KeyReused,
    /// The topic was deleted again each time that it was found.
    TopicKeepsChanging,
    /// The deadline passed before the records could be submitted.
    TimedOut,
    CreateTopic(AdminError),
    Append(AppendError),
}

impl From<AppendError> for AppendRequestError {
    fn from(error: AppendError) -> Self {
        Self::Append(error)
    }
}
