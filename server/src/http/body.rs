//! Reads a request's body as text, whether it is gzipped or not, in UTF-8 or UTF-16. Its Content-Type is ignored.

use std::io::Read;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, header};
use encoding_rs::{Encoding, UTF_8};
use flate2::bufread::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::body::Body as _;
use serde::de::DeserializeOwned;
use siltlog_store::Grant;
use tokio::sync::OwnedSemaphorePermit;

use super::problem::{Code, Problem};
use super::server::{HttpServer, MAX_FIRST_GRANTS, SMALL_WORK_BYTES, wait_for_capacity};
use crate::receive::RequestReceiver;

/// A body that has arrived.
pub(super) struct BodyText {
    pub text: String,
    /// This is what limits the text's memory: a grant, or a permit if it was unzipped. Keep it until another budget
    /// covers the text.
    pub reservation: (Option<Grant>, Option<OwnedSemaphorePermit>),
}

/// A body that is one JSON object.
pub(super) struct JsonObject<T>(pub T);

/// The body of a route that takes none. Anything in it is refused, or a client could believe that a `dry_run` there had
/// been obeyed.
pub(super) struct NoBody;

/// This is enough for a search's cursor over the most partitions that a topic can have.
const MAX_OBJECT_BYTES: usize = 2 << 20;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

impl<T: DeserializeOwned> FromRequest<Arc<HttpServer>> for JsonObject<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, server: &Arc<HttpServer>) -> Result<Self, Problem> {
        let (parts, body) = request.into_parts();
        let BodyText { text, .. } = read(server, &parts.headers, body, MAX_OBJECT_BYTES).await?;
        let text = text.trim_start_matches('\u{feff}');
        // Without this check, serde would also fill a struct from an array.
        if !text.trim_ascii_start().starts_with('{') {
            return Err(Code::Malformed.because("the body must be a JSON object, in braces"));
        }
        serde_json::from_str(text).map(Self).map_err(|error| Code::Malformed.because(error))
    }
}

impl FromRequest<Arc<HttpServer>> for NoBody {
    type Rejection = Problem;

    async fn from_request(request: Request, server: &Arc<HttpServer>) -> Result<Self, Problem> {
        let (parts, body) = request.into_parts();
        match read(server, &parts.headers, body, MAX_OBJECT_BYTES).await?.text.trim() {
            "" | "{}" => Ok(Self),
            _ => {
                Err(Code::Malformed
                    .because("this route takes no body; its options go in the query, as in ?dry_run=true"))
            }
        }
    }
}

/// Receives, unzips and decodes a body. `max_bytes` limits its size both as it is sent and once it is unzipped.
pub(super) async fn read(
    server: &HttpServer,
    headers: &HeaderMap,
    body: Body,
    max_bytes: usize,
) -> Result<BodyText, Problem> {
    let max_bytes = max_bytes.min(server.frontend.limits.request_bytes);
    let is_gzip =
        match headers.get(header::CONTENT_ENCODING).map(|name| name.as_bytes().to_ascii_lowercase()).as_deref() {
            None | Some(b"identity") => false,
            Some(b"gzip" | b"x-gzip") => true,
            Some(_) => return Err(Code::UnsupportedEncoding.because("the only Content-Encoding that is read is gzip")),
        };
    let (bytes, memory) = receive(server, body, max_bytes).await?;
    // No JSON begins with gzip's magic bytes, so a .gz file is recognised even without the header.
    if !is_gzip && !bytes.starts_with(&GZIP_MAGIC) {
        return Ok(BodyText {
            text: server.offload_if_large(bytes.len() / 64, || decode(bytes)).await?,
            reservation: (memory, None),
        });
    }
    let permit = wait_for_capacity(server.unzip_permits.clone().acquire_owned()).await?.ok();
    let unzip = move || {
        let mut plain = Vec::new();
        let unzipped = MultiGzDecoder::new(&bytes[..]).take(max_bytes as u64 + 1).read_to_end(&mut plain);
        unzipped.map_err(|error| Code::Malformed.because(format!("the body is not valid gzip: {error}")))?;
        check_size(plain.len(), max_bytes)?;
        drop(memory);
        Ok(BodyText { text: decode(plain)?, reservation: (None, permit) })
    };
    server.offload_if_large(SMALL_WORK_BYTES, unzip).await
}

/// Returns the body's bytes as they were sent, and the memory that they hold of the budget for arriving requests.
async fn receive(server: &HttpServer, mut body: Body, max_bytes: usize) -> Result<(Vec<u8>, Option<Grant>), Problem> {
    let announced = body.size_hint().exact().map(|size| usize::try_from(size).unwrap_or(usize::MAX));
    check_size(announced.unwrap_or(0), max_bytes)?;
    let budget = &server.frontend.receive_budget;
    let (mut receiver, mut bytes, mut _first_grant_permit) =
        (RequestReceiver::new(budget, announced), Vec::new(), None);
    loop {
        let frame = receiver.read(bytes.len(), body.frame()).await;
        let Some(frame) = frame.ok_or_else(|| Code::TooSlow.because("the body stopped coming"))? else {
            return Ok((bytes, receiver.into_memory()));
        };
        let frame = frame.map_err(|error| Code::Malformed.because(format!("the body was cut short: {error}")))?;
        let Ok(data) = frame.into_data() else { continue };
        let size_bytes = bytes.len() + data.len();
        check_size(size_bytes, max_bytes)?;
        if size_bytes > receiver.capacity_bytes() {
            let first_grant_bytes = budget.total_bytes() / 2 / MAX_FIRST_GRANTS;
            let is_first_grant = announced.is_none() && size_bytes <= first_grant_bytes;
            let capacity_bytes = if is_first_grant { first_grant_bytes } else { announced.unwrap_or(max_bytes) };
            let permit = async { if is_first_grant { server.first_grant_permits.acquire().await.ok() } else { None } };
            _first_grant_permit = wait_for_capacity(receiver.grow(capacity_bytes, permit)).await?;
            bytes.reserve_exact(announced.unwrap_or(0).saturating_sub(bytes.len()));
        }
        bytes.extend_from_slice(&data);
    }
}

fn check_size(size_bytes: usize, max_bytes: usize) -> Result<(), Problem> {
    let refusal = || {
        Code::TooLarge
            .because(format!("this route takes {} MiB at most, unzipped", max_bytes as f64 / f64::from(1 << 20)))
    };
    if size_bytes > max_bytes { Err(refusal()) } else { Ok(()) }
}

/// Decodes UTF-8, or UTF-16 with a byte order mark. The mark stays in the text, because an idempotency key's digest
/// covers it. `Encoding::decode` is not used, since it would copy every UTF-8 body, which costs an eighth of the
/// route's CPU time.
pub(super) fn decode(bytes: Vec<u8>) -> Result<String, Problem> {
    let malformed = |why: &str| Code::Malformed.because(format!("the body {why}"));
    match Encoding::for_bom(&bytes).filter(|(encoding, _)| *encoding != UTF_8) {
        Some((utf16, _)) => {
            let text = utf16.decode_without_bom_handling_and_without_replacement(&bytes);
            text.map(String::from).ok_or_else(|| malformed("begins as UTF-16, and is not that throughout"))
        }
        None => String::from_utf8(bytes).map_err(|error| {
            let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
            malformed(&format!("is not UTF-8, on line {line}; bytes that are not text go in value_base64"))
        }),
    }
}

/// The number of the line that has the byte at `position`. Lines are counted from 1.
pub(super) fn line_at(text: &[u8], position: usize) -> usize {
    1 + memchr::memchr_iter(b'\n', &text[..position]).count()
}
