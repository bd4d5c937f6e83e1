//! Topic settings, with Kafka's names, ranges and meanings.

use std::collections::BTreeMap;

use crate::StorageClass;

/// A topic's settings: those that were set on it, and the parsed values that the write path and the compactor need.
#[derive(Debug, Clone, PartialEq)]
pub struct TopicConfig {
    overrides: BTreeMap<String, String>,
    pub max_batch_bytes: usize,
    pub max_decompressed_record_bytes: usize,
    pub log_append_time: bool,
    pub compacts: bool,
    pub deletes: bool,
    pub max_past_ms: i64,
    pub max_future_ms: i64,
    /// The retention limits that are in force. Each is `None` if its setting is negative, or the cleanup policy lacks
    /// `delete`.
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub storage_class: StorageClass,
    pub repacks: bool,
    pub validates_keys: bool,
    pub validates_values: bool,
}

/// Describes one topic setting.
#[derive(Debug)]
pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    pub kind: SettingType,
    pub meaning: &'static str,
}

/// The values that a setting accepts.
#[derive(Debug, Clone, Copy)]
pub enum SettingType {
    Bool,
    /// A whole number between these two, inclusive.
    Int(i32, i32),
    /// A whole number that is at least this one.
    Long(i64),
    /// A number from 0 to 1.
    Ratio,
    OneOf(&'static [&'static str]),
    /// A comma-separated list of these words. If no words are given, it is a list of replicas.
    ListOf(&'static [&'static str]),
}

/// The key under which a topic's stored settings hold the replication factor that a Kafka client asked for. It is not
/// one of [`SETTINGS`], because a tool that manages a topic's settings would take it for one that it must remove.
pub const REPLICATION_FACTOR_KEY: &str = "siltlog.replication.factor";
pub const DEFAULT_REPLICATION_FACTOR: u16 = 3;
/// Every Metadata answer lists this many brokers twice for each partition, so it must be bounded.
pub const MAX_REPLICATION_FACTOR: u16 = 64;

pub const KEY_SCHEMA_VALIDATION: &str = "confluent.key.schema.validation";
pub const VALUE_SCHEMA_VALIDATION: &str = "confluent.value.schema.validation";

const NEVER: &str = "9223372036854775807";
const NO_MEANING: &str = "Accepted for Kafka's tools and libraries; has no meaning here.";
const MIN_IN_SYNC: &str = "Has no effect on writes, whose durability is the bucket's. A topic that was given no replication factor reports more replicas than this.";
const MAX_VALUE_BYTES: usize = 16 << 10;

const fn setting(name: &'static str, default: &'static str, kind: SettingType, meaning: &'static str) -> Setting {
    Setting { name, default, kind, meaning }
}

