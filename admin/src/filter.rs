use memchr::memmem::Finder;
use siltlog_segment::Record;

/// Which records a reader wants. Bytes are compared as they are, so case matters.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    key: Option<String>,
    text: Option<Finder<'static>>,
}

impl Filter {
    /// The whole `key`, and `text` anywhere in the key, the value or a header.
    pub fn new(key: Option<String>, text: Option<&str>) -> Self {
        Self { key, text: text.filter(|text| !text.is_empty()).map(|text| Finder::new(text).into_owned()) }
    }

    pub(crate) fn takes_all(&self) -> bool {
        self.key.is_none() && self.text.is_none()
    }

    pub fn takes(&self, record: &Record<'_>) -> bool {
        let has_text = |text: &Finder<'_>| {
            let headers = record.headers.iter().flat_map(|header| [Some(header.key), header.value]);
            [record.key, record.value].into_iter().chain(headers).flatten().any(|field| text.find(field).is_some())
        };
        self.key.as_ref().is_none_or(|key| record.key == Some(key.as_bytes()))
            && self.text.as_ref().is_none_or(has_text)
    }
}
