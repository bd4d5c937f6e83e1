//! Reads requests off a socket. Each is a frame: four bytes of length, and then that many bytes.

use anyhow::{Context, bail, ensure};
use bytes::{BufMut, Bytes};
use kafka_protocol::messages::ApiKey;
use siltlog_store::Grant;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;

use crate::frontend::Frontend;
use crate::receive::RequestReceiver;

/// Every request begins with an API key, a version and a correlation id.
pub(super) const MIN_FRAME_BYTES: usize = 8;
/// The largest request other than Produce. None of them has a use for more.
const MAX_OTHER_FRAME_BYTES: usize = 16 << 20;
/// The largest frame before a login. The longest name and password take a tenth of it.
const MAX_LOGIN_FRAME_BYTES: usize = 16 << 10;

/// One request's bytes, without the length before them.
pub(super) struct Frame {
    pub bytes: Bytes,
    /// A large frame holds this much of the budget for arriving requests. A small one holds none.
    pub memory: Option<Grant>,
}

/// The next frame, or `None` if the client has left or has been idle for too long.
pub(super) async fn read(socket: &mut (impl AsyncRead + Unpin), frontend: &Frontend) -> anyhow::Result<Option<Frame>> {
    let Ok(Ok(size)) = timeout(frontend.limits.idle_timeout, socket.read_i32()).await else { return Ok(None) };
    let size_bytes = check_size(size, frontend.limits.request_bytes, "--max-request-size")?;
    let (mut receiver, mut bytes) = (RequestReceiver::new(&frontend.receive_budget, Some(size_bytes)), Vec::new());
    read_up_to(socket, &mut bytes, size_bytes.min(receiver.capacity_bytes()), &receiver).await?;
    let is_produce = bytes.starts_with(&(ApiKey::Produce as i16).to_be_bytes());
    ensure!(
        is_produce || size_bytes <= MAX_OTHER_FRAME_BYTES,
        "only a Produce request may be over {MAX_OTHER_FRAME_BYTES} bytes"
    );
    if size_bytes > receiver.capacity_bytes() {
        receiver.grow(size_bytes, async {}).await;
        read_up_to(socket, &mut bytes, size_bytes, &receiver).await?;
    }
    Ok(Some(Frame { bytes: bytes.into(), memory: receiver.into_memory() }))
}

/// Whether `buffer` begins with a whole frame.
pub(super) fn has_whole_frame(buffer: &[u8]) -> bool {
    buffer.split_first_chunk().is_some_and(|(size, rest)| rest.len() >= u32::from_be_bytes(*size) as usize)
}

/// As [`read`], for a client that has not logged in yet. Its frames are too small to need memory from the budget.
pub(super) async fn read_before_login(
    socket: &mut (impl AsyncRead + Unpin),
    frontend: &Frontend,
) -> anyhow::Result<Option<Bytes>> {
    let Ok(size) = socket.read_i32().await else { return Ok(None) };
    let size_bytes = check_size(size, MAX_LOGIN_FRAME_BYTES, "limit before a login")?;
    let (receiver, mut bytes) = (RequestReceiver::new(&frontend.receive_budget, Some(size_bytes)), Vec::new());
    read_up_to(socket, &mut bytes, size_bytes, &receiver).await.map(|()| Some(bytes.into()))
}

/// Checks the length that a client has announced. The error says so if the client is speaking another protocol.
fn check_size(size: i32, max_bytes: usize, limit_name: &str) -> anyhow::Result<usize> {
    match usize::try_from(size) {
        Ok(size_bytes) if size_bytes <= max_bytes => Ok(size_bytes),
        _ if size >> 16 == 0x1603 => bail!("it began a TLS handshake, and this node has no --tls-cert"),
        _ if matches!(&size.to_be_bytes(), b"GET " | b"POST" | b"HEAD") => {
            bail!("it spoke HTTP, and this is the Kafka port")
        }
        _ => bail!("it announced a request of {size} bytes, and the {limit_name} is {max_bytes}"),
    }
}

/// Reads until `bytes` has `size_bytes`, and never beyond that.
async fn read_up_to(
    socket: &mut (impl AsyncRead + Unpin),
    bytes: &mut Vec<u8>,
    size_bytes: usize,
    receiver: &RequestReceiver<'_>,
) -> anyhow::Result<()> {
    bytes.reserve_exact(size_bytes - bytes.len());
    while bytes.len() < size_bytes {
        let (received_bytes, missing_bytes) = (bytes.len(), size_bytes - bytes.len());
        let read = receiver.read(received_bytes, socket.read_buf(&mut bytes.limit(missing_bytes))).await;
        ensure!(read.context("it stalled in the middle of a request")?? > 0, "it left in the middle of a request");
    }
    Ok(())
}
