//! Parses `sasl.jaas.config`, which has the form `MODULE FLAG name="value" …;`.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

#[derive(Debug, PartialEq, Eq)]
enum Token {
    Text(String),
    Equals,
    Semicolon,
}

const FORM: &str = "sasl.jaas.config must have the form `MODULE required username=\"…\" password=\"…\";`";

/// Returns the login module's options. The module's class is not checked, because vendors repackage Kafka's modules
/// under their own names, and `sasl.mechanism` says all that matters.
pub(super) fn options(text: &str) -> Result<BTreeMap<String, String>> {
    let tokens = tokens(text)?;
    let [Token::Text(_), Token::Text(flag), rest @ ..] = &tokens[..] else { bail!(FORM) };
    ensure!(["required", "requisite", "sufficient", "optional"].contains(&&*flag.to_ascii_lowercase()), FORM);
    let option = |tokens: &[Token]| match tokens {
        [Token::Text(name), Token::Equals, Token::Text(value)] => Ok((name.clone(), value.clone())),
        _ => bail!(FORM),
    };
    rest.strip_suffix(&[Token::Semicolon]).unwrap_or(rest).chunks(3).map(option).collect()
}

fn tokens(text: &str) -> Result<Vec<Token>> {
    let (mut chars, mut tokens) = (text.chars().peekable(), Vec::new());
    while let Some(first) = chars.next() {
        tokens.push(match first {
            '=' => Token::Equals,
            ';' => Token::Semicolon,
            '"' | '\'' => Token::Text(quoted(&mut chars, first)?),
            _ if first.is_whitespace() => continue,
            _ => {
                let rest = std::iter::from_fn(|| chars.next_if(|c| !c.is_whitespace() && !"=;\"'".contains(*c)));
                Token::Text(std::iter::once(first).chain(rest).collect())
            }
        });
    }
    Ok(tokens)
}

/// Reads up to the closing `quote`. A backslash escapes the next character.
fn quoted(chars: &mut impl Iterator<Item = char>, quote: char) -> Result<String> {
    let mut text = String::new();
    loop {
        match chars.next() {
            None => bail!("sasl.jaas.config has a quote that is not closed"),
            Some(c) if c == quote => return Ok(text),
            Some('\\') => text.extend(chars.next().map(|c| match c {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                _ => c,
            })),
            Some(c) => text.push(c),
        }
    }
}
