//! Lists every intended difference from Kafka, with its reason. The test fails if it finds any other difference, or if
//! one of these never occurs.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ApiKey::{self, *};
use serde_json::Value;

use super::compare::{Difference, MIN_CLOCK_READING_MS};
use super::tree;

/// One intended difference, with the predicate that recognizes it.
pub struct Intended {
    /// What Siltlog does, and the reason.
    pub description: &'static str,
    /// Whether the difference ends the scenario, as any change does that only one of the brokers makes.
    pub diverges: bool,
    pub matches: fn(&Case<'_>) -> bool,
}

/// A difference that was found, with the request that caused it.
pub struct Case<'a> {
    pub api: ApiKey,
    pub version: i16,
    pub request: &'a Value,
    pub tags: &'a [&'static str],
    pub difference: &'a Difference<'a>,
}

const fn differs(description: &'static str, matches: fn(&Case<'_>) -> bool) -> Intended {
    Intended { description, diverges: false, matches }
}

const fn diverges(description: &'static str, matches: fn(&Case<'_>) -> bool) -> Intended {
    Intended { description, diverges: true, matches }
}

#[rustfmt::skip]
pub const INTENDED: &[Intended] = &[
    // The cluster.
    differs("Siltlog has fewer APIs, versions and features: none for replication, controllers, logins, share or streams groups",
        |c| c.api == ApiVersions && (c.is_missing() || c.path_ends("_epoch") || c.path_ends("max_version") && c.is_less())),
    differs("Siltlog's transactions are always at version 2",
        |c| c.path_is("supported_features.min_version") && *c.siltlog() == 2 || c.path_is("supported_features") && c.siltlog()["min_version"] == 2),
    differs("Siltlog reports no disk space, since its one log directory is a bucket",
        |c| c.api == DescribeLogDirs && c.path_ends("_bytes") && *c.siltlog() == -1),
    differs("Deleted records stop counting towards a partition's size at once, since Siltlog has no segment files to wait for",
        |c| c.path_ends("partition_size") && c.is_less()),
    differs("Siltlog creates a topic before it answers Metadata, since creating it takes only one commit",
        |c| c.api == Metadata && c.codes_are(Some(Code::UnknownTopicOrPartition), None) && c.request["allow_auto_topic_creation"] == true),
    differs("Siltlog answers for the names in a Metadata request that also has ids; Kafka drops them silently",
        |c| c.api == Metadata && c.path_is("topics") && c.is_extra() && tree::any(c.request, "topic_id", &|id| *id != NO_ID)),
    differs("Siltlog does not fail with UNKNOWN_SERVER_ERROR",
        |c| c.path_ends("error_code") && *c.kafka() == -1
            || c.api == DescribeTopicPartitions && tree::has(c.difference.ancestors[0][0], "error_code", -1)),

    // Topics and settings.
    differs("Siltlog accepts any replication factor, since the bucket provides durability",
        |c| c.codes_are(Some(Code::InvalidReplicationFactor), None) && c.request["topics"][0]["replication_factor"] == 3),
    differs("A topic that is given no replication factor reports several replicas, or tools would take it for unsafe",
        |c| c.path_ends("replication_factor") && *c.kafka() == 1 && c.siltlog().as_i64() >= Some(3) && tree::has(c.request, "replication_factor", -1)),
    differs("Siltlog accepts remote.storage.enable, since all of its storage is remote",
        |c| c.path_ends("error_code") && *c.kafka() == Code::InvalidConfig.code() && tree::has(c.request, "name", "remote.storage.enable")),
    differs("Siltlog keeps records forever by default, since they may be the only copy",
        |c| c.is_within("name", "retention.ms") && c.path_ends("configs.value") && *c.kafka() == "604800000" && *c.siltlog() == "-1"),
    differs("CreateTopics gives a value as it is stored and will be described; Kafka echoes what was sent",
        |c| c.api == CreateTopics && c.path_ends("configs.value") && c.is_within("config_source", 1) && normalize(c.kafka()) == normalize(c.siltlog())),
    differs("Siltlog has settings for repacking and for the bucket's storage class",
        |c| c.is_extra() && (c.siltlog()["name"] == "siltlog.repack" || c.siltlog()["name"] == "siltlog.storage.class")),
    differs("Siltlog has Confluent's settings for validating schemas",
        |c| c.is_extra() && c.siltlog()["name"].as_str().is_some_and(|name| name.ends_with(".schema.validation"))),
    differs("A topic's defaults are not a broker's settings, since they must be the same in every process",
        |c| c.difference.path.contains("synonyms") && !c.is_within("source", 1) && [c.kafka(), c.siltlog()].iter().all(|synonym| synonym["source"] != 1)
            || c.is_within("name", "min.insync.replicas") && c.path_ends("config_source") && *c.kafka() == 3),
    differs("For brokers, groups and client metrics, Siltlog describes only the settings that it has flags for",
        |c| c.api == DescribeConfigs && !c.is_within("resource_type", 2)
            && (c.is_missing() || ["value", "read_only", "config_source"].iter().any(|field| c.path_ends(field)))),
    differs("A node's settings cannot be altered, since they are its flags",
        |c| c.api == IncrementalAlterConfigs && c.is_within("resource_type", 4) && c.codes_are(None, Some(Code::InvalidRequest))),
    differs("Siltlog lists no loggers or groups as config resources, since they have no settings of their own",
        |c| c.api == ListConfigResources && c.is_missing() && [8, 32].iter().any(|kind| c.kafka()["resource_type"] == *kind)),

    // Records.
    differs("Siltlog refuses a batch whose offsets do not count up, since it stores batches as they came",
        |c| c.has_tag("offsets that do not count up") && c.codes_are(None, Some(Code::InvalidRecord))),
    differs("Siltlog refuses a flag that only a broker may set, which would misdate records or cut their tombstones' time short",
        |c| c.has_tag("the flag of log append time") && c.codes_are(None, Some(Code::InvalidTimestamp))
            || c.has_tag("the flag of a delete horizon") && c.codes_are(None, Some(Code::InvalidRecord))),
    differs("Siltlog refuses a producer id with no epoch, whose sequences Kafka stores and never checks",
        |c| c.has_tag("a producer without an epoch") && c.codes_are(None, Some(Code::InvalidRecord))),
    differs("Siltlog refuses bytes after the batch, which Kafka acknowledges and drops",
        |c| c.has_tag("a byte too many") && c.codes_are(None, Some(Code::InvalidRecord))),
    diverges("Siltlog stores both of two batches for one partition; Kafka drops the first silently",
        |c| c.has_tag("two batches for a partition") && c.is_extra()),
    diverges("A batch's max timestamp is that of its records even before 1970; Kafka sets it to -1",
        |c| c.path_ends("records.max_timestamp") && *c.kafka() == -1 && c.is_less()),
    differs("A repeated batch gets no log append time on a CreateTime topic; Kafka returns the batch's own timestamp there",
        |c| c.path_ends("log_append_time_ms") && *c.siltlog() == -1 && c.kafka().as_i64() < Some(MIN_CLOCK_READING_MS)),
    differs("After a refusal an unknown producer must start at sequence 0, or a later batch would overtake the resend",
        |c| c.has_tag("after a refusal") && c.codes_are(None, Some(Code::OutOfOrderSequenceNumber))),
    differs("Java's producer must always start at sequence 0, since it may still have batches at another node that can store them",
        |c| c.has_tag("from Java") && c.codes_are(None, Some(Code::OutOfOrderSequenceNumber))),
    differs("For the same reason Java's producer is told that an old batch is a duplicate, or it would renumber it and store it again",
        |c| c.has_tag("from Java") && c.codes_are(Some(Code::OutOfOrderSequenceNumber), Some(Code::DuplicateSequenceNumber))),
    differs("The record with the greatest timestamp is one that can be read; Kafka may name one that was deleted",
        |c| c.has_tag("the latest record of a trimmed partition") && ["offset", "timestamp", "leader_epoch"].iter().any(|field| c.path_ends(field))),
    differs("Siltlog spends a fetch's limit on whole batches; Kafka may spend what is left on part of one",
        |c| c.api == Fetch && c.path_ends("records") && c.is_extra() && c.request["max_bytes"] == 300 && size_bytes(c.difference.ancestors[0][1]) <= 300),
    differs("Siltlog declines fetch sessions, as a broker may, since any node answers for any partition",
        |c| c.path_is("session_id") && *c.siltlog() == 0),
    differs("Siltlog ignores the last fetched epoch, by which replicas find where their logs diverge",
        |c| c.api == Fetch && tree::has(c.request, "last_fetched_epoch", 1) && c.codes_are(Some(Code::OffsetOutOfRange), None)),
    differs("Siltlog answers each mention of a partition in a Fetch; Kafka drops all but the last silently",
        |c| c.api == Fetch && c.has_tag("a partition twice")),

    // Groups.
    differs("A pending member's id is not stored, so it neither creates a group nor keeps one from being empty",
        |c| c.has_tag("only a pending member") && (c.codes_are(None, Some(Code::GroupIdNotFound)) || c.path_ends("group_state"))),
    differs("Siltlog does not rebalance when a pending member leaves; Kafka does so needlessly",
        |c| c.has_tag("a pending member has left") && c.codes_are(Some(Code::RebalanceInProgress), None)),
    diverges("Siltlog rebalances when a static member rejoins with other topics; in Kafka it is not assigned them",
        |c| c.has_tag("a static member with another topic") && (c.path_is("generation_id") || c.path_is("skip_assignment"))),
    differs("Siltlog shows the client id of a member's last join; Kafka shows the first, even of an instance that is gone",
        |c| c.api == DescribeGroups && c.path_ends("client_id")),
    differs("Siltlog keeps a member's assignment through a rebalance that is cut short, since the member may still be reading it",
        |c| c.path_ends("member_assignment") && *c.kafka() == "" && !c.is_within("group_state", "Stable")),
    differs("Siltlog does not delete the offsets of a topic that a member is still assigned, subscribed or not",
        |c| c.api == OffsetDelete && c.codes_are(None, Some(Code::GroupSubscribedToTopic))),
    differs("A negative offset is not listed among a group's offsets, since that is how Siltlog stores a partition that has none",
        |c| c.api == OffsetFetch && c.is_missing() && (is_negative(&c.kafka()["committed_offset"])
            || c.kafka()["partitions"].as_array().is_some_and(|partitions| partitions.iter().all(|partition| is_negative(&partition["committed_offset"]))))),
    diverges("Generations go on counting when an empty group changes protocol, so that none can be mistaken for an old one",
        |c| c.has_tag("in another protocol") && c.path_is("generation_id")),
    differs("A member that waits for a partition gets a heartbeat interval of 250 ms, since the partition lies unread meanwhile",
        |c| c.path_is("heartbeat_interval_ms") && *c.siltlog() == 250),
    differs("A static member can join again under its own id; in Kafka one lost response locks it out of its own instance",
        |c| c.has_tag("a static member joins twice") && c.codes_are(Some(Code::UnreleasedInstanceId), None)),
    differs("A join replaces all of a member's settings; Kafka keeps what the member or its predecessor had set before",
        |c| c.path_ends("members.rack_id") && c.is_missing()),
    differs("Siltlog refuses a commit from before the member joined again, which would move offsets that it has since read",
        |c| c.api == OffsetCommit && c.version >= 9 && c.codes_are(None, Some(Code::StaleMemberEpoch))),
    differs("Siltlog fences a commit by its instance id in both protocols; Kafka ignores the instance id in KIP-848's protocol",
        |c| c.api == OffsetCommit && c.request["group_instance_id"].is_string() && c.has_tag("in a group of KIP-848")
            && [Code::UnknownMemberId, Code::FencedInstanceId].iter().any(|code| c.path_ends("error_code") && *c.siltlog() == code.code())),
    differs("Siltlog accepts a member's previous epoch until the epoch changes again, since forgetting it sooner would cost a write",
        |c| c.api == ConsumerGroupHeartbeat && c.codes_are(Some(Code::FencedMemberEpoch), None) && c.has_tag("its previous epoch")),
    differs("Siltlog tells a member that has missed an epoch what it is assigned, since that was in the lost response",
        |c| c.path_is("assignment") && c.is_extra() && c.has_tag("its previous epoch")),
    differs("Siltlog matches a pattern in the join itself, since it has every topic at hand; Kafka does that later, in another epoch",
        |c| c.has_tag("a pattern") && (c.path_is("assignment.topic_partitions") || c.path_is("member_epoch"))
            || c.has_tag("a pattern that Kafka has matched") && c.path_is("member_epoch")),
    differs("Siltlog assigns in the commit in which a member leaves, where Kafka waits for the next heartbeat",
        |c| c.api == ConsumerGroupDescribe && c.is_within("group_state", "Assigning")
            && (c.path_ends("group_state") || c.path_ends("assignment_epoch") || c.difference.path.contains("target_assignment"))),

    // Transactions.
    differs("A transaction's offsets are not stored in __consumer_offsets, so that topic is not listed",
        |c| c.api == DescribeTransactions && c.kafka()["topic"] == "__consumer_offsets"),
    differs("A write that is refused adds nothing to its transaction, since one commit does both",
        |c| c.has_tag("after a refused write") && (c.path_ends("transaction_state") || c.path_ends("start_time_ms") || c.path_ends("topics"))),
    differs("Siltlog refuses a batch with the sequence of one in the last transaction, which Kafka acknowledges and drops",
        |c| c.has_tag("a repeat from the last transaction") && c.api == Produce),
    differs("An offset is stable once a later commit has overtaken a transaction's, which can then no longer land",
        |c| c.has_tag("offsets may have been overtaken") && c.codes_are(Some(Code::UnstableOffsetCommit), None)),
    differs("Siltlog checks the transactional id of every write; Kafka checks only the first in a partition",
        |c| c.has_tag("another transactional id") && c.codes_are(None, Some(Code::InvalidProducerIdMapping))),
    differs("A zombie's InitProducerId changes nothing; in Kafka it aborts its successor's transaction",
        |c| c.has_tag("after a zombie's InitProducerId") && c.api == DescribeTransactions && c.is_within("transaction_state", "CompleteAbort")),
    differs("A transaction that was aborted with nothing in it has no start time of its own",
        |c| c.path_ends("transaction_start_time_ms") && c.is_within("transaction_state", "CompleteAbort") && *c.siltlog() == -1
            || c.api == ListTransactions && c.request["duration_filter"].as_i64() > Some(0) && c.siltlog()["transaction_state"] == "CompleteAbort"),
    differs("A partition knows a producer by its last batch; the producer is fenced through its transactional id, not by a marker",
        |c| c.api == DescribeProducers && (c.path_ends("coordinator_epoch") || c.kafka()["coordinator_epoch"] == 0
            || c.is_within("coordinator_epoch", 0) && !c.path_ends("current_txn_start_offset"))),
    differs("The last stable offset is never before the log's start, as Kafka's can be",
        |c| c.has_tag("trimmed within an open transaction") && c.path_ends("last_stable_offset") && *c.kafka() == 0),
    differs("An operator's abort ends the whole transaction and fences it; in Kafka the producer could still commit the rest",
        |c| c.has_tag("after an operator's abort") && (c.path_ends("transaction_state") || c.path_ends("producer_epoch") || c.path_ends("topics"))),
];

