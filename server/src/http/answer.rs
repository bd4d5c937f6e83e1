//! Answers, within the door's budget for those that are on their way out.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;
use siltlog_store::Grant;

use super::problem::{Code, Problem};
use super::{Door, LIGHT_BYTES};

/// Holds its room until the socket has taken the last of it.
struct Lodged {
    bytes: Vec<u8>,
    _memory: Grant,
}

/// The wait holds memory of another budget, or of none, so it is short.
const PATIENCE: Duration = Duration::from_secs(2);

impl AsRef<[u8]> for Lodged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Door {
    pub(super) async fn lodge(&self, bytes: Vec<u8>) -> Result<Bytes, Problem> {
        if bytes.len() < LIGHT_BYTES {
            return Ok(bytes.into());
        }
        // However large, one answer leaves room for others.
        let wanted = self.leaving.take(bytes.len().min(self.leaving.total_bytes() / 4));
        let memory = tokio::time::timeout(PATIENCE, wanted).await;
        let memory = memory.map_err(|_| Code::Overloaded.because("too many answers are waiting to be read"))?;
        Ok(Bytes::from_owner(Lodged { bytes, _memory: memory }))
    }

    /// For a request that has changed something, and so must not be told to come again.
    pub(super) fn lodge_at_once(&self, bytes: Vec<u8>) -> Bytes {
        match self.leaving.try_take(bytes.len()).filter(|_| bytes.len() >= LIGHT_BYTES) {
            Some(memory) => Bytes::from_owner(Lodged { bytes, _memory: memory }),
            None => bytes.into(),
        }
    }

    /// For a report of any size.
    pub(super) async fn report(&self, report: impl Serialize + Send + 'static) -> Result<Response, Problem> {
        let bytes = self.work(LIGHT_BYTES, move || to_json(&report)).await;
        Ok(json(vec![self.lodge(bytes).await?]))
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
