//! What one connection's fetches remember from each to the next.

use kafka_protocol::ResponseError as Code;
use siltlog_reader::ReadError;

use super::codes;
use super::trailing_gaps::TrailingGaps;
use crate::source::FetchSource;

/// The read-ahead, the gaps and the last error that a connection's fetches have left behind.
#[derive(Default)]
pub(super) struct FetchHistory {
    pub source: FetchSource,
    pub trailing_gaps: TrailingGaps,
    /// A client repeats a failing fetch many times a second, and its error is logged only once.
    last_logged: Option<ReadError>,
}

impl FetchHistory {
    /// Returns the error's code. A fetch response has no room for a message, so the log is where a damaged object is
    /// named.
    pub fn report(&mut self, error: ReadError) -> Code {
        let code = codes::of_read(&error);
        let is_server_fault = matches!(error, ReadError::Damaged { .. } | ReadError::Unavailable(_));
        if is_server_fault && self.last_logged.as_ref() != Some(&error) {
            tracing::error!("a fetch failed: {error}");
            self.last_logged = Some(error);
        }
        code
    }
}
