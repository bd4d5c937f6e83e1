//! Writes JSON in one canonical spelling: no white space, members sorted by name, the fewest escapes, and numbers in
//! their shortest form. Columns forget how their values were spelled, so nothing else in a row may remember it.

use std::ops::Range;

use siltlog_records::json::{Json, Kind};

use super::number::Decimal;

/// Appends canonical JSON to `text`. An object can be written member by member, and is sorted when it is closed.
#[derive(Default)]
pub struct CanonicalWriter {
    pub text: Vec<u8>,
    /// Where the member names lie in `text`, for the objects that are still open.
    names: Vec<Range<usize>>,
    /// Set when an object has had two members with the same name.
    pub has_repeats: bool,
}

/// A point in the output that can be returned to, such as where an object begins.
#[derive(Clone, Copy)]
pub(super) struct Savepoint {
    text: usize,
    names: usize,
}

impl CanonicalWriter {
    pub fn value(&mut self, value: Json<'_>) {
        let text = value.text();
        match value.kind() {
            Kind::Object => {
                let object = self.savepoint();
                for member in value.children() {
                    self.name(object, member);
                    self.value(member);
                }
                if !self.close(object) {
                    self.text.extend_from_slice(b"{}");
                }
            }
            Kind::Array => {
                self.text.push(b'[');
                for (at, element) in value.children().enumerate() {
                    self.text.extend((at > 0).then_some(b','));
                    self.value(element);
                }
                self.text.push(b']');
            }
            Kind::String if text.contains(&b'\\') => {
                quote(&String::from_utf8_lossy(&value.string().unwrap_or_default()), &mut self.text);
            }
            Kind::Number
                if value.integer().is_none()
                    && let Some(number) = Decimal::parse(text) =>
            {
                number.write(&mut self.text);
            }
            _ => self.text.extend_from_slice(text),
        }
    }

    pub(super) fn savepoint(&self) -> Savepoint {
        Savepoint { text: self.text.len(), names: self.names.len() }
    }

    /// Discards everything that has been written since `savepoint`.
    pub(super) fn rewind(&mut self, savepoint: Savepoint) {
        self.text.truncate(savepoint.text);
        self.names.truncate(savepoint.names);
    }

    /// Writes the name of a member of the object that begins at `object`. Its value must follow.
    pub(super) fn name(&mut self, object: Savepoint, member: Json<'_>) {
        self.text.push(if self.names.len() == object.names { b'{' } else { b',' });
        let (start, written) = (self.text.len(), member.written_name());
        match written.contains(&b'\\') {
            true => quote(&member.name().unwrap_or_default(), &mut self.text),
            false => [b"\"", written, b"\""].iter().for_each(|part| self.text.extend_from_slice(part)),
        }
        self.names.push(start..self.text.len());
        self.text.push(b':');
    }

    /// Sorts and closes the object that begins at `object`. Returns false, having written nothing, if it has no
    /// members.
    pub(super) fn close(&mut self, object: Savepoint) -> bool {
        let (text, names) = (&self.text, &self.names[object.names..]);
        if names.is_empty() {
            return false;
        }
        if !names.is_sorted_by(|a, b| text[a.clone()] < text[b.clone()]) {
            let ends = names[1..].iter().map(|next| next.start - 1).chain([text.len()]);
            let members = names.iter().zip(ends).map(|(name, end)| (&text[name.clone()], &text[name.start..end]));
            let mut members = Vec::from_iter(members);
            members.sort_by_key(|(name, _)| *name);
            self.has_repeats |= members.windows(2).any(|pair| pair[0].0 == pair[1].0);
            let sorted = Vec::from_iter(members.iter().map(|(_, member)| *member)).join(&b',');
            self.text[object.text + 1..].copy_from_slice(&sorted);
        }
        self.names.truncate(object.names);
        self.text.push(b'}');
        true
    }
}

/// Appends `text` as a JSON string.
pub(super) fn quote(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("a vector takes any write");
}

#[cfg(test)]
mod tests {
    use siltlog_records::json::Parser;

    use super::*;

    #[test]
    fn equal_values_are_written_alike() {
        let text = r#"{ "b": [1.50, 1E2, -0.0, 15e-8, 1e300, NaN, {"y":{}, "\u0078":[]}], "a": "\u00e9\/\n" }"#;
        let mut written = CanonicalWriter::default();
        written.value(Parser::default().parse(text.as_bytes()).unwrap());
        let expected = r#"{"a":"é/\n","b":[1.5,100,-0,0.00000015,1e300,NaN,{"x":[],"y":{}}]}"#;
        assert_eq!((str::from_utf8(&written.text), written.has_repeats), (Ok(expected), false));
    }
}
