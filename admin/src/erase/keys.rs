//! Checks the keys that a user has given for an erasure.

use siltlog_records::from_hex;

use crate::AdminError;

/// The most keys that one erasure takes.
pub const MAX_ERASED_KEYS: usize = 100_000;

/// At least one key, in the order in which they were given. It has no `Debug`, so that no log can show it.
pub struct KeysToErase(pub(super) Vec<Vec<u8>>);

impl KeysToErase {
    /// Takes each text as it is, or with `is_hex` as the bytes that it spells. `name` says where the key with an index
    /// was given, for an error.
    pub fn new<'a>(
        texts: impl IntoIterator<Item = &'a str>,
        is_hex: bool,
        name: impl Fn(usize) -> String,
    ) -> Result<Self, AdminError> {
        let invalid = |why: String| Err(AdminError::InvalidErasure(why));
        let mut keys = Vec::new();
        for (index, text) in texts.into_iter().enumerate() {
            if index == MAX_ERASED_KEYS {
                return invalid(format!("one erasure takes at most {MAX_ERASED_KEYS} keys; divide them among several"));
            }
            // An empty key most likely comes from a variable that was not set.
            if text.is_empty() {
                return invalid(format!("{} is empty, and an empty key cannot be erased", name(index)));
            }
            match if is_hex { from_hex(text) } else { Some(text.into()) } {
                Some(key) => keys.push(key),
                None => return invalid(format!("{} is not hex, in which two digits make a byte", name(index))),
            }
        }
        if keys.is_empty() { invalid("no key was given".into()) } else { Ok(Self(keys)) }
    }
}
