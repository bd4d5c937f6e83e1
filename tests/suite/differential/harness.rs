//! The harness that runs a scenario. It sends each request to both brokers and compares their responses.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Debug;
use std::ops::RangeBounds;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use serde_json::Value;
use siltlog_rig::wait_for;

use super::brokers::{Brokers, Connection};
use super::generator::{Generator, Namespace, SeededRng, Topic};
use super::intended::{Case, INTENDED};
use super::tree;
use crate::wire::{name, text};

/// A topic to create: the suffix of its name, its partition count and its settings.
type NewTopic<'a> = (&'a str, i32, &'a [(&'a str, &'a str)]);

/// The state of one run of one scenario.
pub struct Harness<'a> {
    pub brokers: &'a mut Brokers,
    pub rng: SeededRng,
    pub namespace: Namespace,
    pub client_id: String,
    /// A label that is attached to every request while it is set. See [`Generator::tags`].
    pub tag: Option<&'static str>,
    stats: &'a mut Stats,
    seed: u64,
    /// The last few requests that could change something, each with a title and Kafka's response. A failure prints
    /// them.
    recent: VecDeque<(String, Value, Value)>,
}

/// What all the scenarios have sent and found.
#[derive(Default)]
pub struct Stats {
    /// How many requests were sent, by API key and version.
    pub sent: BTreeMap<(i16, i16), usize>,
    /// How often each intended difference occurred.
    pub occurrences: BTreeMap<&'static str, usize>,
    /// The kinds of difference that are not intended. The first case of each kind has been printed.
    pub unintended: BTreeSet<String>,
}

