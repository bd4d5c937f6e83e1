//! Every difference from Kafka that is meant, and why. The test fails on any other, and if one of these is not met.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ApiKey::{self, *};
use serde_json::Value;

use super::compare::{CLOCKS_FROM_MS, Difference};
use super::tree;

pub struct Intended {
    /// What Siltlog does, and the reason.
    pub what: &'static str,
    /// Whether it ends the scene, as does any change that only one broker makes.
    pub parts: bool,
    pub is_met: fn(&Case<'_>) -> bool,
}

pub struct Case<'a> {
    pub api: ApiKey,
    pub version: i16,
    pub request: &'a Value,
    pub quirks: &'a [&'static str],
    pub difference: &'a Difference<'a>,
}

const fn differs(what: &'static str, is_met: fn(&Case<'_>) -> bool) -> Intended {
    Intended { what, parts: false, is_met }
}

const fn parts(what: &'static str, is_met: fn(&Case<'_>) -> bool) -> Intended {
    Intended { what, parts: true, is_met }
}

#[rustfmt::skip]
pub const INTENDED: &[Intended] = &[
    // The cluster.
    differs("It has fewer APIs, versions and features: none for replication, controllers, logins, share or streams groups",
        |c| c.api == ApiVersions && (c.is_missing() || c.ends("_epoch") || c.ends("max_version") && c.is_less())),
    differs("Its transactions are always at version 2",
        |c| c.at("supported_features.min_version") && *c.siltlog() == 2 || c.at("supported_features") && c.siltlog()["min_version"] == 2),
    differs("It has no limit of space to report, since its one log directory is a bucket",
        |c| c.api == DescribeLogDirs && c.ends("_bytes") && *c.siltlog() == -1),
    differs("Deleted records stop counting towards a partition's size at once, since it has no segment files to wait for",
        |c| c.ends("partition_size") && c.is_less()),
    differs("It creates a topic before it answers Metadata, since one commit does all of that",
        |c| c.api == Metadata && c.codes(Some(Code::UnknownTopicOrPartition), None) && c.request["allow_auto_topic_creation"] == true),
    differs("It answers for the names in a Metadata request that also has ids; Kafka drops them without a word",
        |c| c.api == Metadata && c.at("topics") && c.is_extra() && tree::any(c.request, "topic_id", &|id| *id != NO_ID)),
    differs("It does not fail with UNKNOWN_SERVER_ERROR",
        |c| c.ends("error_code") && *c.kafka() == -1
            || c.api == DescribeTopicPartitions && tree::has(c.difference.within[0][0], "error_code", -1)),

    // Topics and settings.
    differs("It takes any replication factor, since durability is the bucket's",
        |c| c.codes(Some(Code::InvalidReplicationFactor), None) && c.request["topics"][0]["replication_factor"] == 3),
    differs("A topic that is given no replication factor reports several replicas, or tools would take it for unsafe",
        |c| c.ends("replication_factor") && *c.kafka() == 1 && c.siltlog().as_i64() >= Some(3) && tree::has(c.request, "replication_factor", -1)),
    differs("It takes remote.storage.enable, since all of its storage is remote",
        |c| c.ends("error_code") && *c.kafka() == Code::InvalidConfig.code() && tree::has(c.request, "name", "remote.storage.enable")),
    differs("It keeps records for ever by default, since they may be the only copy",
        |c| c.is_within("name", "retention.ms") && c.ends("configs.value") && *c.kafka() == "604800000" && *c.siltlog() == "-1"),
    differs("CreateTopics gives a value as it is stored and will be described; Kafka echoes what was sent",
        |c| c.api == CreateTopics && c.ends("configs.value") && c.is_within("config_source", 1) && plain(c.kafka()) == plain(c.siltlog())),
    differs("It has a setting for the bucket's storage class",
        |c| c.is_extra() && c.siltlog()["name"] == "siltlog.storage.class"),
    differs("A topic's defaults are not a broker's settings, since they must be the same in every process",
        |c| c.difference.path.contains("synonyms") && !c.is_within("source", 1) && [c.kafka(), c.siltlog()].iter().all(|one| one["source"] != 1)
            || c.is_within("name", "min.insync.replicas") && c.ends("config_source") && *c.kafka() == 3),
    differs("Of the settings of brokers, groups and client metrics it describes only those that it has flags for",
        |c| c.api == DescribeConfigs && !c.is_within("resource_type", 2)
            && (c.is_missing() || ["value", "read_only", "config_source"].iter().any(|field| c.ends(field)))),
    differs("A node's settings cannot be altered, since they are its flags",
        |c| c.api == IncrementalAlterConfigs && c.is_within("resource_type", 4) && c.codes(None, Some(Code::InvalidRequest))),
    differs("It lists no loggers or groups among what has settings, since they have none of their own",
        |c| c.api == ListConfigResources && c.is_missing() && [8, 32].iter().any(|kind| c.kafka()["resource_type"] == *kind)),

    // Records.
    differs("It refuses a batch whose offsets do not count up, since it stores batches as they came",
        |c| c.has("offsets that do not count up") && c.codes(None, Some(Code::InvalidRecord))),
    differs("It refuses a flag that only a broker may set, which would misdate records or cut their tombstones' time short",
        |c| c.has("the flag of log append time") && c.codes(None, Some(Code::InvalidTimestamp))
            || c.has("the flag of a delete horizon") && c.codes(None, Some(Code::InvalidRecord))),
    differs("It refuses a producer id with no epoch, whose sequences Kafka stores and never checks",
        |c| c.has("a producer without an epoch") && c.codes(None, Some(Code::InvalidRecord))),
    differs("It refuses bytes after the batch, which Kafka acknowledges and drops",
        |c| c.has("a byte too many") && c.codes(None, Some(Code::InvalidRecord))),
    parts("It stores both of two batches for one partition; Kafka drops the first without a word",
        |c| c.has("two batches for a partition") && c.is_extra()),
    parts("A batch's greatest timestamp is its records' even before 1970, where Kafka makes it -1",
        |c| c.ends("records.max_timestamp") && *c.kafka() == -1 && c.is_less()),
    differs("A repeated batch gets no log append time on a CreateTime topic; Kafka passes off the batch's own time as one",
        |c| c.ends("log_append_time_ms") && *c.siltlog() == -1 && c.kafka().as_i64() < Some(CLOCKS_FROM_MS)),
    differs("After a refusal a producer that it does not know must start at 0, or a later batch would overtake the resend",
        |c| c.has("after a refusal") && c.codes(None, Some(Code::OutOfOrderSequenceNumber))),
    differs("Java's producer must always start at 0, since it may still have batches at another node that can store them",
        |c| c.has("from Java") && c.codes(None, Some(Code::OutOfOrderSequenceNumber))),
    differs("For the same reason it is told that an old batch is a duplicate, or it would renumber it and store it again",
        |c| c.has("from Java") && c.codes(Some(Code::OutOfOrderSequenceNumber), Some(Code::DuplicateSequenceNumber))),
    differs("The record with the greatest timestamp is one that can be read; Kafka may name one that was deleted",
        |c| c.has("the latest record of a trimmed partition") && ["offset", "timestamp", "leader_epoch"].iter().any(|field| c.ends(field))),
    differs("It spends a fetch's limit on whole batches; Kafka may spend what is left on part of one",
        |c| c.api == Fetch && c.ends("records") && c.is_extra() && c.request["max_bytes"] == 300 && size_bytes(c.difference.within[0][1]) <= 300),
    differs("It declines fetch sessions, as a broker may, since any node answers for any partition",
        |c| c.at("session_id") && *c.siltlog() == 0),
    differs("It ignores the last fetched epoch, by which replicas find where their logs diverge",
        |c| c.api == Fetch && tree::has(c.request, "last_fetched_epoch", 1) && c.codes(Some(Code::OffsetOutOfRange), None)),
    differs("It answers each mention of a partition in a Fetch; Kafka drops all but the last without a word",
        |c| c.api == Fetch && c.has("a partition twice")),

    // Groups.
    differs("Handing out a member id costs no write, so it neither makes a group nor keeps one from being empty",
        |c| c.has("only invited") && (c.codes(None, Some(Code::GroupIdNotFound)) || c.ends("group_state"))),
    differs("It does not rebalance when one leaves that never joined, as Kafka needlessly does",
        |c| c.has("an invited member has left") && c.codes(Some(Code::RebalanceInProgress), None)),
    parts("It rebalances when a static member comes back with other topics, which in Kafka it is then not assigned",
        |c| c.has("a successor with another topic") && (c.at("generation_id") || c.at("skip_assignment"))),
    differs("It shows the client id of a member's last join; Kafka shows the first, even of an instance that is gone",
        |c| c.api == DescribeGroups && c.ends("client_id")),
    differs("It keeps a member's assignment through a rebalance that is cut short, since the member may still be reading it",
        |c| c.ends("member_assignment") && *c.kafka() == "" && !c.is_within("group_state", "Stable")),
    differs("It does not delete the offsets of a topic that a member is still assigned, subscribed or not",
        |c| c.api == OffsetDelete && c.codes(None, Some(Code::GroupSubscribedToTopic))),
    differs("A negative offset is not listed among a group's, since that is how it stores a partition that has none",
        |c| c.api == OffsetFetch && c.is_missing() && (is_negative(&c.kafka()["committed_offset"])
            || c.kafka()["partitions"].as_array().is_some_and(|all| all.iter().all(|one| is_negative(&one["committed_offset"]))))),
    parts("Generations go on counting when an empty group changes protocol, so that none can be mistaken for an old one",
        |c| c.has("in another protocol") && c.at("generation_id")),
    differs("A member that waits for a partition is asked back in 250 ms, since the partition lies unread meanwhile",
        |c| c.at("heartbeat_interval_ms") && *c.siltlog() == 250),
    differs("A static member can join again under its own id; in Kafka one lost answer locks it out of its own instance",
        |c| c.has("its own successor") && c.codes(Some(Code::UnreleasedInstanceId), None)),
    differs("A join says all that a member wants; Kafka keeps what it or its predecessor had asked for before",
        |c| c.ends("members.rack_id") && c.is_missing()),
    differs("It refuses a commit from before the member joined again, which would move offsets that it has since read",
        |c| c.api == OffsetCommit && c.version >= 9 && c.codes(None, Some(Code::StaleMemberEpoch))),
    differs("It fences a commit by its instance id in both protocols; Kafka does not look at that in KIP-848's",
        |c| c.api == OffsetCommit && c.request["group_instance_id"].is_string() && c.has("in a group of KIP-848")
            && [Code::UnknownMemberId, Code::FencedInstanceId].iter().any(|code| c.ends("error_code") && *c.siltlog() == code.code())),
    differs("It takes a member's previous epoch until there is another, since forgetting it sooner would cost a write",
        |c| c.api == ConsumerGroupHeartbeat && c.codes(Some(Code::FencedMemberEpoch), None) && c.has("its previous epoch")),
    differs("It tells a member that has missed an epoch what it is assigned, since that was in the lost answer",
        |c| c.at("assignment") && c.is_extra() && c.has("its previous epoch")),
    differs("It matches a pattern in the join itself, since it has every topic at hand; Kafka does that later, in another epoch",
        |c| c.has("a pattern") && (c.at("assignment.topic_partitions") || c.at("member_epoch"))
            || c.has("a pattern that Kafka has matched") && c.at("member_epoch")),
    differs("It assigns in the commit in which a member leaves, where Kafka waits for the next heartbeat",
        |c| c.api == ConsumerGroupDescribe && c.is_within("group_state", "Assigning")
            && (c.ends("group_state") || c.ends("assignment_epoch") || c.difference.path.contains("target_assignment"))),

    // Transactions.
    differs("A transaction's offsets are in no topic",
        |c| c.api == DescribeTransactions && c.kafka()["topic"] == "__consumer_offsets"),
    differs("A write that is refused adds nothing to its transaction, since one commit does both",
        |c| c.has("after a refused write") && (c.ends("transaction_state") || c.ends("start_time_ms") || c.ends("topics"))),
    differs("It refuses a batch with the sequence of one in the last transaction, which Kafka acknowledges and drops",
        |c| c.has("a repeat from the last transaction") && c.api == Produce),
    differs("An offset is stable once a later commit has overtaken a transaction's, which can then no longer land",
        |c| c.has("offsets may have been overtaken") && c.codes(Some(Code::UnstableOffsetCommit), None)),
    differs("It checks the transactional id of every write; Kafka checks only the first in a partition",
        |c| c.has("another transactional id") && c.codes(None, Some(Code::InvalidProducerIdMapping))),
    differs("A zombie's InitProducerId changes nothing; in Kafka it aborts its successor's transaction",
        |c| c.has("after a zombie's InitProducerId") && c.api == DescribeTransactions && c.is_within("transaction_state", "CompleteAbort")),
    differs("A transaction that was aborted with nothing in it has no start time of its own",
        |c| c.ends("transaction_start_time_ms") && c.is_within("transaction_state", "CompleteAbort") && *c.siltlog() == -1
            || c.api == ListTransactions && c.request["duration_filter"].as_i64() > Some(0) && c.siltlog()["transaction_state"] == "CompleteAbort"),
    differs("A partition knows a producer by its last batch; the transactional id, not a marker, fences it",
        |c| c.api == DescribeProducers && (c.ends("coordinator_epoch") || c.kafka()["coordinator_epoch"] == 0
            || c.is_within("coordinator_epoch", 0) && !c.ends("current_txn_start_offset"))),
    differs("The last stable offset is never before the log's start, as Kafka's can be",
        |c| c.has("trimmed within an open transaction") && c.ends("last_stable_offset") && *c.kafka() == 0),
    differs("An operator's abort ends the whole transaction and fences it; in Kafka the producer could still commit the rest",
        |c| c.has("after an operator's abort") && (c.ends("transaction_state") || c.ends("producer_epoch") || c.ends("topics"))),
];

