//! The frame round every call and every answer: one byte for the API, four for the message's size, and the message.

use std::io::{Error, ErrorKind, Result};

use bytes::{BufMut, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Says what a call is about, and so which message it holds. The numbers are sent on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PeerApi {
    /// Heartbeats, forwarded submissions and the feed of commits: the messages in `membership.rs`.
    Membership = 1,
    /// A writer asks a reader for records: the messages in `fetch.rs`.
    Fetch = 2,
    /// A Kafka request goes to its group's coordinator: the messages in `groups.rs`.
    Groups = 3,
    /// A reader has a writer submit a `TransactionRequest`, and gets its `SubmissionOutcome`. Both are stored messages.
    Transactions = 4,
    /// A writer asks another to finish a producer's batches: the messages in `handover.rs`.
    Handover = 5,
    /// Two nodes exchange the statuses that they know: the messages in `status.rs`.
    Status = 6,
}

const ALL_APIS: [PeerApi; 6] =
    [PeerApi::Membership, PeerApi::Fetch, PeerApi::Groups, PeerApi::Transactions, PeerApi::Handover, PeerApi::Status];
/// This is above the size of the largest answer to a fetch.
const MAX_MESSAGE_BYTES: usize = 256 << 20;

impl PeerApi {
    /// Whether a call may be sent again after its connection broke. For the other APIs a second answer could differ
    /// from the first, so a call must arrive at most once.
    pub fn is_idempotent(self) -> bool {
        matches!(self, Self::Membership | Self::Fetch | Self::Status)
    }

    /// The bytes that go before a message of `size_bytes`.
    pub fn frame_header(self, size_bytes: usize) -> [u8; 5] {
        let [a, b, c, d] = (size_bytes as u32).to_be_bytes();
        [self as u8, a, b, c, d]
    }
}

/// Reads one call or one answer.
pub async fn read_frame(socket: &mut (impl AsyncRead + Unpin)) -> Result<(PeerApi, Bytes)> {
    let invalid = |why: String| Error::new(ErrorKind::InvalidData, why);
    let mut header = [0; 5];
    socket.read_exact(&mut header).await?;
    let [number, size @ ..] = header;
    let api = ALL_APIS.into_iter().find(|api| *api as u8 == number);
    let api = api.ok_or_else(|| invalid("it sent an unknown kind of message".into()))?;
    let size_bytes = u32::from_be_bytes(size) as usize;
    if size_bytes > MAX_MESSAGE_BYTES {
        return Err(invalid(format!("it announced a message of {size_bytes} bytes")));
    }
    let mut message = Vec::with_capacity(size_bytes);
    while message.len() < size_bytes {
        let missing_bytes = size_bytes - message.len();
        if socket.read_buf(&mut (&mut message).limit(missing_bytes)).await? == 0 {
            return Err(Error::new(ErrorKind::UnexpectedEof, "it left in the middle of a message"));
        }
    }
    Ok((api, message.into()))
}
