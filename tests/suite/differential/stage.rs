//! Where a scene plays: it sends each request to both brokers, and judges the answers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Debug;
use std::ops::RangeBounds;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use serde_json::Value;
use siltlog_rig::wait_for;

use super::draw::{Dice, Draw, Topic, World};
use super::intended::{Case, INTENDED};
use super::pair::{Line, Pair};
use super::tree;
use crate::wire::{name, text};

/// Its name's end, its partition count and its settings.
type NewTopic<'a> = (&'a str, i32, &'a [(&'a str, &'a str)]);

pub struct Stage<'a> {
    pub pair: &'a mut Pair,
    pub dice: Dice,
    pub world: World,
    pub client_id: String,
    /// Noted on every request.
    pub quirk: Option<&'static str>,
    tally: &'a mut Tally,
    seed: u64,
    /// The last requests, each with Kafka's answer.
    recent: VecDeque<(String, Value, Value)>,
}

#[derive(Default)]
pub struct Tally {
    /// By API and version.
    pub sent: BTreeMap<(i16, i16), usize>,
    /// How often each intended difference was met.
    pub met: BTreeMap<&'static str, usize>,
    /// The kinds of difference that were not intended. The first of each has been printed.
    pub faults: BTreeSet<String>,
}

/// The brokers may no longer hold the same, so the scene cannot go on.
pub struct Parted;
pub type Played<T = ()> = Result<T, Parted>;
pub type Scene = fn(&mut Stage<'_>) -> Played;

/// One request, in each broker's ids.
pub struct Drawn<R> {
    pub requests: [R; 2],
    pub version: i16,
    quirks: Vec<&'static str>,
}

const RECENT: usize = 6;
const SHOWN_CHARS: usize = 1500;

impl<'a> Stage<'a> {
    pub fn play(pair: &'a mut Pair, tally: &'a mut Tally, seed: u64, name: &str, scene: Scene) {
        let dice = Dice::new(name.bytes().fold(seed, |hash, byte| hash.wrapping_mul(1009).wrapping_add(byte.into())));
        let world = World { prefix: format!("seed{seed}-{name}-"), ..World::default() };
        pair.lines = pair.new_lines();
        let mut stage =
            Self { pair, dice, world, client_id: "client".into(), quirk: None, tally, seed, recent: VecDeque::new() };
        let _ = stage.survey().and_then(|()| scene(&mut stage));
        if !stage.world.ids.is_empty() {
            stage.strike();
        }
    }

    /// Deletes the topics, or every answer that lists them would grow with each seed.
    fn strike(&mut self) {
        self.pair.await_metadata();
        for aside in &mut self.pair.asides {
            let topics = aside.call(&MetadataRequest::default().with_topics(None), 12).topics;
            let names = topics.into_iter().filter_map(|topic| topic.name).filter(|name| !name.starts_with("__"));
            aside.call(&DeleteTopicsRequest::default().with_topic_names(names.collect()).with_timeout_ms(60_000), 5);
        }
        self.pair.await_metadata();
    }

    /// Waits for Kafka after a change to topics, and learns which there are.
    pub fn settle(&mut self) -> Played {
        self.pair.await_metadata();
        self.survey()
    }

    fn survey(&mut self) -> Played {
        let (_, all) = self.ask_in(12..=12, |_| MetadataRequest::default().with_topics(None))?;
        let topics = all.topics.iter().map(|one| {
            (
                one.name.as_ref().unwrap().to_string(),
                Topic { id: one.topic_id, partitions: one.partitions.len() as i32 },
            )
        });
        self.world.topics = topics.filter(|(name, _)| name.starts_with(&self.world.prefix)).collect();
        self.world.ids.extend(self.world.topics.iter().map(|(name, topic)| (name.clone(), topic.id)));
        Ok(())
    }

    pub fn create(&mut self, topics: &[NewTopic]) -> Played {
        // Kafka reads one segment for each fetch, and begins another when records are dated a week apart.
        let one_segment = [("segment.ms", "9223372036854775807")];
        let setting =
            |(name, value): &(&str, &str)| new!(d, CreatableTopicConfig { name: text(name), value: Some(text(value)) });
        self.ask(|d| {
            let topics = topics.iter().map(|(suffix, partitions, settings)| {
                new!(
                    d,
                    CreatableTopic {
                        name: name(&d.own(suffix)),
                        num_partitions: *partitions,
                        replication_factor: 1,
                        configs: settings.iter().chain(&one_segment).map(setting).collect(),
                    }
                )
            });
            new!(d, CreateTopicsRequest { topics: topics.collect(), timeout_ms: 60_000 })
        })?;
        self.settle()
    }

    /// In any version. Returns the request and the answer that Kafka had; the answer is the default if it hung up.
    pub fn ask<R: Request + Debug>(&mut self, build: impl Fn(&Draw<'_>) -> R) -> Played<(R, R::Response)>
    where
        R::Response: Debug + Default,
    {
        self.ask_in(R::VERSIONS.min.., build)
    }

    pub fn ask_in<R: Request + Debug>(
        &mut self,
        versions: impl RangeBounds<i16>,
        build: impl Fn(&Draw<'_>) -> R,
    ) -> Played<(R, R::Response)>
    where
        R::Response: Debug + Default,
    {
        let drawn = self.draw(versions, build);
        let [kafka, siltlog] = &mut self.pair.lines;
        siltlog.send(&drawn.requests[1], drawn.version, &self.client_id);
        let theirs = wait_for("Kafka is ready for the request", || {
            kafka.send(&drawn.requests[0], drawn.version, &self.client_id);
            Some(kafka.receive::<R::Response>(drawn.version)).filter(|answer| !is_too_early(answer))
        });
        let ours = siltlog.receive(drawn.version);
        self.judge(drawn, [theirs, ours])
    }

    pub fn draw<R: Request>(&mut self, versions: impl RangeBounds<i16>, build: impl Fn(&Draw<'_>) -> R) -> Drawn<R> {
        let (dice, [first, last]) = (self.dice.fork(), self.pair.versions[&R::KEY]);
        let version = dice.pick(&Vec::from_iter((first..=last).filter(|version| versions.contains(version))));
        let draws = [None, Some(&self.pair.aliases)].map(|aliases| Draw {
            dice: dice.clone(),
            version,
            world: &self.world,
            aliases,
            quirks: Vec::from_iter(self.quirk).into(),
        });
        Drawn { requests: draws.each_ref().map(build), version, quirks: draws[0].quirks.take() }
    }

    /// Sends it on connections of its own, for an answer that may wait for later requests.
    pub fn begin<R: Request + Debug>(&mut self, drawn: &Drawn<R>) -> [Line; 2] {
        let mut lines = self.pair.new_lines();
        lines.iter_mut().zip(&drawn.requests).for_each(|(line, one)| line.send(one, drawn.version, &self.client_id));
        lines
    }

    pub fn finish<R: Request + Debug>(&mut self, drawn: Drawn<R>, lines: [Line; 2]) -> Played<(R, R::Response)>
    where
        R::Response: Debug + Default,
    {
        let answers = lines.map(|mut line| line.receive(drawn.version));
        self.judge(drawn, answers)
    }

    pub fn judge<R: Request + Debug, A: Debug + Default>(
        &mut self,
        drawn: Drawn<R>,
        answers: [Option<A>; 2],
    ) -> Played<(R, A)> {
        let Drawn { requests: [asked, _], version, quirks } = drawn;
        *self.tally.sent.entry((R::KEY, version)).or_default() += 1;
        let (api, request) = (ApiKey::try_from(R::KEY).unwrap(), tree::of(&asked));
        let [mut kafka, mut siltlog] = answers.each_ref().map(|one| one.as_ref().map_or("no answer".into(), tree::of));
        [&mut kafka, &mut siltlog].into_iter().for_each(|answer| self.drop_strangers(answer));
        let (title, mut has_parted) = (format!("{api:?} v{version} {quirks:?}"), false);
        for difference in self.pair.aliases.compare(&kafka, &siltlog) {
            let is_outcome = difference.path.ends_with("error_code") || difference.path.is_empty();
            let has_one_acted = is_outcome && (*difference.kafka == 0 || *difference.siltlog == 0);
            has_parted |= has_one_acted && !only_reads(api) && request["validate_only"] != true;
            let case = Case { api, version, request: &request, quirks: &quirks, difference: &difference };
            if let Some(intended) = INTENDED.iter().find(|one| (one.is_met)(&case)) {
                *self.tally.met.entry(intended.what).or_default() += 1;
                has_parted |= intended.parts;
                continue;
            }
            let [theirs, ours] = [difference.kafka, difference.siltlog].map(|value| show(&difference.path, value));
            let codes = if is_outcome { [&*theirs, &*ours] } else { [""; 2] };
            if self.tally.faults.insert(format!("{api:?} {} {codes:?} {quirks:?}", difference.path)) {
                let (path, seed, [request, kafka, siltlog]) =
                    (&difference.path, self.seed, [&request, &kafka, &siltlog].map(|tree| show("", tree)));
                println!(
                    "SILTLOG_SEEDS={seed}..{}: {title} {path}: Kafka has {theirs} and Siltlog {ours}\n{}  \
                     request: {request}\n    Kafka: {kafka}\n  Siltlog: {siltlog}\n",
                    seed + 1,
                    self.story(),
                );
            }
        }
        if !only_reads(api) {
            self.recent.push_back((title, request, kafka));
            self.recent.drain(..self.recent.len().saturating_sub(RECENT));
        }
        let [theirs, _] = answers;
        if has_parted { Err(Parted) } else { Ok((asked, theirs.unwrap_or_default())) }
    }

    fn story(&self) -> String {
        let line = |(title, request, answer): &(String, Value, Value)| {
            format!("  earlier: {title} {}\n       => {}\n", show("", request), show("", answer))
        };
        self.recent.iter().map(line).collect()
    }

    /// Takes Kafka's own topics, and what other scenes have left behind, out of the lists.
    fn drop_strangers(&self, tree: &mut Value) {
        let is_strange =
            |name: &str| name.starts_with("__") || name.starts_with("seed") && !name.starts_with(&self.world.prefix);
        let names = ["name", "resource_name", "group_id", "transactional_id"];
        match tree {
            Value::Array(items) => {
                items.retain(|item| !names.iter().any(|field| item[field].as_str().is_some_and(is_strange)));
                items.iter_mut().for_each(|item| self.drop_strangers(item));
            }
            Value::Object(fields) => fields.values_mut().for_each(|value| self.drop_strangers(value)),
            _ => {}
        }
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("SILTLOG_SEEDS={}..{} has come to a stop\n{}", self.seed, self.seed + 1, self.story());
        }
    }
}

/// A client would ask again.
fn is_too_early(answer: &impl Debug) -> bool {
    let (text, codes) = (format!("{answer:?}"), [Code::ConcurrentTransactions, Code::CoordinatorLoadInProgress]);
    codes.iter().any(|code| text.contains(&format!("error_code: {},", code.code())))
}

fn only_reads(api: ApiKey) -> bool {
    let name = format!("{api:?}");
    ["Describe", "List", "Fetch", "Find", "ApiVersions", "LeaderEpoch", "Metadata"]
        .iter()
        .any(|word| name.contains(word))
}

fn show(path: &str, value: &Value) -> String {
    let code =
        value.as_i64().filter(|_| path.ends_with("error_code")).and_then(|code| Code::try_from_code(code as i16));
    code.map_or_else(
        || value.to_string().replace('"', "").chars().take(SHOWN_CHARS).collect(),
        |code| format!("{code:?}"),
    )
}
