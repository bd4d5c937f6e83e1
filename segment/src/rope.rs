//! A byte sequence that is built from shared buffers without copying the large ones.

use bytes::{Bytes, BytesMut};

/// Bytes in pieces, ready for a vectored write. Large pieces are shared; small ones are copied together, since a
/// system call for each would cost more than the copy.
#[derive(Debug, Default, Clone)]
pub struct Rope {
    pieces: Vec<Bytes>,
    /// The total size of `pieces`, in bytes.
    pieces_len: usize,
    /// The small pieces that have been copied together since the last of `pieces`.
    tail: BytesMut,
}

/// A piece of at least this size is shared and not copied.
const MIN_SHARED_BYTES: usize = 32 << 10;
const TAIL_BYTES: usize = 256 << 10;

impl Rope {
    pub fn len(&self) -> usize {
        self.pieces_len + self.tail.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn push(&mut self, piece: Bytes) {
        if piece.len() < MIN_SHARED_BYTES {
            self.push_slice(&piece);
        } else {
            self.flush_tail();
            self.pieces_len += piece.len();
            self.pieces.push(piece);
        }
    }

    pub fn push_slice(&mut self, bytes: &[u8]) {
        // Growing a long tail would copy all of it again.
        if self.tail.len() >= MIN_SHARED_BYTES && self.tail.capacity() - self.tail.len() < bytes.len() {
            self.flush_tail();
            self.tail = BytesMut::with_capacity(TAIL_BYTES);
        }
        self.tail.extend_from_slice(bytes);
    }

    pub fn append(&mut self, other: Rope) {
        other.into_pieces().into_iter().for_each(|piece| self.push(piece));
    }

    pub fn into_pieces(mut self) -> Vec<Bytes> {
        self.flush_tail();
        self.pieces
    }

    /// Copies the pieces into one buffer of exactly their size.
    pub fn to_bytes(&self) -> Bytes {
        let mut all = Vec::with_capacity(self.len());
        self.slices().for_each(|slice| all.extend_from_slice(slice));
        all.into()
    }

    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.pieces.iter().map(|piece| &piece[..]).chain([&self.tail[..]])
    }

    /// Turns the tail into a piece.
    fn flush_tail(&mut self) {
        if !self.tail.is_empty() {
            self.pieces_len += self.tail.len();
            self.pieces.push(self.tail.split().freeze());
        }
    }
}
