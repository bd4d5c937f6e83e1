//! Words the error for a `--key-field` or `-K` that no record has, with a guess at what the user meant.

use std::collections::BTreeSet;

use siltlog_records::json::{Json, Kind, Parser};

use super::args::Args;

/// Samples the records that lack the key, for the fields or separators that they have instead.
#[derive(Default)]
pub struct MissingKey {
    pub record_count: u64,
    /// The paths of the fields, or the separators, that those records have.
    candidates: BTreeSet<String>,
}

const SAMPLED_RECORDS: u64 = 100;
const MAX_CANDIDATES: usize = 2000;
const SHOWN_CANDIDATES: usize = 12;
const SEPARATORS: [(u8, &str); 6] = [(b'\t', "\\t"), (b':', ":"), (b',', ","), (b';', ";"), (b'|', "|"), (b'=', "=")];
/// A field is suggested only if its Jaro-Winkler similarity, from 0 to 1, is at least this.
const MIN_SIMILARITY: f64 = 0.8;

impl MissingKey {
    /// Counts a record that lacks the key, and samples its value.
    pub fn observe(&mut self, args: &Args, value: &[u8]) {
        self.record_count += 1;
        if self.record_count > SAMPLED_RECORDS {
            return;
        }
        if args.key_separator.is_some() {
            let present = SEPARATORS.iter().filter(|(byte, _)| value.contains(byte));
            self.candidates.extend(present.map(|(_, spelling)| (*spelling).to_owned()));
        } else if let Some(object) = Parser::default().parse(value) {
            self.collect_fields("", object);
        }
    }

    fn collect_fields(&mut self, prefix: &str, object: Json<'_>) {
        for member in object.children() {
            let path = format!("{prefix}{}", member.name().unwrap_or_default());
            if member.kind() == Kind::Object {
                self.collect_fields(&format!("{path}."), member);
            }
            if self.candidates.len() < MAX_CANDIDATES {
                self.candidates.insert(path);
            }
        }
    }

    /// Returns the message. It begins with `subject`, such as "no record has".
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
            // A nested field with exactly this name ranks below a top-level field that differs only in case.
            strsim::jaro_winkler(&fold(path), &fold(field)).max(0.99 * strsim::jaro_winkler(&fold(last), &fold(field)))
        };
        let scored = self.candidates.iter().map(|path| (similarity(path), path));
        let near = scored.filter(|(similarity, _)| *similarity >= MIN_SIMILARITY);
        near.max_by(|left, right| left.0.total_cmp(&right.0)).map(|(_, path)| path)
    }
}
