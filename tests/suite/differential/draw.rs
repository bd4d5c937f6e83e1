//! What a request is drawn from. It is drawn twice with the same dice, once in each broker's ids.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::{Deref, RangeBounds};

use kafka_protocol::messages::{BrokerId, ProducerId, TopicName};
use kafka_protocol::protocol::StrBytes;
use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::prelude::*;
use uuid::Uuid;

use super::compare::{Aliases, Id};
use super::pair::KAFKA_ID;
use crate::wire::{name, text};

#[derive(Clone)]
pub struct Dice(RefCell<StdRng>);

pub struct Draw<'a> {
    pub dice: Dice,
    pub version: i16,
    pub world: &'a World,
    /// Absent for Kafka, whose ids the scenes think in.
    pub aliases: Option<&'a Aliases>,
    /// What is odd about the request, where its fields do not show that.
    pub quirks: RefCell<Vec<&'static str>>,
}

/// What every scene knows.
#[derive(Default)]
pub struct World {
    /// Begins every name that the scene makes.
    pub prefix: String,
    /// Those that exist.
    pub topics: BTreeMap<String, Topic>,
    /// Also of deleted ones.
    pub ids: BTreeMap<String, Uuid>,
}

#[derive(Clone, Copy)]
pub struct Topic {
    pub id: Uuid,
    pub partitions: i32,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed).into())
    }

    /// Dice whose use leaves these as they are.
    pub fn fork(&self) -> Self {
        Self::new(self.0.borrow_mut().random())
    }

    pub fn within<T: SampleUniform>(&self, range: impl SampleRange<T>) -> T {
        self.0.borrow_mut().random_range(range)
    }

    pub fn one_in(&self, times: u32) -> bool {
        self.within(0..times) == 0
    }

    pub fn flip(&self) -> bool {
        self.one_in(2)
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.within(0..choices.len())].clone()
    }

    /// `usual`, or now and then one of `odd`.
    pub fn mostly<T: Clone>(&self, usual: T, odd: &[T]) -> T {
        if self.one_in(12) { self.pick(odd) } else { usual }
    }

    /// From one to `most` values, all different.
    pub fn distinct<T: PartialEq>(&self, most: usize, mut draw: impl FnMut() -> T) -> Vec<T> {
        let mut values = Vec::new();
        for _ in 0..self.within(1..=most) {
            let value = draw();
            if !values.contains(&value) {
                values.push(value);
            }
        }
        values
    }

    /// As [`Self::distinct`], but now and then with the first one again.
    pub fn some<T: PartialEq + Clone>(&self, most: usize, draw: impl FnMut() -> T) -> Vec<T> {
        let mut values = self.distinct(most, draw);
        values.extend(self.one_in(24).then(|| values[0].clone()));
        values
    }
}

impl World {
    pub fn name(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.prefix)
    }
}

impl Deref for Draw<'_> {
    type Target = Dice;

    fn deref(&self) -> &Dice {
        &self.dice
    }
}

impl Draw<'_> {
    pub fn is_in(&self, versions: impl RangeBounds<i16>) -> bool {
        versions.contains(&self.version)
    }

    pub fn note(&self, quirk: &'static str) {
        self.quirks.borrow_mut().push(quirk);
    }

    pub fn own(&self, suffix: &str) -> StrBytes {
        text(&self.world.name(suffix))
    }

    fn alias<T: ToString + std::str::FromStr>(&self, kind: Id, kafkas: T) -> T {
        self.aliases.and_then(|aliases| aliases.ours(kind, kafkas.to_string()).parse().ok()).unwrap_or(kafkas)
    }

    pub fn broker(&self) -> BrokerId {
        self.alias(Id::Broker, KAFKA_ID).into()
    }

    pub fn producer(&self, kafkas: i64) -> ProducerId {
        self.alias(Id::Producer, kafkas).into()
    }

    pub fn member(&self, kafkas: &str) -> StrBytes {
        text(&self.alias(Id::Member, kafkas.to_owned()))
    }

    pub fn uuid(&self, kafkas: Uuid) -> Uuid {
        self.alias(Id::Topic, kafkas)
    }

    /// The id that the topic has, or last had, or else one that no topic has.
    pub fn id_of(&self, topic: &str) -> Uuid {
        self.uuid(self.world.ids.get(topic).copied().unwrap_or(Uuid::from_u128(0xabcd + topic.len() as u128)))
    }

    /// Most often one that exists.
    pub fn topic(&self) -> TopicName {
        match self.within(0..24) {
            0 => name(self.pick(&["", "..", "no/slash"])),
            1 => self.own("missing").into(),
            _ if self.world.topics.is_empty() => self.own("missing").into(),
            2 => name(self.pick(&Vec::from_iter(self.world.ids.keys().map(String::as_str)))),
            _ => name(self.pick(&Vec::from_iter(self.world.topics.keys().map(String::as_str)))),
        }
    }

    pub fn partition(&self, topic: &str) -> i32 {
        let count = self.world.topics.get(topic).map_or(1, |topic| topic.partitions);
        self.mostly(self.within(0..count), &[count, -1])
    }

    /// Some topics, each with some of its partitions.
    pub fn spread<P, T>(&self, mut each: impl FnMut(&str, i32) -> P, topic: impl Fn(TopicName, Vec<P>) -> T) -> Vec<T> {
        let topics = self.distinct(2, || self.topic()).into_iter().map(|name| {
            let indexes = self.some(3, || self.partition(&name));
            if indexes[1..].contains(&indexes[0]) {
                self.note("a partition twice");
            }
            let partitions = indexes.into_iter().map(|index| each(&name, index)).collect();
            topic(name, partitions)
        });
        topics.collect()
    }
}