const NO_ID: &str = "00000000-0000-0000-0000-000000000000";

/// A setting's value, whichever way it was written.
fn plain(value: &Value) -> BTreeSet<String> {
    let item = |item: &str| item.parse::<f64>().map_or(item.to_lowercase(), |number| number.to_string());
    value.as_str().unwrap_or_default().split(',').map(str::trim).map(item).collect()
}

/// Of the batches in a Fetch answer.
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

    fn at(&self, path: &str) -> bool {
        self.difference.path == path
    }

    fn ends(&self, field: &str) -> bool {
        self.difference.path.ends_with(field)
    }

    fn has(&self, quirk: &str) -> bool {
        self.quirks.contains(&quirk)
    }

    fn is_missing(&self) -> bool {
        self.siltlog().is_null()
    }

    fn is_extra(&self) -> bool {
        self.kafka().is_null()
    }

    fn is_less(&self) -> bool {
        self.siltlog().as_i64() < self.kafka().as_i64()
    }

    /// Whether one of the structures round it in Kafka's answer has this field.
    fn is_within(&self, field: &str, value: impl Into<Value>) -> bool {
        let value = value.into();
        self.difference.within.iter().any(|[kafka, _]| kafka[field] == value)
    }

    /// `None` is success.
    fn codes(&self, kafka: Option<Code>, siltlog: Option<Code>) -> bool {
        let [kafka, siltlog] = [kafka, siltlog].map(|code| code.map_or(0, |code| code.code()));
        self.ends("error_code") && *self.kafka() == kafka && *self.siltlog() == siltlog
    }
}
