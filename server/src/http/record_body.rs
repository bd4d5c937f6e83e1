//! Finds the records in a body: a JSON array of them, or one after another with any spacing, as in JSON Lines.

use siltlog_records::record::RecordForm;

use super::body::line_at;
use super::problem::{Code, Problem};

pub(super) const MAX_RECORDS: usize = 500_000;

const HELP: &str = r#"send records such as {"key":"k","value":"v"}, in an array or one to a line, in UTF-8"#;

/// Calls `visit` with each record of `text`, in order. An error names the record and its line.
pub(super) fn for_each_record<'a>(
    text: &'a str,
    mut visit: impl FnMut(RecordForm<'a>) -> Result<(), Problem>,
) -> Result<(), Problem> {
    let line = |rest: &str| line_at(text.as_bytes(), text.len() - rest.len());
    let malformed = |rest: &str, why: &str| Code::Malformed.because(format!("line {}: {why}", line(rest)));
    let mut rest = skip_space(text);
    if rest.is_empty() {
        return Err(Code::Malformed.because(format!("the body is empty; {HELP}")));
    }
    let is_array = skip_char(&mut rest, '[');
    for index in 0.. {
        if is_array && skip_char(&mut rest, ']') {
            break;
        }
        match (rest.is_empty(), is_array) {
            (true, true) => return Err(malformed(rest, "the body ends before the array is closed")),
            (true, false) => break,
            (false, true) if index > 0 && !skip_char(&mut rest, ',') => {
                return Err(malformed(rest, "a comma or the end of the array must follow a record"));
            }
            (false, true) if rest.starts_with(']') => return Err(malformed(rest, "JSON has no comma before a ]")),
            (false, false) if rest.starts_with(',') => {
                return Err(malformed(rest, "commas part records only in an array"));
            }
            _ => {}
        }
        if index == MAX_RECORDS {
            return Err(Code::TooLarge.because(format!("a request has at most {MAX_RECORDS} records")));
        }
        let locate = |problem: Problem| problem.of_record(index, line(rest));
        // The record must be an object, because serde would also fill a struct from an array.
        let mut forms = serde_json::Deserializer::from_str(rest).into_iter::<RecordForm<'a>>();
        let form = rest.starts_with('{').then(|| forms.next()).flatten();
        let form = form.ok_or_else(|| locate(Code::Malformed.because(format!("it is not an object; {HELP}"))))?;
        visit(form.map_err(|error| locate(syntax_problem(&error, text, rest)))?).map_err(locate)?;
        rest = skip_space(&rest[forms.byte_offset()..]);
    }
    if rest.is_empty() { Ok(()) } else { Err(malformed(rest, "nothing may follow the array")) }
}

/// Skips white space and byte order marks. Files that are joined with `cat` can have a mark at the start of each.
fn skip_space(text: &str) -> &str {
    text.trim_start_matches([' ', '\t', '\r', '\n', '\u{feff}'])
}

/// Moves `rest` past `expected` and the space after it, and returns whether it began with that character.
fn skip_char(rest: &mut &str, expected: char) -> bool {
    rest.strip_prefix(expected).inspect(|after| *rest = skip_space(after)).is_some()
}

/// Turns serde's error into one that gives a position in the whole body. serde counts lines and columns from the
/// record, which is where `rest` begins.
fn syntax_problem(error: &serde_json::Error, text: &str, rest: &str) -> Problem {
    let before = &text[..text.len() - rest.len()];
    let indent = if error.line() == 1 { before.rsplit('\n').next().map_or(0, str::len) } else { 0 };
    let (line, column) = (line_at(text.as_bytes(), before.len()) + error.line().max(1) - 1, indent + error.column());
    let message = error.to_string();
    let what = message.rsplit_once(" at line ").map_or(&*message, |(what, _)| what);
    let help = if what.starts_with("unknown field") { r#"; to store JSON as it is, send {"value":…}"# } else { "" };
    Code::Malformed.because(format!("{what} at line {line} column {column}{help}"))
}
