//! Writes blocks in the plain form.

#[derive(Clone, Default)]
pub struct Record {
    pub attributes: u8,
    pub timestamp_delta: i64,
    pub offset_delta: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

#[derive(Clone, Default)]
pub struct Header {
    pub codec: u8,
    pub produced_bytes: u32,
    pub base_offset: i64,
    pub leader_epoch: i32,
    pub attributes: u16,
    pub last_offset_delta: i32,
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub record_count: i32,
}

pub fn varint(value: u64) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value / 128)].concat() }
}

pub fn signed(value: i64) -> Vec<u8> {
    varint(if value < 0 { !(value as u64) * 2 + 1 } else { value as u64 * 2 })
}

pub fn nullable(bytes: Option<&[u8]>) -> Vec<u8> {
    bytes.map_or(signed(-1), |bytes| [&signed(bytes.len() as i64), bytes].concat())
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let mut parts = vec![vec![self.attributes], signed(self.timestamp_delta), signed(self.offset_delta)];
        parts.extend([nullable(self.key.as_deref()), nullable(self.value.as_deref())]);
        parts.push(signed(self.headers.len() as i64));
        parts.extend(self.headers.iter().flat_map(|(key, value)| [nullable(Some(key)), nullable(value.as_deref())]));
        nullable(Some(&parts.concat()))
    }
}

impl Header {
    /// Returns the batch that has this header, whether or not it fits `records`.
    pub fn encode(&self, records: &[u8]) -> Vec<u8> {
        let checked = [
            &self.attributes.to_be_bytes()[..],
            &self.last_offset_delta.to_be_bytes(),
            &self.base_timestamp.to_be_bytes(),
            &self.max_timestamp.to_be_bytes(),
            &self.producer_id.to_be_bytes(),
            &self.producer_epoch.to_be_bytes(),
            &self.base_sequence.to_be_bytes(),
            &self.record_count.to_be_bytes(),
            records,
        ]
        .concat();
        [
            &[self.codec][..],
            &self.produced_bytes.to_be_bytes(),
            &self.base_offset.to_be_bytes(),
            &(9 + checked.len() as u32).to_be_bytes(),
            &self.leader_epoch.to_be_bytes(),
            &[2],
            &crc_fast::crc32_iscsi(&checked).to_be_bytes(),
            &checked,
        ]
        .concat()
    }
}

/// Returns the records as an idempotent producer would send them, three to a batch and a second apart.
pub fn of_records(records: impl IntoIterator<Item = Record>) -> Vec<u8> {
    let mut block = Vec::new();
    for (index, records) in Vec::from_iter(records).chunks(3).enumerate() {
        let (count, base_timestamp) = (records.len() as i32, 1_700_000_000_000 + 3000 * index as i64);
        let encode = |(record, at): (&Record, i64)| {
            Record { offset_delta: at, timestamp_delta: 1000 * at, ..record.clone() }.encode()
        };
        let records: Vec<u8> = records.iter().zip(0..).flat_map(encode).collect();
        let header = Header {
            produced_bytes: 61 + records.len() as u32,
            base_offset: 500 + 3 * index as i64,
            last_offset_delta: count - 1,
            base_timestamp,
            max_timestamp: base_timestamp + 1000 * i64::from(count - 1),
            producer_id: 7,
            base_sequence: 3 * index as i32,
            record_count: count,
            ..Header::default()
        };
        block.extend(header.encode(&records));
    }
    block
}

pub fn of_values<V: Into<Vec<u8>>>(values: impl IntoIterator<Item = V>) -> Vec<u8> {
    of_records(values.into_iter().map(|value| Record { value: Some(value.into()), ..Record::default() }))
}
