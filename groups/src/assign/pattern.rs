//! Subscriptions by regular expression. Kafka takes RE2's syntax, which has a few more ways to write a literal than the
//! library's.

use regex_lite::{Regex, RegexBuilder, escape};

use crate::GroupError;

const MAX_REGEX_BYTES: usize = 2 << 20;

/// It must match a whole name.
pub fn compile(pattern: &str) -> Result<Regex, GroupError> {
    let build = |pattern: &str| {
        let built = RegexBuilder::new(pattern).size_limit(MAX_REGEX_BYTES).build();
        built.map_err(|error| GroupError::InvalidRegex(error.to_string()))
    };
    let pattern = escape_literals(pattern);
    // By itself first, or `a)|(b` would pass.
    build(&pattern).and_then(|_| build(&format!("^(?:{pattern})$")))
}

fn escape_literals(mut rest: &str) -> String {
    let (mut plain, mut is_in_class, mut last) = (String::new(), false, "");
    while let Some(first) = rest.chars().next() {
        // Java's `Pattern.quote` writes this.
        if let Some(quoted) = rest.strip_prefix(r"\Q").filter(|_| !is_in_class) {
            let literal;
            (literal, rest) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            plain.push_str(&escape(literal));
            continue;
        }
        let starts = |tokens: &[&str]| tokens.iter().find(|token| rest.starts_with(**token)).map(|token| token.len());
        let (len, is_literal) = match (first, is_in_class) {
            ('\\', _) if rest.starts_with(r"\x{") => (3, false),
            ('\\', _) => (rest.ceil_char_boundary(rest.len().min(2)), false),
            ('[', false) => (starts(&["[^]", "[]", "[^"]).unwrap_or(1), false),
            ('[', true) => named_class_len(rest).map_or((1, true), |len| (len, false)),
            ('-', true) => (1, last.starts_with("[:") || [r"\w", r"\d", r"\s", r"\W", r"\D", r"\S"].contains(&last)),
            ('&' | '~', true) => (1, true),
            ('{', false) => (1, !starts_with_count(rest)),
            _ => (first.len_utf8(), false),
        };
        (last, rest) = rest.split_at(len);
        plain.extend(is_literal.then_some("\\").into_iter().chain([last]));
        is_in_class = if is_in_class { last != "]" } else { first == '[' };
    }
    plain
}

/// Of `[:alpha:]` and the like.
fn named_class_len(text: &str) -> Option<usize> {
    let after = text.strip_prefix("[:")?.trim_start_matches(|c: char| c == '^' || c.is_ascii_lowercase());
    Some(text.len() - after.strip_prefix(":]")?.len())
}

/// `{2}`, `{2,}` or `{2,5}`.
fn starts_with_count(text: &str) -> bool {
    let after = text[1..].trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
    text[1..].starts_with(|c: char| c.is_ascii_digit()) && after.starts_with('}')
}