const NO_ID: &str = "00000000-0000-0000-0000-000000000000";

/// Normalizes a setting's value, so that different spellings of it are equal.
fn normalize(value: &Value) -> BTreeSet<String> {
    let item = |item: &str| item.parse::<f64>().map_or(item.to_lowercase(), |number| number.to_string());
    value.as_str().unwrap_or_default().split(',').map(str::trim).map(item).collect()
}

/// Returns the total size of the record batches in a Fetch response.
fn size_bytes(tree: &Value) -> i64 {
    match tree {
        Value::Array(items) => items.iter().map(size_bytes).sum(),
        Value::Object(fields) => {
            tree["length"].as_i64().map_or_else(|| fields.values().map(size_bytes).sum(), |length| 12 + length)
        }
        _ => 0,
    }
}

fn is_negative(number: &Value) -> bool {
    number.as_i64().is_some_and(|number| number < 0)
}

impl Case<'_> {
    fn kafka(&self) -> &Value {
        self.difference.kafka
    }

    fn siltlog(&self) -> &Value {
        self.difference.siltlog
    }

    fn path_is(&self, path: &str) -> bool {
        self.difference.path == path
    }

    fn path_ends(&self, field: &str) -> bool {
        self.difference.path.ends_with(field)
    }

    fn has_tag(&self, tag: &str) -> bool {
        self.tags.contains(&tag)
    }

    /// Returns whether only Kafka's response has the value.
    fn is_missing(&self) -> bool {
        self.siltlog().is_null()
    }

    /// Returns whether only Siltlog's response has the value.
    fn is_extra(&self) -> bool {
        self.kafka().is_null()
    }

    /// Returns whether Siltlog's number is less than Kafka's.
    fn is_less(&self) -> bool {
        self.siltlog().as_i64() < self.kafka().as_i64()
    }

    /// Returns whether a structure that encloses the difference in Kafka's response has `field` set to `value`.
    fn is_within(&self, field: &str, value: impl Into<Value>) -> bool {
        let value = value.into();
        self.difference.ancestors.iter().any(|[kafka, _]| kafka[field] == value)
    }

    /// Returns whether the difference is between these two error codes. `None` stands for success.
    fn codes_are(&self, kafka: Option<Code>, siltlog: Option<Code>) -> bool {
        let [kafka, siltlog] = [kafka, siltlog].map(|code| code.map_or(0, |code| code.code()));
        self.path_ends("error_code") && *self.kafka() == kafka && *self.siltlog() == siltlog
    }
}
