//! Length-prefixed frames, as they arrive.

use anyhow::{Context, bail, ensure};
use bytes::{BufMut, Bytes};
use kafka_protocol::messages::ApiKey;
use siltlog_store::Grant;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{Instant, timeout};

use crate::Node;
use crate::stall::{self, EARNEST_BYTES, READ_STALL, TRUSTED_BYTES, unless_stalled};

/// An API key, a version and a correlation id.
pub(super) const MIN_FRAME_BYTES: usize = 8;
/// No other kind of request has a use for more.
const MAX_OTHER_FRAME_BYTES: usize = 16 << 20;
/// Before a login. The longest name and password take a tenth of it.
const MAX_STRANGER_FRAME_BYTES: usize = 16 << 10;

pub(super) struct Frame {
    pub bytes: Bytes,
    /// Held for frames that are too large to read on trust.
    pub memory: Option<Grant>,
}

/// The next frame, or `None` if the client has left or been idle for long. The node's `arriving` is a budget for this
/// alone, so that requests which have arrived never wait behind one that may not.
pub(super) async fn read(socket: &mut (impl AsyncRead + Unpin), node: &Node) -> anyhow::Result<Option<Frame>> {
    let Ok(Ok(size)) = timeout(node.limits.idle, socket.read_i32()).await else { return Ok(None) };
    let (size_bytes, arriving) = (check_size(size, node.limits.request_bytes, "--max-request-size")?, &node.arriving);
    let first_bytes = if size_bytes <= TRUSTED_BYTES { size_bytes } else { EARNEST_BYTES };
    let mut bytes = Vec::with_capacity(first_bytes);
    fill(socket, &mut bytes, first_bytes, None).await?;
    let is_produce = bytes.starts_with(&(ApiKey::Produce as i16).to_be_bytes());
    ensure!(
        is_produce || size_bytes <= MAX_OTHER_FRAME_BYTES,
        "only a Produce request may be over {MAX_OTHER_FRAME_BYTES} bytes"
    );
    let mut memory = None;
    if size_bytes > TRUSTED_BYTES {
        // However large, one frame leaves room for others.
        memory = Some(arriving.take(size_bytes.min(arriving.total_bytes() / 4)).await);
        bytes.reserve_exact(size_bytes - bytes.len());
        fill(socket, &mut bytes, size_bytes, memory.as_ref()).await?;
    }
    Ok(Some(Frame { bytes: bytes.into(), memory }))
}

/// Whether `buffer` begins with a whole frame.
pub(super) fn is_whole(buffer: &[u8]) -> bool {
    buffer.split_first_chunk().is_some_and(|(size, rest)| rest.len() >= u32::from_be_bytes(*size) as usize)
}

pub(super) async fn read_from_stranger(socket: &mut (impl AsyncRead + Unpin)) -> anyhow::Result<Option<Bytes>> {
    let Ok(size) = socket.read_i32().await else { return Ok(None) };
    let size_bytes = check_size(size, MAX_STRANGER_FRAME_BYTES, "limit before a login")?;
    let mut bytes = Vec::with_capacity(size_bytes);
    fill(socket, &mut bytes, size_bytes, None).await.map(|()| Some(bytes.into()))
}

fn check_size(size: i32, max_bytes: usize, limit: &str) -> anyhow::Result<usize> {
    match usize::try_from(size) {
        Ok(size_bytes) if size_bytes <= max_bytes => Ok(size_bytes),
        _ if size >> 16 == 0x1603 => bail!("it began a TLS handshake, and this node has no --tls-cert"),
        _ if matches!(&size.to_be_bytes(), b"GET " | b"POST" | b"HEAD") => {
            bail!("it spoke HTTP, and this is the Kafka port")
        }
        _ => bail!("it announced a request of {size} bytes, and the {limit} is {max_bytes}"),
    }
}

async fn fill(
    socket: &mut (impl AsyncRead + Unpin),
    bytes: &mut Vec<u8>,
    size_bytes: usize,
    memory: Option<&Grant>,
) -> anyhow::Result<()> {
    let began = Instant::now();
    while bytes.len() < size_bytes {
        let due = stall::due(began, bytes.len());
        let left = size_bytes - bytes.len();
        let read = unless_stalled(socket.read_buf(&mut bytes.limit(left)), READ_STALL, due, memory).await;
        ensure!(read.context("it stalled in the middle of a request")?? > 0, "it left in the middle of a request");
    }
    Ok(())
}
