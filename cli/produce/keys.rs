//! Words the refusal of a `--key-field` or `-K` that no record has, with what the user may have meant.

use std::collections::BTreeSet;

use siltlog_records::json::{Json, Kind, Parser};

use super::args::Args;

/// What has been seen in place of the key.
#[derive(Default)]
pub struct MissingKey {
    pub record_count: u64,
    /// The paths of fields, or separators.
    candidates: BTreeSet<String>,
}

const SAMPLED_RECORDS: u64 = 100;
const MAX_CANDIDATES: usize = 2000;
const SHOWN_CANDIDATES: usize = 12;
const SEPARATORS: [(u8, &str); 6] = [(b'\t', "\\t"), (b':', ":"), (b',', ","), (b';', ";"), (b'|', "|"), (b'=', "=")];
/// Of Jaro and Winkler's similarity, from 0 to 1.
const LEAST_SIMILARITY: f64 = 0.8;

impl MissingKey {
    /// Takes the value of a record that lacks the key.
    pub fn note(&mut self, args: &Args, value: &[u8]) {
        self.record_count += 1;
        if self.record_count > SAMPLED_RECORDS {
            return;
        }
        if args.key_separator.is_some() {
            let present = SEPARATORS.iter().filter(|(byte, _)| value.contains(byte));
            self.candidates.extend(present.map(|(_, spelling)| (*spelling).to_owned()));
        } else if let Some(object) = Parser::default().parse(value) {
            self.note_fields("", object);
        }
    }

    fn note_fields(&mut self, prefix: &str, object: Json<'_>) {
        for member in object.parts() {
            let path = format!("{prefix}{}", member.name().unwrap_or_default());
            if member.kind() == Kind::Object {
                self.note_fields(&format!("{path}."), member);
            }
            if self.candidates.len() < MAX_CANDIDATES {
                self.candidates.insert(path);
            }
        }
    }

    /// `subject` is such as "no record has".
    pub fn explain(&self, args: &Args, subject: &str) -> String {
        let shown = self.candidates.iter().take(SHOWN_CANDIDATES).map(|name| format!("'{}'", name.escape_debug()));
        let more = (self.candidates.len() > SHOWN_CANDIDATES).then(|| "and more".to_owned());
        let shown = Vec::from_iter(shown.chain(more)).join(", ").replace("\\\\t", "\\t");
        let Some(field) = &args.key_field else {
            let separator = args.key_separator.as_deref().unwrap_or_default();
            let help = if shown.is_empty() { shown } else { format!("; the lines have {shown}") };
            return format!("{subject} the key separator {separator:?}{help}");
        };
        let help = match self.nearest(field) {
            Some(nearest) => format!("; did you mean {nearest:?}?"),
            None if shown.is_empty() => shown,
            None => format!("; the fields are {shown}"),
        };
        format!("{subject} the key field {field:?}{help}")
    }

    fn nearest(&self, field: &str) -> Option<&String> {
        let fold = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
        let similarity = |path: &String| {
            let last = path.rsplit('.').next().unwrap_or(path);
            // A nested field of the very name comes second to one at the top that differs only in case.
            strsim::jaro_winkler(&fold(path), &fold(field)).max(0.99 * strsim::jaro_winkler(&fold(last), &fold(field)))
        };
        let scored = self.candidates.iter().map(|path| (similarity(path), path));
        let near = scored.filter(|(similarity, _)| *similarity >= LEAST_SIMILARITY);
        near.max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, path)| path)
    }
}
