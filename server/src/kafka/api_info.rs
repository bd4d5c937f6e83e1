//! What is known of a Kafka API apart from how it is answered.

use std::ops::RangeInclusive;

use kafka_protocol::messages::ApiKey;

use super::layout::Field;

/// An API's key, the versions that are served, and the layout of its request.
#[derive(Clone)]
pub(super) struct ApiInfo {
    pub key: ApiKey,
    pub versions: RangeInclusive<i16>,
    /// The fields of its request.
    pub layout: &'static [Field],
}

impl ApiInfo {
    /// Older librdkafka compresses only if Produce is listed from version 0. Kafka too lists those versions and refuses
    /// them.
    pub fn min_advertised_version(&self) -> i16 {
        if self.key == ApiKey::Produce { 0 } else { *self.versions.start() }
    }

    /// Whether this version has compact lengths and tagged fields.
    pub fn is_flexible(&self, version: i16) -> bool {
        self.key.request_header_version(version) >= 2
    }
}
