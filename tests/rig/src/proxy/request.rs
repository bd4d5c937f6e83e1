//! What the proxy remembers of a request.

use hyper::Method;
use hyper::header::{CONTENT_LENGTH, HeaderMap, IF_NONE_MATCH};
use hyper::http::request::Parts;

use super::Fault;
use crate::minio::{BUCKET, PREFIX};

/// One request that has passed through the proxy.
#[derive(Clone, Debug)]
pub struct Request {
    pub kind: RequestKind,
    /// The key relative to the store, as in `segments/…`. It is empty for a listing or a bulk delete.
    pub key: String,
    /// The query string as it was sent, without the `?`.
    pub query: String,
    /// The `Range` header without its unit, as in `0-4095`.
    pub range: Option<String>,
    pub if_none_match: bool,
    /// The `x-amz-storage-class` header. Of a multipart upload's requests only the first carries it.
    pub storage_class: Option<String>,
    pub multipart: Option<MultipartStep>,
    /// The response's status, or `None` if the connection was closed instead.
    pub status: Option<u16>,
    /// The size of a PUT's body, or of the response to a GET or a listing.
    pub bytes: u64,
    pub fault: Option<Fault>,
}

/// The method, as S3 bills it. Every step of a multipart upload is a PUT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    Put,
    Get,
    Head,
    List,
    Delete,
}

impl RequestKind {
    pub const ALL: [Self; 5] = [Self::Put, Self::Get, Self::Head, Self::List, Self::Delete];
}

/// A step of a multipart upload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MultipartStep {
    Begin,
    Part,
    Complete,
    Abort,
}

impl Request {
    /// Describes a request from its head. The caller fills in the fault and the response.
    pub(super) fn from_head(head: &Parts) -> Self {
        let has =
            |name| head.uri.query().is_some_and(|q| q.split('&').any(|pair| pair.split('=').next() == Some(name)));
        let multipart = match head.method {
            Method::POST if has("uploads") => Some(MultipartStep::Begin),
            Method::PUT if has("partNumber") => Some(MultipartStep::Part),
            Method::POST if has("uploadId") => Some(MultipartStep::Complete),
            Method::DELETE if has("uploadId") => Some(MultipartStep::Abort),
            _ => None,
        };
        let kind = match head.method {
            _ if multipart.is_some() => RequestKind::Put,
            Method::GET if has("list-type") => RequestKind::List,
            Method::GET => RequestKind::Get,
            Method::HEAD => RequestKind::Head,
            Method::DELETE => RequestKind::Delete,
            Method::POST if has("delete") => RequestKind::Delete,
            _ => RequestKind::Put,
        };
        let header = |name: &str| head.headers.get(name)?.to_str().ok();
        let range = header("range").and_then(|range| range.strip_prefix("bytes="));
        Self {
            kind,
            key: head.uri.path().strip_prefix(&format!("/{BUCKET}/{PREFIX}/")).unwrap_or_default().to_owned(),
            query: head.uri.query().unwrap_or_default().to_owned(),
            range: range.map(str::to_owned),
            if_none_match: head.headers.contains_key(IF_NONE_MATCH),
            storage_class: header("x-amz-storage-class").map(str::to_owned),
            multipart,
            status: None,
            bytes: if kind == RequestKind::Put { content_length(&head.headers) } else { 0 },
            fault: None,
        }
    }
}

pub(super) fn content_length(headers: &HeaderMap) -> u64 {
    headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok()).unwrap_or(0)
}

/// A number of requests, and the sum of their [`Request::bytes`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestTotals {
    pub requests: u64,
    pub bytes: u64,
}

impl<'a> FromIterator<&'a Request> for RequestTotals {
    fn from_iter<I: IntoIterator<Item = &'a Request>>(requests: I) -> Self {
        let add = |sum: Self, request: &Request| Self { requests: sum.requests + 1, bytes: sum.bytes + request.bytes };
        requests.into_iter().fold(Self::default(), add)
    }
}
