//! The APIs that this door advertises, with the shape of each request.

use std::ops::RangeInclusive;

use kafka_protocol::messages::ApiKey;

use super::guard::Field;
use super::guard::Shape::{self, Array, Blob, Fixed, NullableStruct, Struct, Text};

pub(super) struct Api {
    pub key: ApiKey,
    pub versions: RangeInclusive<i16>,
    pub request: &'static [Field],
}

impl Api {
    /// Those of a node with logins, or of one without.
    pub fn all(has_logins: bool) -> impl Iterator<Item = &'static Self> {
        APIS.iter().chain(LOGIN_APIS.iter().filter(move |_| has_logins))
    }

    pub fn with_key(key: i16, has_logins: bool) -> Option<&'static Self> {
        Self::all(has_logins).find(|api| api.key as i16 == key)
    }

    /// Older librdkafka compresses only if Produce is listed from 0. Kafka too lists those versions and refuses them.
    pub fn advertised_from(&self) -> i16 {
        if self.key == ApiKey::Produce { 0 } else { *self.versions.start() }
    }

    pub fn is_flexible(&self, version: i16) -> bool {
        self.key.request_header_version(version) >= 2
    }
}

const fn api(key: ApiKey, versions: RangeInclusive<i16>, request: &'static [Field]) -> Api {
    Api { key, versions, request }
}

const fn all(shape: Shape) -> Field {
    since(0, shape)
}

const fn since(version: i16, shape: Shape) -> Field {
    Field(shape, version, i16::MAX)
}

const fn until(version: i16, shape: Shape) -> Field {
    Field(shape, 0, version)
}

const I8: Shape = Fixed(1);
const I16: Shape = Fixed(2);
const I32: Shape = Fixed(4);
const I64: Shape = Fixed(8);
const UUID: Shape = Fixed(16);
const INTS: Shape = Array(&I32);

macro_rules! each {
    ($($field:expr),* $(,)?) => { Array(&Struct(&[$($field),*])) };
}

