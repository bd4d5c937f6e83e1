//! Answers, within the door's budgets for those that are on their way out.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;
use siltlog_store::{Budget, Grant};

use super::problem::{Code, Problem};
use super::{Door, LIGHT_BYTES};

pub(super) struct Outbox(Budget);

/// Room for an answer. A request that changes something takes it first, since afterwards it cannot be told to come again.
pub(super) struct ResponsePermit(Option<Grant>);

/// Holds its room until the socket has taken the last of it.
struct Lodged {
    bytes: Vec<u8>,
    _memory: Option<Grant>,
}

/// The wait holds memory of another budget, or of none, so it is short.
const PATIENCE: Duration = Duration::from_secs(2);

impl AsRef<[u8]> for Lodged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Outbox {
    pub fn new(total_bytes: usize) -> Self {
        Self(Budget::new(total_bytes))
    }

    pub async fn reserve(&self, size_bytes: usize) -> Result<ResponsePermit, Problem> {
        if size_bytes < LIGHT_BYTES {
            return Ok(ResponsePermit(None));
        }
        // However large, one answer leaves room for others.
        let memory = tokio::time::timeout(PATIENCE, self.0.take(size_bytes.min(self.0.total_bytes() / 4))).await;
        Ok(ResponsePermit(Some(
            memory.map_err(|_| Code::Overloaded.because("too many answers are waiting to be read"))?,
        )))
    }

    pub async fn lodge(&self, bytes: Vec<u8>) -> Result<Bytes, Problem> {
        Ok(self.reserve(bytes.len()).await?.fill(bytes))
    }
}

impl ResponsePermit {
    pub fn fill(self, bytes: Vec<u8>) -> Bytes {
        Bytes::from_owner(Lodged { bytes, _memory: self.0 })
    }
}

impl Door {
    /// For a report of any size.
    pub(super) async fn report(&self, report: impl Serialize + Send + 'static) -> Result<Response, Problem> {
        let bytes = self.work(LIGHT_BYTES, move || to_json(&report)).await;
        Ok(json(vec![self.leaving.lodge(bytes).await?]))
    }
}

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("its maps have strings for keys")
}

/// The pieces together are JSON.
pub(super) fn json(pieces: Vec<Bytes>) -> Response {
    let length = pieces.iter().map(Bytes::len).sum::<usize>().to_string();
    let body = Body::from_stream(futures_util::stream::iter(pieces.into_iter().map(Ok::<_, Infallible>)));
    ([(header::CONTENT_TYPE, "application/json"), (header::CONTENT_LENGTH, &length)], body).into_response()
}
