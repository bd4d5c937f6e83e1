//! Turns Kafka's error codes into the source's errors.

use std::fmt::Display;

use kafka_protocol::ResponseError as Code;

use crate::SourceError;

/// Fails unless `code` is 0. `action` completes "cannot …".
pub(super) fn check(code: i16, address: &str, action: impl Display) -> Result<(), SourceError> {
    let Some(error) = Code::try_from_code(code) else { return Ok(()) };
    let message = format!("cannot {action} at {address}: {error} (error {code})");
    Err(match error {
        Code::TopicAuthorizationFailed => {
            SourceError::Refused(format!("{message}; the user needs Read and DescribeConfigs on the topic"))
        }
        Code::GroupAuthorizationFailed => {
            SourceError::Refused(format!("{message}; the user needs Describe on the group"))
        }
        Code::UnknownServerError | Code::BrokerNotAvailable => SourceError::Unavailable(message),
        _ if error.is_retriable() => SourceError::Unavailable(message),
        _ => SourceError::Refused(message),
    })
}

/// The error for something that was asked about, and that the response does not mention.
pub(super) fn left_out(address: &str, what: impl Display) -> SourceError {
    SourceError::Unavailable(format!("{address} left {what} out of its answer"))
}
