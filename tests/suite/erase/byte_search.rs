//! Searches files for bytes, through every kind of compression and encoding that Siltlog or a producer applies.
//!
//! It uses no index and no state, and looks for a compressed piece at every position. So it also finds dead bytes, and
//! objects that nothing refers to.

use std::io::Read;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use memchr::memmem;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use siltlog_segment::{Batch, BatchDecompressor, Codec, MAX_DECOMPRESSED_BYTES};

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// A repacked block begins with its version, its method and a checksum, which its zstd frame follows.
const REPACKED_PREFIX_BYTES: usize = 6;
const MAX_BLOCK_BYTES: usize = 16 << 20;
const BATCH_MAGIC_POSITION: usize = 16;
const AVRO_SYNC_BYTES: usize = 16;

/// The files at any depth of `directory` that hold `needle` in any form.
pub fn files_with(directory: &Path, needle: impl AsRef<[u8]>) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(files_with(&path, needle.as_ref()));
            continue;
        }
        match std::fs::read(&path) {
            Ok(bytes) => found.extend(holds(&bytes.into(), needle.as_ref()).then_some(path)),
            // A running node may have deleted it.
            Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::NotFound, "{}", path.display()),
        }
    }
    found
}

fn holds(bytes: &Bytes, needle: &[u8]) -> bool {
    let decoders = [zstd_frames, compressed_batches, parquet_values, avro_blocks];
    memmem::find(bytes, needle).is_some()
        || decoders.iter().flat_map(|decode| decode(bytes)).any(|inner| holds(&inner.into(), needle))
}

/// The contents of each zstd frame, and the batches of each frame that is a repacked block.
fn zstd_frames(bytes: &Bytes) -> Vec<Vec<u8>> {
    let mut decoded = Vec::new();
    for start in memmem::find_iter(bytes, &ZSTD_MAGIC) {
        let Ok(size_bytes) = zstd::zstd_safe::find_frame_compressed_size(&bytes[start..]) else { continue };
        decoded.extend(zstd::decode_all(&bytes[start..start + size_bytes]));
        let packed = start.checked_sub(REPACKED_PREFIX_BYTES).map(|from| &bytes[from..start + size_bytes]);
        decoded.extend(packed.and_then(|packed| siltlog_repack::unpack_within(packed, MAX_BLOCK_BYTES).ok()));
    }
    decoded
}

/// Each batch that its producer has compressed.
fn compressed_batches(bytes: &Bytes) -> Vec<Vec<u8>> {
    let starts = memchr::memchr_iter(2, bytes).filter_map(|at| at.checked_sub(BATCH_MAGIC_POSITION));
    let batches = starts.filter_map(|start| Batch::split_from(&mut bytes.slice(start..)).ok());
    let compressed =
        batches.filter(|batch| batch.codec().is_ok_and(|codec| codec != Codec::None) && batch.passes_crc());
    let mut decompressor = BatchDecompressor::default();
    compressed.map(|batch| decompressor.decompress(&batch, MAX_DECOMPRESSED_BYTES).unwrap().bytes().to_vec()).collect()
}

/// The values of a Parquet file, which its encodings may have taken apart. Its pages and its footer are searched as
/// frames and as plain bytes.
fn parquet_values(bytes: &Bytes) -> Vec<Vec<u8>> {
    if !(bytes.starts_with(b"PAR1") && bytes.ends_with(b"PAR1")) {
        return Vec::new();
    }
    let (file, mut values) = (SerializedFileReader::new(bytes.clone()).unwrap(), Vec::new());
    for row in file.get_row_iter(None).unwrap() {
        write_field(&Field::Group(row.unwrap()), &mut values);
    }
    vec![values]
}

fn write_field(field: &Field, out: &mut Vec<u8>) {
    match field {
        Field::Str(text) => out.extend(text.as_bytes()),
        Field::Bytes(bytes) => out.extend(bytes.data()),
        Field::Group(row) => row.get_column_iter().for_each(|(_, field)| write_field(field, out)),
        Field::ListInternal(list) => list.elements().iter().for_each(|field| write_field(field, out)),
        Field::MapInternal(map) => {
            map.entries().iter().flat_map(|(key, value)| [key, value]).for_each(|field| write_field(field, out));
        }
        other => out.extend(other.to_string().into_bytes()),
    }
    out.push(b'\n');
}

/// The deflated blocks of an Avro container file, such as an Iceberg manifest.
fn avro_blocks(bytes: &Bytes) -> Vec<Vec<u8>> {
    if !bytes.starts_with(b"Obj\x01") {
        return Vec::new();
    }
    let markers = Vec::from_iter(memmem::find_iter(bytes, &bytes[bytes.len() - AVRO_SYNC_BYTES..]));
    let inflate = |between: &[usize]| {
        let (mut block, mut plain) = (&bytes[between[0] + AVRO_SYNC_BYTES..between[1]], Vec::new());
        // The count of objects and the size come first, as varints.
        for _ in 0..2 {
            block = &block[block.iter().position(|byte| *byte < 0x80).unwrap() + 1..];
        }
        flate2::read::DeflateDecoder::new(block).read_to_end(&mut plain).unwrap();
        plain
    };
    markers.windows(2).map(inflate).collect()
}
