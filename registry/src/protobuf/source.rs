//! Parses Protobuf text, after checking that the parser's recursion and copying will stay within the limits.

use prost_types::FileDescriptorProto;
use protox::file::File;

use super::EDITIONS_REFUSED;
use crate::json_text::{blank, comment_length};
use crate::limits::{MAX_NAME_BYTES, MAX_PROTOBUF_NESTING, MAX_SCHEMA_BYTES};
use crate::{InvalidSchema, invalid};

pub(super) fn parse(name: &str, text: &str) -> Result<FileDescriptorProto, InvalidSchema> {
    let mut scanner = Scanner { text: text.trim_start_matches('\u{feff}').into(), ..Scanner::default() };
    if let Err(error) = scanner.scan() {
        let line = 1 + scanner.text.iter().take(scanner.at).filter(|&&byte| byte == b'\n').count();
        return Err(error.within(format_args!("line {line}")));
    }
    let text = String::from_utf8_lossy(&scanner.text);
    let first_word = text.trim_start().split(|c: char| !c.is_ascii_alphanumeric()).next();
    if first_word == Some("edition") {
        invalid!("{EDITIONS_REFUSED}");
    }
    let file = File::from_source("", &text).map_err(|error| {
        // The debug form has the line and column, after the file's name. The parser gives bad imports another's
        // message.
        let reason = format!("{error:?}");
        let bad_import = "an import must be a relative path without . or .., and a group's name must be capitalized";
        let reason = reason.trim_start_matches(':').replace("invalid group name", bad_import);
        InvalidSchema::new(format_args!("line {reason}"))
    })?;
    // With the positions of its elements, linking a file takes time that is quadratic in its size.
    Ok(FileDescriptorProto { name: Some(name.to_owned()), source_code_info: None, ..file.into() })
}

/// Removes comments, so that the parser cannot disagree with these checks about where one ends.
#[derive(Default)]
struct Scanner {
    text: Vec<u8>,
    at: usize,
    /// The closing brackets that are due.
    brackets: Vec<u8>,
    name: DottedName,
    extensions: Option<ExtensionsStatement>,
}

#[derive(Default)]
struct DottedName {
    dots: usize,
    bytes: usize,
    ends_with_dot: bool,
}

/// The parser copies the options of an `extensions` statement for each of its ranges.
struct ExtensionsStatement {
    start: usize,
    depth: usize,
    commas: usize,
}

impl Scanner {
    fn scan(&mut self) -> Result<(), InvalidSchema> {
        while let Some(&byte) = self.text.get(self.at) {
            match byte {
                b'/' if matches!(self.text.get(self.at + 1), Some(b'/' | b'*')) => {
                    let Some(length) = comment_length(&self.text[self.at..]) else { invalid!("a comment has no end") };
                    blank(&mut self.text[self.at..self.at + length]);
                }
                b'#' => invalid!("a comment must begin with // or /*"),
                b'"' | b'\'' => self.string(byte)?,
                _ if is_in_word(byte) => self.word(),
                _ if byte.is_ascii_whitespace() || byte == 0x0b => self.at += 1,
                _ => self.punctuation(byte)?,
            }
            if self.name.dots >= MAX_PROTOBUF_NESTING || self.name.bytes > MAX_NAME_BYTES {
                invalid!("a name has more than {MAX_PROTOBUF_NESTING} parts or {MAX_NAME_BYTES} bytes");
            }
        }
        match self.brackets.last() {
            Some(&due) => invalid!("expected '{}', but the schema ends", char::from(due)),
            None => Ok(()),
        }
    }

    fn string(&mut self, quote: u8) -> Result<(), InvalidSchema> {
        loop {
            self.at += 1;
            match self.text[self.at..] {
                [b'\\', escaped, ..] if b"abfnrtv?\\'\"xXuU01234567".contains(&escaped) => self.at += 1,
                [b'\\', ..] => invalid!("a string has an escape that is not valid"),
                [] | [b'\n' | 0, ..] => invalid!("a string has no end"),
                [byte, ..] if byte == quote => break,
                _ => {}
            }
        }
        self.at += 1;
        Ok(())
    }

    fn word(&mut self) {
        let length = self.text[self.at..].iter().take_while(|&&byte| is_in_word(byte)).count();
        if !std::mem::take(&mut self.name.ends_with_dot) {
            self.name = DottedName::default();
        }
        self.name.bytes += length;
        if self.extensions.is_none() && self.text[self.at..self.at + length] == *b"extensions" {
            self.extensions = Some(ExtensionsStatement { start: self.at, depth: self.brackets.len(), commas: 0 });
        }
        self.at += length;
    }

    fn punctuation(&mut self, byte: u8) -> Result<(), InvalidSchema> {
        match byte {
            b'.' => self.name = DottedName { dots: self.name.dots + 1, bytes: self.name.bytes, ends_with_dot: true },
            // The parts of an option's name may be in parentheses.
            b'(' | b')' => {}
            _ => self.name = DottedName::default(),
        }
        match byte {
            b'{' => self.brackets.push(b'}'),
            b'[' => self.brackets.push(b']'),
            b'<' => self.brackets.push(b'>'),
            b'}' | b']' | b'>' if self.brackets.pop() != Some(byte) => invalid!("unexpected '{}'", char::from(byte)),
            _ => {}
        }
        if self.brackets.len() > MAX_PROTOBUF_NESTING {
            invalid!("the schema nests more than {MAX_PROTOBUF_NESTING} levels deep");
        }
        if let Some(statement) = &mut self.extensions {
            let is_outermost = self.brackets.len() <= statement.depth;
            statement.commas += usize::from(byte == b',' && is_outermost);
            if statement.commas.saturating_mul(self.at - statement.start) > MAX_SCHEMA_BYTES {
                invalid!("an extensions statement is too long");
            } else if matches!(byte, b';' | b'{' | b'}') && !self.brackets.contains(&b']') {
                self.extensions = None;
            }
        }
        self.at += 1;
        Ok(())
    }
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}
