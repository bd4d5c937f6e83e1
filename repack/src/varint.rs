//! Base-128 varints, as Kafka and Protobuf write them. Only a number's shortest spelling is accepted, since no other
//! could be written back the same.

pub const MAX_BYTES: usize = 10;

pub fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

pub fn unzigzag(raw: u64) -> i64 {
    (raw >> 1) as i64 ^ -((raw & 1) as i64)
}

/// Takes a varint off the front of `bytes`.
pub fn take(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for index in 0..MAX_BYTES {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            let is_padded = byte == 0 && index > 0;
            let overflows = byte > 1 && index == MAX_BYTES - 1;
            return (!is_padded && !overflows).then_some(value);
        }
    }
    None
}

pub fn take_signed(bytes: &mut &[u8]) -> Option<i64> {
    take(bytes).map(unzigzag)
}

/// Takes a signed length off the front of `bytes`, and then that many bytes. The length -1 stands for null.
pub fn take_nullable<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match take_signed(bytes)? {
        -1 => Some(None),
        len => bytes.split_off(..usize::try_from(len).ok()?).map(Some),
    }
}

/// Calls `emit` with each byte of `value`.
#[inline]
pub fn spell(mut value: u64, mut emit: impl FnMut(u8)) {
    while value >= 0x80 {
        emit(value as u8 | 0x80);
        value >>= 7;
    }
    emit(value as u8);
}

pub fn put(value: u64, out: &mut Vec<u8>) {
    spell(value, |byte| out.push(byte));
}

pub fn put_signed(value: i64, out: &mut Vec<u8>) {
    put(zigzag(value), out);
}

/// The number of bytes that [`put_signed`] writes.
pub fn signed_bytes(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}
