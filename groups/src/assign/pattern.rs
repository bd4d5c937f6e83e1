//! Compiles the regular expressions by which members subscribe. Kafka takes RE2's syntax, which has a few more ways to
//! write a literal than `regex_lite` does.

use regex_lite::{Regex, RegexBuilder, escape};

use crate::GroupError;

const MAX_REGEX_BYTES: usize = 2 << 20;

/// Compiles an RE2 pattern into an expression that matches only a whole name.
pub fn compile(pattern: &str) -> Result<Regex, GroupError> {
    let build = |pattern: &str| {
        let built = RegexBuilder::new(pattern).size_limit(MAX_REGEX_BYTES).build();
        built.map_err(|error| GroupError::InvalidRegex(error.to_string()))
    };
    let pattern = escape_literals(pattern);
    // The pattern is compiled by itself first, or `a)|(b` would become valid once it is wrapped in parentheses.
    build(&pattern).and_then(|_| build(&format!("^(?:{pattern})$")))
}

/// Escapes what RE2 reads as a literal and `regex_lite` does not.
fn escape_literals(mut remaining: &str) -> String {
    let (mut escaped, mut is_in_class, mut last) = (String::new(), false, "");
    while let Some(first) = remaining.chars().next() {
        // Java's `Pattern.quote` wraps a literal in `\Q` and `\E`.
        if let Some(quoted) = remaining.strip_prefix(r"\Q").filter(|_| !is_in_class) {
            let literal;
            (literal, remaining) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            escaped.push_str(&escape(literal));
            continue;
        }
        let starts =
            |tokens: &[&str]| tokens.iter().find(|token| remaining.starts_with(**token)).map(|token| token.len());
        let (len, is_literal) = match (first, is_in_class) {
            ('\\', _) if remaining.starts_with(r"\x{") => (3, false),
            ('\\', _) => (remaining.ceil_char_boundary(remaining.len().min(2)), false),
            ('[', false) => (starts(&["[^]", "[]", "[^"]).unwrap_or(1), false),
            ('[', true) => named_class_len(remaining).map_or((1, true), |len| (len, false)),
            ('-', true) => (1, last.starts_with("[:") || [r"\w", r"\d", r"\s", r"\W", r"\D", r"\S"].contains(&last)),
            ('&' | '~', true) => (1, true),
            ('{', false) => (1, !starts_with_count(remaining)),
            _ => (first.len_utf8(), false),
        };
        (last, remaining) = remaining.split_at(len);
        escaped.extend(is_literal.then_some("\\").into_iter().chain([last]));
        is_in_class = if is_in_class { last != "]" } else { first == '[' };
    }
    escaped
}

/// The length of the named class, such as `[:alpha:]`, with which `text` starts.
fn named_class_len(text: &str) -> Option<usize> {
    let after = text.strip_prefix("[:")?.trim_start_matches(|c: char| c == '^' || c.is_ascii_lowercase());
    Some(text.len() - after.strip_prefix(":]")?.len())
}

/// Whether `text` starts with a repetition count: `{2}`, `{2,}` or `{2,5}`.
fn starts_with_count(text: &str) -> bool {
    let after = text[1..].trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
    text[1..].starts_with(|c: char| c.is_ascii_digit()) && after.starts_with('}')
}
