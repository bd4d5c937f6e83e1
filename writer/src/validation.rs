//! Validates batches and records against their topic's settings, as Kafka's `LogValidator` does.

use siltlog_metadata::{State, Topic, TopicConfig, TopicRef};
use siltlog_segment::{CheckedBatch, Codec, NO_TIMESTAMP, Record};

use crate::{AppendError, TxnContext};

/// Returns the topic if `batch` may be appended to it, as far as `state` knows. A missing topic or partition is
/// reported in preference to a malformed batch.
pub(crate) fn validate_batch<'a>(
    state: &'a State,
    topic: &TopicRef,
    partition: u32,
    batch: &Result<CheckedBatch, AppendError>,
    txn: Option<TxnContext<'_>>,
    now_ms: i64,
) -> Result<&'a Topic, AppendError> {
    let topic = state.find(topic).ok_or_else(|| AppendError::NoSuchTopic(topic.clone()))?;
    topic.partition(partition).ok_or(AppendError::NoSuchPartition)?;
    if state.is_mirrored(topic.id) {
        return Err(AppendError::Mirrored);
    }
    let batch = batch.as_ref().map_err(Clone::clone)?;
    if let Some(producer_id) = batch.as_sent().transactional_producer_id() {
        let transaction = state.transaction(txn.ok_or(AppendError::NoTransactionalId)?.id);
        transaction
            .filter(|transaction| transaction.has_producer_id(producer_id))
            .ok_or(AppendError::UnknownProducer)?;
    }
    check_size(&topic.config, batch.size_bytes())?;
    let (size_bytes, limit_bytes) = (batch.largest_record_bytes(), topic.config.max_decompressed_record_bytes);
    if size_bytes > limit_bytes && batch.as_sent().codec() != Ok(Codec::None) {
        return Err(AppendError::RecordTooLarge { size_bytes, limit_bytes });
    }
    check_key(&topic.config, batch.first_keyless())?;
    for (timestamp_ms, record) in batch.timestamp_extremes().into_iter().flatten() {
        check_timestamp_of(&topic.config, record, timestamp_ms, now_ms)?;
    }
    Ok(topic)
}

/// Builds an error that lists every record of `batch` with a missing key or an invalid timestamp, since clients send
/// the other records again. Returns `None` if that takes decompressing more than `limit_bytes`.
pub(crate) fn list_invalid_records(
    config: &TopicConfig,
    batch: &CheckedBatch,
    now_ms: i64,
    limit_bytes: usize,
) -> Option<AppendError> {
    let (mut invalid_records, mut timestamp_error) = (Vec::new(), None);
    let check = |index, has_key: bool, timestamp_ms| {
        if config.compacts && !has_key {
            invalid_records.push(index);
        } else if timestamp_ms != NO_TIMESTAMP
            && let Err(error) = check_timestamp(config, timestamp_ms, now_ms)
        {
            invalid_records.push(index);
            timestamp_error.get_or_insert(error);
        }
    };
    batch.visit_records(limit_bytes, check).ok()?;
    Some(match timestamp_error {
        Some(AppendError::InvalidTimestamp { timestamp_ms, setting, limit_ms, .. }) => {
            AppendError::InvalidTimestamp { records: invalid_records, timestamp_ms, setting, limit_ms }
        }
        _ => AppendError::KeyRequired { records: invalid_records },
    })
}

/// Checks a batch's size against the topic's `max.message.bytes`.
pub fn check_size(config: &TopicConfig, size_bytes: usize) -> Result<(), AppendError> {
    let limit_bytes = config.max_batch_bytes;
    if size_bytes > limit_bytes { Err(AppendError::TooLarge { size_bytes, limit_bytes }) } else { Ok(()) }
}

/// Checks the key and the timestamp of a record that is not in a batch yet.
pub fn check_record(config: &TopicConfig, record: &Record<'_>, now_ms: i64) -> Result<(), AppendError> {
    check_key(config, record.key.is_none().then_some(0))?;
    if record.timestamp_ms == NO_TIMESTAMP { Ok(()) } else { check_timestamp(config, record.timestamp_ms, now_ms) }
}

/// `keyless` is the index of a record that has no key, if there is one.
fn check_key(config: &TopicConfig, keyless: Option<i32>) -> Result<(), AppendError> {
    keyless.filter(|_| config.compacts).map_or(Ok(()), |record| Err(AppendError::KeyRequired { records: vec![record] }))
}

fn check_timestamp(config: &TopicConfig, timestamp_ms: i64, now_ms: i64) -> Result<(), AppendError> {
    check_timestamp_of(config, 0, timestamp_ms, now_ms)
}

/// Checks how far a timestamp is from now. `record` is the index that the error names.
fn check_timestamp_of(config: &TopicConfig, record: i32, timestamp_ms: i64, now_ms: i64) -> Result<(), AppendError> {
    let (setting, limit_ms, distance_ms) = if timestamp_ms > now_ms {
        ("message.timestamp.after.max.ms", config.max_future_ms, timestamp_ms.saturating_sub(now_ms))
    } else {
        ("message.timestamp.before.max.ms", config.max_past_ms, now_ms.saturating_sub(timestamp_ms))
    };
    if distance_ms > limit_ms && !config.log_append_time {
        return Err(AppendError::InvalidTimestamp { records: vec![record], timestamp_ms, setting, limit_ms });
    }
    Ok(())
}