/// Every topic setting, sorted by name.
#[rustfmt::skip]
pub const SETTINGS: &[Setting] = &[
    setting("cleanup.policy", "delete", SettingType::ListOf(&["compact", "delete"]), "With compact, the latest record of each key is kept. With delete, retention applies and the topic can be trimmed."),
    setting("compression.gzip.level", "-1", SettingType::Int(-1, 9), NO_MEANING),
    setting("compression.lz4.level", "9", SettingType::Int(1, 17), NO_MEANING),
    setting("compression.type", "producer", SettingType::OneOf(&["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"]), NO_MEANING),
    setting("compression.zstd.level", "3", SettingType::Int(-131072, 22), NO_MEANING),
    setting(KEY_SCHEMA_VALIDATION, "false", SettingType::Bool, "Whether each key that is not null must be encoded with a schema of the subject TOPIC-key."),
    setting(VALUE_SCHEMA_VALIDATION, "false", SettingType::Bool, "Whether each value that is not null must be encoded with a schema of the subject TOPIC-value."),
    setting("delete.retention.ms", "86400000", SettingType::Long(0), "How long a tombstone stays after key compaction has removed the records before it."),
    setting("errors.deadletterqueue.group.enable", "false", SettingType::Bool, NO_MEANING),
    setting("file.delete.delay.ms", "60000", SettingType::Long(0), NO_MEANING),
    setting("flush.messages", NEVER, SettingType::Long(1), NO_MEANING),
    setting("flush.ms", NEVER, SettingType::Long(0), NO_MEANING),
    setting("follower.replication.throttled.replicas", "", SettingType::ListOf(&[]), NO_MEANING),
    setting("index.interval.bytes", "4096", SettingType::Int(0, i32::MAX), NO_MEANING),
    setting("leader.replication.throttled.replicas", "", SettingType::ListOf(&[]), NO_MEANING),
    setting("local.retention.bytes", "-2", SettingType::Long(-2), NO_MEANING),
    setting("local.retention.ms", "-2", SettingType::Long(-2), NO_MEANING),
    setting("max.compaction.lag.ms", NEVER, SettingType::Long(1), "How old a record may get before key compaction comes to it, whatever the dirty ratio."),
    setting("max.decompressed.message.bytes", "2147483639", SettingType::Int(1, i32::MAX - 8), "The largest record in a compressed batch, after decompression."),
    setting("max.message.bytes", "1048588", SettingType::Int(0, i32::MAX), "The largest record batch, after compression."),
    setting("message.timestamp.after.max.ms", "3600000", SettingType::Long(0), "How far in the future a CreateTime record may be dated."),
    setting("message.timestamp.before.max.ms", NEVER, SettingType::Long(0), "How far in the past a CreateTime record may be dated."),
    setting("message.timestamp.type", "CreateTime", SettingType::OneOf(&["CreateTime", "LogAppendTime"]), "Whether records keep the producer's timestamp or get the writer's."),
    setting("min.cleanable.dirty.ratio", "0.5", SettingType::Ratio, "How much of a partition must be new before key compaction runs."),
    setting("min.compaction.lag.ms", "0", SettingType::Long(0), "How old a record must be before it takes part in key compaction."),
    setting("min.insync.replicas", "1", SettingType::Int(1, i32::MAX), MIN_IN_SYNC),
    setting("preallocate", "false", SettingType::Bool, NO_MEANING),
    setting("remote.copy.lag.bytes", "-1", SettingType::Long(-1), NO_MEANING),
    setting("remote.copy.lag.ms", "0", SettingType::Long(-1), NO_MEANING),
    setting("remote.log.copy.disable", "false", SettingType::Bool, NO_MEANING),
    setting("remote.log.delete.on.disable", "false", SettingType::Bool, NO_MEANING),
    setting("remote.storage.enable", "false", SettingType::Bool, NO_MEANING),
    setting("retention.bytes", "-1", SettingType::Long(i64::MIN), "How many bytes of batches each partition keeps; -1 is no limit."),
    setting("retention.ms", "-1", SettingType::Long(-1), "How long records are kept, by their timestamps; -1 is for ever."),
    setting("segment.bytes", "1073741824", SettingType::Int(1 << 20, i32::MAX), NO_MEANING),
    setting("segment.index.bytes", "10485760", SettingType::Int(4, i32::MAX), NO_MEANING),
    setting("segment.jitter.ms", "0", SettingType::Long(0), NO_MEANING),
    setting("segment.ms", "604800000", SettingType::Long(1), NO_MEANING),
    setting("siltlog.repack", "true", SettingType::Bool, "Whether finished segments are repacked, which makes them smaller and lets a look-up by key skip most of them."),
    setting("siltlog.storage.class", "STANDARD", SettingType::OneOf(&StorageClass::NAMES), "The S3 storage class of segments that will not be merged again. Has no meaning on a directory."),
    setting("unclean.leader.election.enable", "false", SettingType::Bool, NO_MEANING),
];

impl Setting {
    pub fn named(name: &str) -> Option<&'static Self> {
        SETTINGS.iter().find(|setting| setting.name == name)
    }

    /// Returns the value as it is stored. The error says what a valid value looks like.
    pub fn normalise(&self, value: &str) -> Result<String, String> {
        if value.len() > MAX_VALUE_BYTES {
            return Err(format!("at most {MAX_VALUE_BYTES} bytes long"));
        }
        let value = value.trim();
        let number = |least: i64, most: i64| match value.parse::<i64>() {
            Ok(number) if (least..=most).contains(&number) => Ok(number.to_string()),
            _ if least == i64::MIN => Err("a whole number".to_owned()),
            _ if most == i64::MAX => Err(format!("a whole number, at least {least}")),
            _ => Err(format!("a whole number from {least} to {most}")),
        };
        match self.kind {
            SettingType::Bool => {
                value.to_ascii_lowercase().parse::<bool>().map(|on| on.to_string()).map_err(|_| "true or false".into())
            }
            SettingType::Int(..) if self.name == "compression.gzip.level" && value.parse() == Ok(0) => {
                Err("-1, or from 1 to 9".into())
            }
            SettingType::Int(least, most) => number(least.into(), most.into()),
            SettingType::Long(least) => number(least, i64::MAX),
            SettingType::Ratio => match value.parse::<f64>() {
                Ok(ratio) if (0.0..=1.0).contains(&ratio) => Ok(format!("{ratio:?}")),
                _ => Err("a number from 0 to 1".into()),
            },
            SettingType::OneOf(words) if words.contains(&value) => Ok(value.into()),
            SettingType::OneOf(words) => Err(format!("one of {}", words.join(", "))),
            SettingType::ListOf([]) if value == "*" || list_items(value).all(is_replica) => {
                Ok(Vec::from_iter(list_items(value)).join(","))
            }
            SettingType::ListOf([]) => Err("* or a comma-separated list of PARTITION:BROKER".into()),
            SettingType::ListOf(words) => {
                let mut items = Vec::new();
                for item in value.split(',').map(str::trim).filter(|_| !value.is_empty()) {
                    if !words.contains(&item) {
                        return Err(format!("a comma-separated list of {}", words.join(" and ")));
                    }
                    if !items.contains(&item) {
                        items.push(item);
                    }
                }
                Ok(items.join(","))
            }
        }
    }
}

