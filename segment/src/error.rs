//! The reasons for which a record batch is refused.

/// Why bytes are not an acceptable record batch.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("the record batch is cut short")]
    Truncated,
    #[error("the record batch fails its CRC")]
    BadCrc,
    #[error("the record batch has magic {0}; only message format 2 (Kafka 0.11 and later) is supported")]
    Magic(u8),
    #[error("the record batch names the unknown compression codec {0}")]
    UnknownCodec(u8),
    #[error("the record batch does not decompress: {0}")]
    Decompress(String),
    #[error("the record batch decompresses to more than the limit of {limit_bytes} bytes")]
    TooLarge { limit_bytes: usize },
    #[error("a record has more than the limit of {} headers", crate::MAX_HEADERS)]
    TooManyHeaders,
    #[error("a producer must not mark its batch LogAppendTime")]
    ClaimsLogAppendTime,
    #[error("invalid record batch: {0}")]
    Invalid(&'static str),
}

impl From<std::io::Error> for BatchError {
    fn from(error: std::io::Error) -> Self {
        Self::Decompress(error.to_string())
    }
}

/// The index of every record of a batch that is refused, and the reason for the first.
pub struct RefusedRecords {
    pub records: Vec<i32>,
    pub reason: String,
}
