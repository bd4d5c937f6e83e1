//! A list of byte strings, stored back to back.

use crate::body::{BodyReader, BodyWriter};
use crate::{TRUNCATED, UnpackError, numbers};

/// A zero byte ends each text. That is smaller than a column of lengths, since a repeat includes its end.
const TERMINATED: u64 = 0;
/// A column of their lengths comes before the texts, because some of them contain a zero byte.
const WITH_LENGTHS: u64 = 1;

/// Where a text lies in the body. A block is small enough for 32 bits.
#[derive(Clone, Copy)]
pub struct Span {
    /// How far the text's first byte is from the end of the body.
    from_end: u32,
    len: u32,
}

impl Span {
    pub fn len(self) -> usize {
        self.len as usize
    }

    /// Returns the text and all that follows it. `body` may lack any bytes before the text.
    #[inline]
    pub fn onwards(self, body: &[u8]) -> &[u8] {
        &body[body.len() - self.from_end as usize..]
    }
}

pub fn write(texts: &[&[u8]], body: &mut BodyWriter) {
    if texts.iter().any(|text| text.contains(&0)) {
        body.put_varint(WITH_LENGTHS);
        numbers::write(&texts.iter().map(|text| text.len() as i64).collect::<Vec<_>>(), body);
        body.put_stream(texts.iter().copied());
    } else {
        body.put_varint(TERMINATED);
        body.put_count(texts.len());
        body.put_stream(texts.iter().flat_map(|&text| [text, &[0]]));
    }
}

pub fn read(body: &mut BodyReader<'_>) -> Result<Vec<Span>, UnpackError> {
    match body.varint()? {
        WITH_LENGTHS => numbers::read(body)?.into_iter().map(|len| take(len as usize, body)).collect(),
        TERMINATED => (0..body.count()?).map(|_| take_terminated(body)).collect(),
        _ => Err(UnpackError::Damaged("a list of texts is malformed")),
    }
}

fn take(len: usize, body: &mut BodyReader<'_>) -> Result<Span, UnpackError> {
    let from_end = body.rest().len() as u32;
    Ok(Span { from_end, len: body.bytes(len)?.len() as u32 })
}

fn take_terminated(body: &mut BodyReader<'_>) -> Result<Span, UnpackError> {
    let text = take(memchr::memchr(0, body.rest()).ok_or(TRUNCATED)?, body)?;
    body.bytes(1)?;
    Ok(text)
}
