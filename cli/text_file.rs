//! Reads a small text file, however an editor has saved it.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use encoding_rs::{Encoding, UTF_8};

/// Reads `file`, or stdin for `-`. The text has no byte order mark and no CRLF. It is `None` if the file has more than
/// `max_bytes`.
pub fn read(file: &Path, max_bytes: usize) -> Result<Option<String>> {
    let (path, mut bytes) = (file.display(), Vec::new());
    let input: Box<dyn Read> = match file.as_os_str() == "-" {
        true => Box::new(std::io::stdin()),
        false => Box::new(std::fs::File::open(file).with_context(|| format!("cannot open {path}"))?),
    };
    input.take(max_bytes as u64 + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {path}"))?;
    if bytes.len() > max_bytes {
        return Ok(None);
    }
    let (encoding, mark_bytes) = Encoding::for_bom(&bytes).unwrap_or((UTF_8, 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark_bytes..]);
    let text = text.with_context(|| format!("{path} is not text in UTF-8, or in UTF-16 with a byte order mark"))?;
    Ok(Some(text.replace("\r\n", "\n")))
}