#[rustfmt::skip]
const APIS: &[Api] = &[
    api(ApiKey::Produce, 3..=13, &[
        all(Text), all(I16), all(I32),
        all(each![until(12, Text), since(13, UUID), all(each![all(I32), all(Blob)])]),
    ]),
    // 17 and 18 add only what Kafka's own replicas use.
    api(ApiKey::Fetch, 4..=16, &[
        until(14, I32), all(I32), all(I32), all(I32), all(I8), since(7, I32), since(7, I32),
        all(each![
            until(12, Text), since(13, UUID),
            all(each![all(I32), since(9, I32), all(I64), since(12, I32), since(5, I64), all(I32)]),
        ]),
        since(7, each![until(12, Text), since(13, UUID), all(INTS)]),
        since(11, Text),
    ]),
    api(ApiKey::ListOffsets, 1..=10, &[
        all(I32), since(2, I8), all(each![all(Text), all(each![all(I32), since(4, I32), all(I64)])]), since(10, I32),
    ]),
    api(ApiKey::Metadata, 0..=13, &[all(each![since(10, UUID), all(Text)]), since(4, I8), Field(I8, 8, 10), since(8, I8)]),
    api(ApiKey::OffsetFetch, 1..=9, &[
        until(7, Text), until(7, each![all(Text), all(INTS)]),
        since(8, each![all(Text), since(9, Text), since(9, I32), all(each![all(Text), all(INTS)])]),
        since(7, I8),
    ]),
    api(ApiKey::OffsetCommit, 2..=9, &[
        all(Text), all(I32), all(Text), since(7, Text), until(4, I64),
        all(each![all(Text), all(each![all(I32), all(I64), since(6, I32), all(Text)])]),
    ]),
    api(ApiKey::OffsetDelete, 0..=0, &[all(Text), all(each![all(Text), all(each![all(I32)])])]),
    api(ApiKey::JoinGroup, 0..=9, &[
        all(Text), all(I32), since(1, I32), all(Text), since(5, Text), all(Text), all(each![all(Text), all(Blob)]),
        since(8, Text),
    ]),
    api(ApiKey::SyncGroup, 0..=5, &[
        all(Text), all(I32), all(Text), since(3, Text), since(5, Text), since(5, Text), all(each![all(Text), all(Blob)]),
    ]),
    api(ApiKey::Heartbeat, 0..=4, &[all(Text), all(I32), all(Text), since(3, Text)]),
    api(ApiKey::LeaveGroup, 0..=5, &[all(Text), until(2, Text), since(3, each![all(Text), all(Text), since(5, Text)])]),
    api(ApiKey::ConsumerGroupHeartbeat, 0..=1, &[
        all(Text), all(Text), all(I32), all(Text), all(Text), all(I32), all(Array(&Text)), since(1, Text), all(Text),
        all(each![all(UUID), all(INTS)]),
    ]),
    api(ApiKey::ListGroups, 0..=5, &[since(4, Array(&Text)), since(5, Array(&Text))]),
    api(ApiKey::DescribeGroups, 0..=6, &[all(Array(&Text)), since(3, I8)]),
    api(ApiKey::ConsumerGroupDescribe, 0..=1, &[all(Array(&Text)), all(I8)]),
    api(ApiKey::DeleteGroups, 0..=2, &[all(Array(&Text))]),
    api(ApiKey::FindCoordinator, 0..=6, &[until(3, Text), since(1, I8), since(4, Array(&Text))]),
    api(ApiKey::ApiVersions, 0..=4, &[since(3, Text), since(3, Text)]),
    api(ApiKey::CreateTopics, 2..=7, &[
        all(each![all(Text), all(I32), all(I16), all(each![all(I32), all(INTS)]), all(each![all(Text), all(Text)])]),
        all(I32), all(I8),
    ]),
    api(ApiKey::DeleteTopics, 1..=6, &[since(6, each![all(Text), all(UUID)]), until(5, Array(&Text)), all(I32)]),
    api(ApiKey::DeleteRecords, 0..=2, &[all(each![all(Text), all(each![all(I32), all(I64)])]), all(I32)]),
    api(ApiKey::InitProducerId, 0..=5, &[all(Text), all(I32), since(3, I64), since(3, I16)]),
    // Later versions are only between Kafka's brokers.
    api(ApiKey::AddPartitionsToTxn, 0..=3, &[all(Text), all(I64), all(I16), all(each![all(Text), all(INTS)])]),
    api(ApiKey::AddOffsetsToTxn, 0..=4, &[all(Text), all(I64), all(I16), all(Text)]),
    api(ApiKey::EndTxn, 0..=5, &[all(Text), all(I64), all(I16), all(I8)]),
    api(ApiKey::TxnOffsetCommit, 0..=5, &[
        all(Text), all(Text), all(I64), all(I16), since(3, I32), since(3, Text), since(3, Text),
        all(each![all(Text), all(each![all(I32), all(I64), since(2, I32), all(Text)])]),
    ]),
    api(ApiKey::WriteTxnMarkers, 1..=1, &[all(each![all(I64), all(I16), all(I8), all(each![all(Text), all(INTS)]), all(I32)])]),
    api(ApiKey::DescribeProducers, 0..=0, &[all(each![all(Text), all(INTS)])]),
    api(ApiKey::DescribeTransactions, 0..=0, &[all(Array(&Text))]),
    api(ApiKey::ListTransactions, 0..=2, &[all(Array(&Text)), all(Array(&I64)), since(1, I64), since(2, Text)]),
    api(ApiKey::OffsetForLeaderEpoch, 2..=4, &[since(3, I32), all(each![all(Text), all(each![all(I32), all(I32), all(I32)])])]),
    api(ApiKey::DescribeConfigs, 1..=4, &[all(each![all(I8), all(Text), all(Array(&Text))]), all(I8), since(3, I8)]),
    api(ApiKey::AlterConfigs, 0..=2, &[all(each![all(I8), all(Text), all(each![all(Text), all(Text)])]), all(I8)]),
    api(ApiKey::DescribeLogDirs, 1..=4, &[all(each![all(Text), all(INTS)])]),
    api(ApiKey::CreatePartitions, 0..=3, &[all(each![all(Text), all(I32), all(each![all(INTS)])]), all(I32), all(I8)]),
    api(ApiKey::IncrementalAlterConfigs, 0..=1, &[
        all(each![all(I8), all(Text), all(each![all(Text), all(I8), all(Text)])]), all(I8),
    ]),
    api(ApiKey::DescribeCluster, 0..=2, &[all(I8), since(1, I8), since(2, I8)]),
    api(ApiKey::ListConfigResources, 0..=1, &[since(1, Array(&I8))]),
    api(ApiKey::DescribeTopicPartitions, 0..=0, &[all(each![all(Text)]), all(I32), all(NullableStruct(&[all(Text), all(I32)]))]),
    api(ApiKey::AlterPartitionReassignments, 0..=1, &[
        all(I32), since(1, I8), all(each![all(Text), all(each![all(I32), all(INTS)])]),
    ]),
    api(ApiKey::ListPartitionReassignments, 0..=0, &[all(I32), all(each![all(Text), all(INTS)])]),
    api(ApiKey::DescribeAcls, 1..=3, ACL_FIELDS),
    api(ApiKey::CreateAcls, 1..=3, &[all(Array(&Struct(ACL_FIELDS)))]),
    api(ApiKey::DeleteAcls, 1..=3, &[all(Array(&Struct(ACL_FIELDS)))]),
];

const ACL_FIELDS: &[Field] = &[all(I8), all(Text), all(I8), all(Text), all(Text), all(I8), all(I8)];

/// Only with `--auth`. Otherwise anyone could set a password, and use it once logins are on.
#[rustfmt::skip]
const LOGIN_APIS: &[Api] = &[
    api(ApiKey::SaslHandshake, 0..=1, &[all(Text)]),
    api(ApiKey::SaslAuthenticate, 0..=2, &[all(Blob)]),
    api(ApiKey::DescribeUserScramCredentials, 0..=0, &[all(each![all(Text)])]),
    api(ApiKey::AlterUserScramCredentials, 0..=0, &[
        all(each![all(Text), all(I8)]), all(each![all(Text), all(I8), all(I32), all(Blob), all(Blob)]),
    ]),
    api(ApiKey::DescribeClientQuotas, 0..=1, &[all(each![all(Text), all(I8), all(Text)]), all(I8)]),
];
