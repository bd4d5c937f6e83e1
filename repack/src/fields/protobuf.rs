//! Cuts a Protobuf message so that its fields' contents are items, each labelled with the tags that lead to it. The
//! wire format says where each field ends, so no schema is needed.

use super::{Cutter, Item, Label};
use crate::varint;

/// A message that is nested more deeply stays in one piece.
const MAX_DEPTH: usize = 8;

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// Cuts the value from `start` on, which is after Confluent's frame if it has one. Returns false, having cut nothing,
/// unless it is a message.
pub fn cut(cutter: &mut Cutter<'_, '_>, start: usize) -> bool {
    let (frame, mut message) = cutter.value.split_at(start);
    // After the frame comes a list of indexes, which says which of the schema's messages this is.
    if !frame.is_empty() {
        let Some(count) = varint::take_signed(&mut message) else { return false };
        if count < 0 || !(0..count).all(|_| varint::take(&mut message).is_some()) {
            return false;
        }
    }
    let (start, end) = (cutter.value.len() - message.len(), cutter.value.len());
    cut_message(cutter, start, end, Label::default(), 0)
}

fn cut_message(cutter: &mut Cutter<'_, '_>, start: usize, end: usize, parent: Label, depth: usize) -> bool {
    // Much short text would parse as a message. But text begins with a printable byte, and few messages do, since
    // those are the tags of the fields from 4 up.
    if start == end || cutter.value[start] >= b' ' || depth > MAX_DEPTH {
        return false;
    }
    let mark = cutter.mark();
    let is_message = cut_fields(cutter, start, end, parent, depth).is_some();
    if !is_message {
        cutter.rewind(mark);
    }
    is_message
}

fn cut_fields(cutter: &mut Cutter<'_, '_>, start: usize, end: usize, parent: Label, depth: usize) -> Option<()> {
    let mut rest = &cutter.value[start..end];
    while !rest.is_empty() {
        let tag = varint::take(&mut rest).filter(|tag| tag >> 3 > 0)?;
        let (label, after_tag) = (parent.and(tag), end - rest.len());
        match tag & 7 {
            VARINT => {
                let number = varint::take(&mut rest)?;
                cutter.item(after_tag, end - rest.len(), label, Item::Varint(number as i64));
            }
            wire_type @ (FIXED_64 | FIXED_32) => {
                rest.split_off(..if wire_type == FIXED_64 { 8 } else { 4 })?;
                cutter.text(after_tag, end - rest.len(), label);
            }
            LENGTH_DELIMITED => {
                let len = usize::try_from(varint::take(&mut rest)?).ok()?;
                let after_len = end - rest.len();
                rest.split_off(..len)?;
                let mark = cutter.mark();
                cutter.item(after_tag, after_len, label, Item::Varint(len as i64));
                if !cut_message(cutter, after_len, after_len + len, label, depth + 1) {
                    cutter.rewind(mark);
                    cutter.text(after_tag, after_len + len, label);
                }
            }
            _ => return None,
        }
    }
    Some(())
}
