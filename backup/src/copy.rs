//! Copies objects in pieces, within a budget of memory. No object appears at its destination unless each of its blocks
//! has passed its checksum.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use siltlog_guards::Guard;
use siltlog_manifest::chain::keys::block_range;
use siltlog_reader::{Progress, ProgressCallback, ends_in_contents, read_contents};
use siltlog_segment::checksum;
use siltlog_store::{Budget, Grant, Store, StoreError, UPLOADS};

use crate::BackupError;
use crate::references::ReferencedObject;

/// The memory that a copy may use, and who is told of its progress.
#[derive(Clone)]
pub struct CopyOptions {
    pub memory_bytes: usize,
    /// A larger object is copied in pieces of about this size. S3 takes no part under 5 MiB.
    pub piece_bytes: u64,
    pub watcher: Option<Arc<ProgressCallback>>,
}

/// Copies objects out of one store.
pub(crate) struct Copier<'a> {
    from: &'a Store,
    options: &'a CopyOptions,
    memory: Budget,
    /// The folder for the notes of unfinished uploads. It is this copier's own, so that a later one does not overwrite
    /// a note, which would leave that upload's parts in the bucket for good.
    notes: String,
}

/// A range of an object that is read with one request. No block lies partly in it.
struct Piece {
    bytes: Range<u64>,
    /// Each block's range in the object, and its checksum.
    blocks: Vec<(Range<u64>, u32)>,
    has_contents: bool,
}

const PARALLEL_OBJECTS: usize = 32;
const PARALLEL_PIECES: usize = 8;

impl CopyOptions {
    pub fn new(memory_bytes: usize) -> Self {
        Self { memory_bytes, piece_bytes: 8 << 20, watcher: None }
    }

    pub(crate) fn begin(&self, job: &'static str, total_bytes: Option<u64>) {
        self.watcher.iter().for_each(|watcher| watcher(Progress::Began { job, total_bytes }));
    }
}

impl<'a> Copier<'a> {
    pub fn new(from: &'a Store, options: &'a CopyOptions) -> Self {
        Self { from, options, memory: Budget::new(options.memory_bytes / 2), notes: notes_folder(from) }
    }

    /// Copies an object to `key` in `to`, and returns its size.
    pub async fn copy(
        &self,
        referenced: &ReferencedObject,
        (to, key): (&Store, &str),
        class: Option<&'static str>,
    ) -> Result<u64, BackupError> {
        let pieces = self.plan(referenced, self.options.piece_bytes).await?;
        let size_bytes = pieces.last().map_or(0, |piece| piece.bytes.end);
        if let [piece] = &pieces[..] {
            let (bytes, _memory) = self.read_piece(referenced, piece).await?;
            to.upload_copy(key, &[bytes], class).await?;
            return Ok(size_bytes);
        }
        let mut upload = to.begin_upload(&self.notes, key, class).await?;
        let mut reads = in_order(pieces.iter().map(|piece| self.read_piece(referenced, piece)).collect());
        while let Some((bytes, memory)) = reads.try_next().await? {
            upload.send_part(vec![bytes], memory)?;
        }
        upload.finish(Vec::new()).await?;
        Ok(size_bytes)
    }

    /// Reads and checks an object without copying it, and returns its size.
    pub async fn check(&self, referenced: &ReferencedObject) -> Result<u64, BackupError> {
        let pieces = self.plan(referenced, self.options.piece_bytes).await?;
        let reads = in_order(pieces.iter().map(|piece| self.read_piece(referenced, piece)).collect());
        reads.try_fold(0, |sum, (bytes, _)| std::future::ready(Ok(sum + bytes.len() as u64))).await
    }

    /// Reads and checks an object that is small enough to hold.
    pub async fn read_whole(&self, referenced: &ReferencedObject) -> Result<(Bytes, Grant), BackupError> {
        self.read_piece(referenced, &self.plan(referenced, u64::MAX).await?[0]).await
    }

