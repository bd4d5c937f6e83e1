//! Encodes and decodes a checkpoint one extent at a time.
//!
//! The bytes are exactly those of a [`Checkpoint`] message. But that message takes several times the memory of the
//! state, so it is built only without its extents, and they are spliced in at the place of their field.

use prost::Message;
use prost::encoding::{self, DecodeContext, WireType};

use crate::{BlockTableBuilder, Checkpoint, Contradiction, Partition, State, StoredExtent, StoredTopic};

/// The number of `Checkpoint.topics`.
const TOPICS: u32 = 9;
/// The number of `StoredTopic.partitions`.
const PARTITIONS: u32 = 5;
/// The number of `StoredPartition.extents`.
const EXTENTS: u32 = 3;

const MALFORMED: Contradiction = Contradiction("it is not a well-formed checkpoint");

impl State {
    /// Appends the state's checkpoint to `out`.
    pub fn encode_checkpoint(&self, out: &mut Vec<u8>) {
        let (mut checkpoint, mut table) = (self.store_without_extents(), BlockTableBuilder::default());
        // The block table and the sizes come before the extents, so the extents are gone through twice.
        let mut topics = Vec::new();
        for (topic, mut stored) in self.all_topics().zip(std::mem::take(&mut checkpoint.topics)) {
            let mut partitions = Vec::<(&Partition, Outline)>::new();
            for ((_, partition), stored) in topic.partitions().zip(std::mem::take(&mut stored.partitions)) {
                let sizes = partition.extents().map(|extent| table.extent(&extent).encoded_len());
                partitions.push((partition, Outline::new(&stored, EXTENTS, sizes)));
            }
            let sizes = partitions.iter().map(|(_, outline)| outline.size_bytes);
            topics.push((Outline::new(&stored, PARTITIONS, sizes), partitions));
        }
        checkpoint.block_table = table.so_far().clone();
        let whole = Outline::new(&checkpoint, TOPICS, topics.iter().map(|(outline, _)| outline.size_bytes));
        drop(checkpoint);

        out.reserve_exact(whole.size_bytes);
        whole.write(out, |out| {
            for (outline, partitions) in &topics {
                outline.write_as_field(TOPICS, out, |out| {
                    for (partition, outline) in partitions {
                        outline.write_as_field(PARTITIONS, out, |out| {
                            let stored = partition.extents().map(|extent| table.extent(&extent));
                            stored.for_each(|stored| encoding::message::encode(EXTENTS, &stored, out));
                        });
                    }
                });
            }
        });
    }

    /// Builds the state that a checkpoint holds.
    pub fn decode_checkpoint(bytes: &[u8]) -> Result<Self, Contradiction> {
        let (mut checkpoint, mut partitions) = (decode_without::<Checkpoint>(bytes, TOPICS)?, Vec::new());
        for topic_bytes in entries(bytes, TOPICS) {
            let topic_bytes = topic_bytes?;
            let mut topic: StoredTopic = decode_without(topic_bytes, PARTITIONS)?;
            for (partition_bytes, index) in entries(topic_bytes, PARTITIONS).zip(0..) {
                topic.partitions.push(decode_without(partition_bytes?, EXTENTS)?);
                partitions.push((topic.id, index, partition_bytes?));
            }
            checkpoint.topics.push(topic);
        }
        let blocks = std::mem::take(&mut checkpoint.block_table).open(None)?;
        let mut state = Self::restore_without_extents(checkpoint)?;
        let decode = |bytes: Result<&[u8], _>| blocks.extent(&StoredExtent::decode(bytes?).map_err(|_| MALFORMED)?);
        for (topic, index, bytes) in partitions {
            let extents = entries(bytes, EXTENTS).map(decode);
            state.topics.edit_partition(topic, index, |partition| partition.restore_extents(extents))?;
        }
        Ok(state)
    }
}

