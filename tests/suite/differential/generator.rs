//! Generates the random contents of requests. Each request is generated twice from the same random numbers, once with
//! Kafka's ids and once with Siltlog's.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::{Deref, RangeBounds};

use kafka_protocol::messages::{BrokerId, ProducerId, TopicName};
use kafka_protocol::protocol::StrBytes;
use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::prelude::*;
use uuid::Uuid;

use super::brokers::KAFKA_ID;
use super::compare::{IdKind, IdMap};
use crate::wire::{name, text};

/// A seeded random number generator that can be used through a shared reference. A clone repeats the same numbers.
#[derive(Clone)]
pub struct SeededRng(RefCell<StdRng>);

/// Everything that is needed to generate one request for one broker.
pub struct Generator<'a> {
    pub rng: SeededRng,
    pub version: i16,
    pub namespace: &'a Namespace,
    /// Translates ids for Siltlog. It is `None` for Kafka's request, because scenarios keep Kafka's ids.
    pub id_map: Option<&'a IdMap>,
    /// Labels for what is unusual about the request, where its fields do not show it. `intended.rs` matches on them.
    pub tags: RefCell<Vec<&'static str>>,
}

/// The names and topics that belong to one run of a scenario.
#[derive(Default)]
pub struct Namespace {
    /// The prefix of every topic name, group id and transactional id that the scenario creates.
    pub prefix: String,
    /// The topics that exist now, by name.
    pub topics: BTreeMap<String, Topic>,
    /// The latest id of each topic, including topics that have been deleted.
    pub ids: BTreeMap<String, Uuid>,
}

/// A topic's id at Kafka, and its partition count.
#[derive(Clone, Copy)]
pub struct Topic {
    pub id: Uuid,
    pub partitions: i32,
}

impl SeededRng {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed).into())
    }

    /// Returns an independent generator. This one advances by a single draw, however much the new one is used.
    pub fn fork(&self) -> Self {
        Self::new(self.0.borrow_mut().random())
    }

    pub fn in_range<T: SampleUniform>(&self, range: impl SampleRange<T>) -> T {
        self.0.borrow_mut().random_range(range)
    }

    pub fn one_in(&self, times: u32) -> bool {
        self.in_range(0..times) == 0
    }

    pub fn coin_flip(&self) -> bool {
        self.one_in(2)
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.in_range(0..choices.len())].clone()
    }

    /// Returns `usual`, except that one time in twelve it returns one of `unusual`.
    pub fn usually<T: Clone>(&self, usual: T, unusual: &[T]) -> T {
        if self.one_in(12) { self.pick(unusual) } else { usual }
    }

    /// Returns from one to `most` different values.
    pub fn distinct<T: PartialEq>(&self, most: usize, mut draw: impl FnMut() -> T) -> Vec<T> {
        let mut values = Vec::new();
        for _ in 0..self.in_range(1..=most) {
            let value = draw();
            if !values.contains(&value) {
                values.push(value);
            }
        }
        values
    }

    /// Like [`Self::distinct`], but occasionally repeats the first value at the end.
    pub fn distinct_or_repeated<T: PartialEq + Clone>(&self, most: usize, draw: impl FnMut() -> T) -> Vec<T> {
        let mut values = self.distinct(most, draw);
        values.extend(self.one_in(24).then(|| values[0].clone()));
        values
    }
}

impl Namespace {
    pub fn name(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.prefix)
    }
}

impl Deref for Generator<'_> {
    type Target = SeededRng;

    fn deref(&self) -> &SeededRng {
        &self.rng
    }
}

impl Generator<'_> {
    /// Returns whether the request's version is in `versions`.
    pub fn version_in(&self, versions: impl RangeBounds<i16>) -> bool {
        versions.contains(&self.version)
    }

    pub fn tag(&self, tag: &'static str) {
        self.tags.borrow_mut().push(tag);
    }

    /// Returns a name in the scenario's namespace.
    pub fn prefixed(&self, suffix: &str) -> StrBytes {
        text(&self.namespace.name(suffix))
    }

    /// Translates one of Kafka's ids into the id that this request's broker knows.
    fn translate<T: ToString + std::str::FromStr>(&self, kind: IdKind, kafka_id: T) -> T {
        self.id_map.and_then(|id_map| id_map.siltlog_id(kind, kafka_id.to_string()).parse().ok()).unwrap_or(kafka_id)
    }

    pub fn broker(&self) -> BrokerId {
        self.translate(IdKind::Broker, KAFKA_ID).into()
    }

    pub fn producer(&self, kafka_id: i64) -> ProducerId {
        self.translate(IdKind::Producer, kafka_id).into()
    }

    pub fn member(&self, kafka_id: &str) -> StrBytes {
        text(&self.translate(IdKind::Member, kafka_id.to_owned()))
    }

    pub fn uuid(&self, kafka_id: Uuid) -> Uuid {
        self.translate(IdKind::Topic, kafka_id)
    }

    /// Returns the topic's id, or its last id if it was deleted. An unknown topic gets an id that no topic has.
    pub fn id_of(&self, topic: &str) -> Uuid {
        self.uuid(self.namespace.ids.get(topic).copied().unwrap_or(Uuid::from_u128(0xabcd + topic.len() as u128)))
    }

    /// Returns a topic name. It usually exists, but may be invalid, missing or deleted.
    pub fn topic(&self) -> TopicName {
        match self.in_range(0..24) {
            0 => name(self.pick(&["", "..", "no/slash"])),
            1 => self.prefixed("missing").into(),
            _ if self.namespace.topics.is_empty() => self.prefixed("missing").into(),
            2 => name(self.pick(&Vec::from_iter(self.namespace.ids.keys().map(String::as_str)))),
            _ => name(self.pick(&Vec::from_iter(self.namespace.topics.keys().map(String::as_str)))),
        }
    }

    /// Returns a partition index of `topic`, which is occasionally out of range.
    pub fn partition(&self, topic: &str) -> i32 {
        let count = self.namespace.topics.get(topic).map_or(1, |topic| topic.partitions);
        self.usually(self.in_range(0..count), &[count, -1])
    }

    /// Picks some topics and some partitions of each, and builds the request's entries for them.
    pub fn topics_with_partitions<P, T>(
        &self,
        mut partition_entry: impl FnMut(&str, i32) -> P,
        topic_entry: impl Fn(TopicName, Vec<P>) -> T,
    ) -> Vec<T> {
        let topics = self.distinct(2, || self.topic()).into_iter().map(|name| {
            let indexes = self.distinct_or_repeated(3, || self.partition(&name));
            if indexes[1..].contains(&indexes[0]) {
                self.tag("a partition twice");
            }
            let partitions = indexes.into_iter().map(|index| partition_entry(&name, index)).collect();
            topic_entry(name, partitions)
        });
        topics.collect()
    }
}