    /// Divides an object into at least one piece. All but the last have at least `piece_bytes`.
    async fn plan(&self, referenced: &ReferencedObject, piece_bytes: u64) -> Result<Vec<Piece>, BackupError> {
        let key = referenced.object.key();
        let size_bytes = self.from.size(&key).await?.ok_or_else(|| BackupError::missing(self.from, &key))?;
        let damaged = |why: String| BackupError::damaged(self.from, &key, why);
        if let Some(sealed) = referenced.sealed().filter(|sealed| sealed.size_bytes != size_bytes) {
            return Err(damaged(format!("it has {size_bytes} bytes, not {}", sealed.size_bytes)));
        }
        let mut blocks = referenced.blocks.clone();
        if referenced.has_contents() {
            let contents = read_contents(self.from, &key, size_bytes).await;
            let contents = contents.map_err(|error| BackupError::of_read(self.from, error))?;
            let first = referenced.first_block();
            let listed = contents.block_table.open(Some((first.segment, &first.location)));
            blocks.extend(listed.map_err(|why| damaged(why.to_string()))?.0);
        }
        let mut blocks = Vec::from_iter(blocks.iter().map(|block| (block_range(block), block.crc32c)));
        blocks.sort_unstable_by_key(|(range, _)| range.start);
        let (mut pieces, mut piece) = (Vec::new(), Piece::starting_at(0));
        for (range, crc32c) in blocks {
            if range.end > size_bytes {
                return Err(damaged("it is cut short".into()));
            }
            if range.start >= piece.bytes.end && range.start - piece.bytes.start >= piece_bytes {
                piece.bytes.end = range.start;
                pieces.push(std::mem::replace(&mut piece, Piece::starting_at(range.start)));
            }
            piece.bytes.end = piece.bytes.end.max(range.end);
            piece.blocks.push((range, crc32c));
        }
        (piece.bytes.end, piece.has_contents) = (size_bytes, referenced.has_contents());
        pieces.push(piece);
        Ok(pieces)
    }

    async fn read_piece(&self, referenced: &ReferencedObject, piece: &Piece) -> Result<(Bytes, Grant), BackupError> {
        let (key, start, size_bytes) =
            (referenced.object.key(), piece.bytes.start, piece.bytes.end - piece.bytes.start);
        let memory = self.memory.take(size_bytes as usize).await;
        let bytes = self.from.get_range(&key, piece.bytes.clone()).await?;
        let bytes = bytes.ok_or_else(|| BackupError::missing(self.from, &key))?;
        if bytes.len() as u64 != size_bytes {
            return Err(BackupError::damaged(self.from, &key, "it is cut short"));
        }
        let fails = |(range, crc32c): &&(Range<u64>, u32)| {
            checksum(&bytes[(range.start - start) as usize..(range.end - start) as usize]) != *crc32c
        };
        if let Some((range, _)) = piece.blocks.iter().find(fails).filter(|_| Guard::ChecksCopies.is_on()) {
            let why = format!("its block at byte {} fails its checksum", range.start);
            return Err(BackupError::damaged(self.from, &key, why));
        }
        if piece.has_contents && !ends_in_contents(&bytes) {
            return Err(BackupError::damaged(self.from, &key, "its table of contents fails its checksum"));
        }
        self.options.watcher.iter().for_each(|watcher| watcher(Progress::Advanced { bytes: size_bytes }));
        Ok((bytes, memory))
    }
}

impl Piece {
    fn starting_at(position: u64) -> Self {
        Self { bytes: position..position, blocks: Vec::new(), has_contents: false }
    }
}

/// Works on several pieces of an object at once. They ask for their memory in order, so none waits for a later one.
fn in_order<F: Future>(reads: Vec<F>) -> impl Stream<Item = F::Output> + Unpin {
    stream::iter(reads).buffered(PARALLEL_PIECES)
}

/// Runs `work` for several objects at once, and gives each outcome with its object's index.
pub(crate) fn for_each_object<F: Future>(
    count: usize,
    work: impl Fn(usize) -> F,
) -> impl Stream<Item = (usize, F::Output)> {
    let numbered = move |at| {
        let working = work(at);
        async move { (at, working.await) }
    };
    stream::iter(0..count).map(numbered).buffer_unordered(PARALLEL_OBJECTS)
}

/// A new folder for the notes of unfinished uploads.
pub(crate) fn notes_folder(store: &Store) -> String {
    format!("{UPLOADS}/{:016x}", store.host().random() as u64)
}

/// Discards the parts of the unfinished uploads of those keys that `is_dead` accepts.
pub(crate) async fn abandon_uploads(store: &Store, is_dead: impl Fn(&str) -> bool) -> Result<(), StoreError> {
    for note in store.list(UPLOADS, "").await? {
        if let [_, copier, key] = note.splitn(3, '/').collect::<Vec<_>>()[..]
            && u64::from_str_radix(copier, 16).is_ok()
            && is_dead(key)
        {
            store.abandon_upload(&format!("{UPLOADS}/{copier}"), key).await?;
        }
    }
    Ok(())
}