/// The two brokers may no longer have the same state, so the scenario cannot continue.
pub struct Diverged;
pub type ScenarioResult<T = ()> = Result<T, Diverged>;
/// A sequence of requests.
pub type Scenario = fn(&mut Harness<'_>) -> ScenarioResult;

/// The same request twice, with Kafka's ids and with Siltlog's.
pub struct RequestPair<R> {
    pub requests: [R; 2],
    pub version: i16,
    tags: Vec<&'static str>,
}

const RECENT_REQUESTS: usize = 6;
const MAX_SHOWN_CHARS: usize = 1500;

impl<'a> Harness<'a> {
    /// Runs a scenario until it ends or the brokers diverge. Its random numbers depend on both `seed` and `name`.
    pub fn run(brokers: &'a mut Brokers, stats: &'a mut Stats, seed: u64, name: &str, scenario: Scenario) {
        let rng =
            SeededRng::new(name.bytes().fold(seed, |hash, byte| hash.wrapping_mul(1009).wrapping_add(byte.into())));
        let namespace = Namespace { prefix: format!("seed{seed}-{name}-"), ..Namespace::default() };
        brokers.connections = brokers.new_connections();
        let mut harness = Self {
            brokers,
            rng,
            namespace,
            client_id: "client".into(),
            tag: None,
            stats,
            seed,
            recent: VecDeque::new(),
        };
        let _ = harness.refresh_topics().and_then(|()| scenario(&mut harness));
        if !harness.namespace.ids.is_empty() {
            harness.delete_all_topics();
        }
    }

    /// Deletes all topics. Otherwise every response that lists topics would grow with each seed.
    fn delete_all_topics(&mut self) {
        self.brokers.await_metadata();
        for wire in &mut self.brokers.control {
            let topics = wire.call(&MetadataRequest::default().with_topics(None), 12).topics;
            let names = topics.into_iter().filter_map(|topic| topic.name).filter(|name| !name.starts_with("__"));
            wire.call(&DeleteTopicsRequest::default().with_topic_names(names.collect()).with_timeout_ms(60_000), 5);
        }
        self.brokers.await_metadata();
    }

    /// Waits until Kafka has applied a change to its topics, and then reads the list of topics again.
    pub fn await_topics(&mut self) -> ScenarioResult {
        self.brokers.await_metadata();
        self.refresh_topics()
    }

    fn refresh_topics(&mut self) -> ScenarioResult {
        let (_, metadata) = self.call_in(12..=12, |_| MetadataRequest::default().with_topics(None))?;
        let topics = metadata.topics.iter().map(|topic| {
            (
                topic.name.as_ref().unwrap().to_string(),
                Topic { id: topic.topic_id, partitions: topic.partitions.len() as i32 },
            )
        });
        self.namespace.topics = topics.filter(|(name, _)| name.starts_with(&self.namespace.prefix)).collect();
        self.namespace.ids.extend(self.namespace.topics.iter().map(|(name, topic)| (name.clone(), topic.id)));
        Ok(())
    }

    /// Creates topics in the scenario's namespace at both brokers.
    pub fn create_topics(&mut self, topics: &[NewTopic]) -> ScenarioResult {
        // A fetch from Kafka reads only one segment, and by default Kafka rolls a segment when timestamps are a week
        // apart.
        let one_segment = [("segment.ms", "9223372036854775807")];
        let setting = |(name, value): &(&str, &str)| {
            message!(g, CreatableTopicConfig { name: text(name), value: Some(text(value)) })
        };
        self.call(|g| {
            let topics = topics.iter().map(|(suffix, partitions, settings)| {
                message!(
                    g,
                    CreatableTopic {
                        name: name(&g.prefixed(suffix)),
                        num_partitions: *partitions,
                        replication_factor: 1,
                        configs: settings.iter().chain(&one_segment).map(setting).collect(),
                    }
                )
            });
            message!(g, CreateTopicsRequest { topics: topics.collect(), timeout_ms: 60_000 })
        })?;
        self.await_topics()
    }

    /// Sends a request to both brokers in a random version, and compares the responses. Returns Kafka's request and
    /// response. If Kafka closed the connection, the response is the default value.
    pub fn call<R: Request + Debug>(&mut self, build: impl Fn(&Generator<'_>) -> R) -> ScenarioResult<(R, R::Response)>
    where
        R::Response: Debug + Default,
    {
        self.call_in(R::VERSIONS.min.., build)
    }

    /// Like [`Self::call`], but picks the version from `versions`.
    pub fn call_in<R: Request + Debug>(
        &mut self,
        versions: impl RangeBounds<i16>,
        build: impl Fn(&Generator<'_>) -> R,
    ) -> ScenarioResult<(R, R::Response)>
    where
        R::Response: Debug + Default,
    {
        let generated = self.generate(versions, build);
        let [kafka, siltlog] = &mut self.brokers.connections;
        siltlog.send(&generated.requests[1], generated.version, &self.client_id);
        let kafka_response = wait_for("Kafka is ready for the request", || {
            kafka.send(&generated.requests[0], generated.version, &self.client_id);
            Some(kafka.receive::<R::Response>(generated.version)).filter(|response| !should_retry(response))
        });
        let siltlog_response = siltlog.receive(generated.version);
        self.compare(generated, [kafka_response, siltlog_response])
    }

    /// Picks a version that Siltlog advertises from `versions`, and generates the request for both brokers.
    pub fn generate<R: Request>(
        &mut self,
        versions: impl RangeBounds<i16>,
        build: impl Fn(&Generator<'_>) -> R,
    ) -> RequestPair<R> {
        let (rng, [first, last]) = (self.rng.fork(), self.brokers.versions[&R::KEY]);
        let version = rng.pick(&Vec::from_iter((first..=last).filter(|version| versions.contains(version))));
        let generators = [None, Some(&self.brokers.id_map)].map(|id_map| Generator {
            rng: rng.clone(),
            version,
            namespace: &self.namespace,
            id_map,
            tags: Vec::from_iter(self.tag).into(),
        });
        RequestPair { requests: generators.each_ref().map(build), version, tags: generators[0].tags.take() }
    }

    /// Sends a request on new connections without waiting, because its response may depend on later requests.
    pub fn send_on_new_connections<R: Request + Debug>(&mut self, generated: &RequestPair<R>) -> [Connection; 2] {
        let mut connections = self.brokers.new_connections();
        connections
            .iter_mut()
            .zip(&generated.requests)
            .for_each(|(connection, request)| connection.send(request, generated.version, &self.client_id));
        connections
    }

    /// Receives and compares the responses to a request that [`Self::send_on_new_connections`] sent.
    pub fn receive_and_compare<R: Request + Debug>(
        &mut self,
        generated: RequestPair<R>,
        connections: [Connection; 2],
    ) -> ScenarioResult<(R, R::Response)>
    where
        R::Response: Debug + Default,
    {
        let responses = connections.map(|mut connection| connection.receive(generated.version));
        self.compare(generated, responses)
    }

    /// Compares two responses, counts the intended differences and reports the others. Returns Kafka's request and
    /// response, or [`Diverged`] if the brokers may now have different states.
    pub fn compare<R: Request + Debug, A: Debug + Default>(
        &mut self,
        generated: RequestPair<R>,
        responses: [Option<A>; 2],
    ) -> ScenarioResult<(R, A)> {
        let RequestPair { requests: [kafka_request, _], version, tags } = generated;
        *self.stats.sent.entry((R::KEY, version)).or_default() += 1;
        let (api, request) = (ApiKey::try_from(R::KEY).unwrap(), tree::of(&kafka_request));
        let [mut kafka, mut siltlog] =
            responses.each_ref().map(|response| response.as_ref().map_or("no answer".into(), tree::of));
        [&mut kafka, &mut siltlog].into_iter().for_each(|response| self.remove_foreign_entries(response));
        let (title, mut has_diverged) = (format!("{api:?} v{version} {tags:?}"), false);
        for difference in self.brokers.id_map.compare(&kafka, &siltlog) {
            let is_outcome = difference.path.ends_with("error_code") || difference.path.is_empty();
            let has_one_succeeded = is_outcome && (*difference.kafka == 0 || *difference.siltlog == 0);
            has_diverged |= has_one_succeeded && !is_read_only(api) && request["validate_only"] != true;
            let case = Case { api, version, request: &request, tags: &tags, difference: &difference };
            if let Some(intended) = INTENDED.iter().find(|intended| (intended.matches)(&case)) {
                *self.stats.occurrences.entry(intended.description).or_default() += 1;
                has_diverged |= intended.diverges;
                continue;
            }
            let [kafka_value, siltlog_value] =
                [difference.kafka, difference.siltlog].map(|value| show(&difference.path, value));
            let codes = if is_outcome { [&*kafka_value, &*siltlog_value] } else { [""; 2] };
            if self.stats.unintended.insert(format!("{api:?} {} {codes:?} {tags:?}", difference.path)) {
                let (path, seed, [request, kafka, siltlog]) =
                    (&difference.path, self.seed, [&request, &kafka, &siltlog].map(|tree| show("", tree)));
                println!(
                    "SILTLOG_SEEDS={seed}..{}: {title} {path}: \
                     Kafka has {kafka_value} and Siltlog {siltlog_value}\n{}  \
                     request: {request}\n    Kafka: {kafka}\n  Siltlog: {siltlog}\n",
                    seed + 1,
                    self.format_recent_requests(),
                );
            }
        }
        if !is_read_only(api) {
            self.recent.push_back((title, request, kafka));
            self.recent.drain(..self.recent.len().saturating_sub(RECENT_REQUESTS));
        }
        let [kafka_response, _] = responses;
        if has_diverged { Err(Diverged) } else { Ok((kafka_request, kafka_response.unwrap_or_default())) }
    }

    fn format_recent_requests(&self) -> String {
        let format_entry = |(title, request, response): &(String, Value, Value)| {
            format!("  earlier: {title} {}\n       => {}\n", show("", request), show("", response))
        };
        self.recent.iter().map(format_entry).collect()
    }

    /// Removes Kafka's internal topics from every list, along with whatever other scenarios have left behind.
    fn remove_foreign_entries(&self, tree: &mut Value) {
        let is_foreign = |name: &str| {
            name.starts_with("__") || name.starts_with("seed") && !name.starts_with(&self.namespace.prefix)
        };
        let names = ["name", "resource_name", "group_id", "transactional_id"];
        match tree {
            Value::Array(items) => {
                items.retain(|item| !names.iter().any(|field| item[field].as_str().is_some_and(is_foreign)));
                items.iter_mut().for_each(|item| self.remove_foreign_entries(item));
            }
            Value::Object(fields) => fields.values_mut().for_each(|value| self.remove_foreign_entries(value)),
            _ => {}
        }
    }
}

impl Drop for Harness<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("SILTLOG_SEEDS={}..{} has panicked\n{}", self.seed, self.seed + 1, self.format_recent_requests());
        }
    }
}

/// Returns whether the response has a temporary error, after which a client would simply retry.
fn should_retry(response: &impl Debug) -> bool {
    let (text, codes) = (format!("{response:?}"), [Code::ConcurrentTransactions, Code::CoordinatorLoadInProgress]);
    codes.iter().any(|code| text.contains(&format!("error_code: {},", code.code())))
}

fn is_read_only(api: ApiKey) -> bool {
    let name = format!("{api:?}");
    ["Describe", "List", "Fetch", "Find", "ApiVersions", "LeaderEpoch", "Metadata"]
        .iter()
        .any(|word| name.contains(word))
}

/// Formats a value for a failure report. An error code is shown by name, and a long value is cut short.
fn show(path: &str, value: &Value) -> String {
    let code =
        value.as_i64().filter(|_| path.ends_with("error_code")).and_then(|code| Code::try_from_code(code as i16));
    code.map_or_else(
        || value.to_string().replace('"', "").chars().take(MAX_SHOWN_CHARS).collect(),
        |code| format!("{code:?}"),
    )
}