impl From<&State> for Checkpoint {
    fn from(state: &State) -> Self {
        let mut bytes = Vec::new();
        state.encode_checkpoint(&mut bytes);
        Self::decode(&bytes[..]).expect("a checkpoint that was just encoded decodes")
    }
}

impl TryFrom<Checkpoint> for State {
    type Error = Contradiction;

    fn try_from(checkpoint: Checkpoint) -> Result<Self, Contradiction> {
        Self::decode_checkpoint(&checkpoint.encode_to_vec())
    }
}

/// An encoded message, less the entries of one repeated field.
struct Outline {
    bytes: Vec<u8>,
    /// Where in `bytes` the entries belong.
    position: usize,
    /// The size of the message with its entries.
    size_bytes: usize,
}

impl Outline {
    /// `message` must have no entry in the field `number`. `sizes` are the sizes of the entries that it will get.
    fn new(message: &impl Message, number: u32, sizes: impl Iterator<Item = usize>) -> Self {
        let bytes = message.encode_to_vec();
        let before = fields(&bytes).map_while(Result::ok).take_while(|field| field.number < number);
        let position = before.map(|field| field.bytes.len()).sum();
        let as_field = |size: usize| encoding::key_len(number) + prost::length_delimiter_len(size) + size;
        Self { position, size_bytes: bytes.len() + sizes.map(as_field).sum::<usize>(), bytes }
    }

    fn write(&self, out: &mut Vec<u8>, write_entries: impl FnOnce(&mut Vec<u8>)) {
        let end = out.len() + self.size_bytes;
        out.extend_from_slice(&self.bytes[..self.position]);
        write_entries(out);
        out.extend_from_slice(&self.bytes[self.position..]);
        assert_eq!(out.len(), end, "about to store a checkpoint whose sizes are wrong");
    }

    fn write_as_field(&self, number: u32, out: &mut Vec<u8>, write_entries: impl FnOnce(&mut Vec<u8>)) {
        encoding::encode_key(number, WireType::LengthDelimited, out);
        encoding::encode_varint(self.size_bytes as u64, out);
        self.write(out, write_entries);
    }
}

/// One field of an encoded message.
struct Field<'a> {
    number: u32,
    /// The whole field, with its key.
    bytes: &'a [u8],
    /// What follows its length, if it has one.
    contents: Option<&'a [u8]>,
}

/// The fields of an encoded message. The caller must stop at the first error.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = Result<Field<'_>, Contradiction>> {
    fn take<'a>(rest: &mut &'a [u8]) -> Result<Field<'a>, prost::DecodeError> {
        let whole = *rest;
        let (number, wire_type) = encoding::decode_key(rest)?;
        let mut value = *rest;
        encoding::skip_field(wire_type, number, rest, DecodeContext::default())?;
        let length = (wire_type == WireType::LengthDelimited).then(|| prost::decode_length_delimiter(&mut value));
        let contents = length.transpose()?.map(|length| &value[..length]);
        Ok(Field { number, bytes: &whole[..whole.len() - rest.len()], contents })
    }
    std::iter::from_fn(move || (!rest.is_empty()).then(|| take(&mut rest).map_err(|_| MALFORMED)))
}

/// The encoded entries of the repeated field `number`.
fn entries(message: &[u8], number: u32) -> impl Iterator<Item = Result<&[u8], Contradiction>> {
    let wanted = fields(message).filter(move |field| !field.as_ref().is_ok_and(|field| field.number != number));
    wanted.map(|field| field?.contents.ok_or(MALFORMED))
}

/// Decodes every field of a message but `number`.
fn decode_without<M: Message + Default>(message: &[u8], number: u32) -> Result<M, Contradiction> {
    let mut decoded = M::default();
    for field in fields(message) {
        let field = field?;
        if field.number != number {
            decoded.merge(field.bytes).map_err(|_| MALFORMED)?;
        }
    }
    Ok(decoded)
}