fn is_replica(item: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|c| c.is_ascii_digit());
    item.split_once(':').is_some_and(|(partition, broker)| is_number(partition) && is_number(broker))
}

/// The non-empty items of a comma-separated list.
pub fn list_items(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').map(str::trim).filter(|item| !item.is_empty())
}

impl TopicConfig {
    pub fn new(overrides: BTreeMap<String, String>) -> Self {
        let value = |name| effective(&overrides, name);
        let policy = |word| list_items(value("cleanup.policy")).any(|item| item == word);
        let limit = |name| Some(number(&overrides, name)).filter(|limit| *limit >= 0 && policy("delete"));
        Self {
            retention_ms: limit("retention.ms"),
            retention_bytes: limit("retention.bytes").map(|limit| limit as u64),
            storage_class: StorageClass::named(value("siltlog.storage.class")).unwrap_or_default(),
            max_batch_bytes: number(&overrides, "max.message.bytes") as usize,
            max_decompressed_record_bytes: number(&overrides, "max.decompressed.message.bytes") as usize,
            log_append_time: value("message.timestamp.type") == "LogAppendTime",
            compacts: policy("compact"),
            deletes: policy("delete"),
            max_past_ms: number(&overrides, "message.timestamp.before.max.ms"),
            max_future_ms: number(&overrides, "message.timestamp.after.max.ms"),
            repacks: value("siltlog.repack") == "true",
            validates_keys: value(KEY_SCHEMA_VALIDATION) == "true",
            validates_values: value(VALUE_SCHEMA_VALIDATION) == "true",
            overrides,
        }
    }

    /// The settings that were set on this topic, and its [`REPLICATION_FACTOR_KEY`] if it has one.
    pub fn overrides(&self) -> &BTreeMap<String, String> {
        &self.overrides
    }

    /// The value that is in force for one of [`SETTINGS`]. Panics for any other name that has not been set.
    pub fn value(&self, name: &str) -> &str {
        effective(&self.overrides, name)
    }

    /// The word that must be added to `cleanup.policy` before the setting `name` has any effect.
    pub fn missing_policy(&self, name: &str) -> Option<&'static str> {
        match name {
            "retention.ms" | "retention.bytes" => (!self.deletes).then_some("delete"),
            "delete.retention.ms" | "max.compaction.lag.ms" | "min.cleanable.dirty.ratio" | "min.compaction.lag.ms" => {
                (!self.compacts).then_some("compact")
            }
            _ => None,
        }
    }

    /// How many replicas Kafka clients are told that each partition has. Durability is the bucket's whatever this says,
    /// so unless a client has chosen the number, it is one at which tools find the topic safe.
    pub fn replication_factor(&self) -> u16 {
        let chosen = self.overrides.get(REPLICATION_FACTOR_KEY).and_then(|factor| factor.parse().ok());
        let safe = || self.number("min.insync.replicas").saturating_add(1).max(DEFAULT_REPLICATION_FACTOR.into());
        chosen.unwrap_or_else(safe).clamp(1, MAX_REPLICATION_FACTOR.into()) as u16
    }

    pub fn validates_schemas(&self) -> bool {
        self.validates_keys || self.validates_values
    }

    pub fn min_dirty_ratio(&self) -> f64 {
        self.value("min.cleanable.dirty.ratio").parse().unwrap_or(0.5)
    }

    /// Like [`Self::value`], for a setting that is a whole number.
    pub fn number(&self, name: &str) -> i64 {
        number(&self.overrides, name)
    }
}

fn default(name: &str) -> &'static str {
    Setting::named(name).expect("callers name only known settings").default
}

fn effective<'a>(overrides: &'a BTreeMap<String, String>, name: &str) -> &'a str {
    overrides.get(name).map_or_else(|| default(name), String::as_str)
}

fn number(overrides: &BTreeMap<String, String>, name: &str) -> i64 {
    effective(overrides, name).parse().or_else(|_| default(name).parse()).expect("the setting's default is a number")
}
