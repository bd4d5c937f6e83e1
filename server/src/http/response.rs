//! Builds JSON responses, and counts them against a memory budget until their clients have read them.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;
use siltlog_store::{Budget, Grant};

use super::problem::{Code, Problem};

/// A memory budget for responses that their clients have not read yet.
pub(super) struct ResponseBudget(Budget);

/// Memory that is reserved for one response. A request that changes something reserves it first, because once the
/// change is made the client cannot be told to try again.
pub(super) struct ResponsePermit(Option<Grant>);

/// A response's bytes, which hold their share of the budget until the socket has taken the last of them.
struct BudgetedBytes {
    bytes: Vec<u8>,
    _memory: Option<Grant>,
}

/// A response that is smaller than this takes nothing from the budget.
const SMALL_RESPONSE_BYTES: usize = 64 << 10;
/// How long a response waits for the budget. It is short, because a waiting response holds memory of another budget, or
/// of none.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(2);

impl AsRef<[u8]> for BudgetedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl ResponseBudget {
    pub fn new(total_bytes: usize) -> Self {
        Self(Budget::new(total_bytes))
    }

    /// Waits for room for a response of `size_bytes`, and fails as overloaded if none comes soon. A small response
    /// needs no room.
    pub async fn reserve(&self, size_bytes: usize) -> Result<ResponsePermit, Problem> {
        if size_bytes < SMALL_RESPONSE_BYTES {
            return Ok(ResponsePermit(None));
        }
        // A response takes at most a quarter of the budget however large it is, which leaves room for others.
        let memory = tokio::time::timeout(RESERVE_TIMEOUT, self.0.take(size_bytes.min(self.0.total_bytes() / 4))).await;
        Ok(ResponsePermit(Some(
            memory.map_err(|_| Code::Overloaded.because("too many answers are waiting to be read"))?,
        )))
    }

    /// Waits for room for `bytes`, which then count against the budget until they are dropped.
    pub async fn admit(&self, bytes: Vec<u8>) -> Result<Bytes, Problem> {
        Ok(self.reserve(bytes.len()).await?.fill(bytes))
    }
}

impl ResponsePermit {
    /// Attaches the reserved memory to `bytes`, so that it is released when they are dropped.
    pub fn fill(self, bytes: Vec<u8>) -> Bytes {
        Bytes::from_owner(BudgetedBytes { bytes, _memory: self.0 })
    }
}

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("its maps have strings for keys")
}

/// A response whose body is `pieces`, which together are JSON.
pub(super) fn json(pieces: Vec<Bytes>) -> Response {
    let length = pieces.iter().map(Bytes::len).sum::<usize>().to_string();
    let body = Body::from_stream(futures_util::stream::iter(pieces.into_iter().map(Ok::<_, Infallible>)));
    ([(header::CONTENT_TYPE, "application/json"), (header::CONTENT_LENGTH, &length)], body).into_response()
}
