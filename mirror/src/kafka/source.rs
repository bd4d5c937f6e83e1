//! Implements [`Source`] for a Kafka cluster, by sending each part of a call to the broker that can answer it.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{DescribeConfigsRequest, MetadataRequest};
use parking_lot::Mutex;
use siltlog_store::Host;

use super::brokers::Brokers;
use super::topology::{Routed, Topology, topic_name};
use super::{ClientConfig, codes, fetch, groups, offsets};
use crate::source::{Fetched, SourceCluster, SourceFetch, SourceGroup, SourceOffsets, SourcePartition};
use crate::{Source, SourceError};

/// A Kafka cluster. It connects when it is first asked something.
pub struct KafkaSource {
    address: String,
    brokers: Brokers,
    /// The last that was heard of the cluster, and whether a failure since then suggests that it is out of date.
    topology: Mutex<Option<(Arc<Topology>, bool)>>,
}

type Settings = BTreeMap<String, String>;

/// A topic's settings take 2 KiB of a response.
const TOPICS_PER_DESCRIBE: usize = 500;
const TOPIC_RESOURCE: i8 = 2;

impl KafkaSource {
    /// `address` is one or more of `HOST:PORT`, separated by commas.
    pub fn new(address: &str, config: ClientConfig, host: Host) -> Self {
        Self { address: address.into(), brokers: Brokers::new(config, host), topology: Mutex::default() }
    }

    /// Asks the broker that answered last, then the bootstrap addresses, and then every other broker that is known.
    async fn ask_topology(&self) -> Result<Arc<Topology>, SourceError> {
        let known = self.topology.lock().clone().map(|(topology, _)| topology);
        let mut addresses = Vec::from_iter(known.iter().map(|known| known.answered_by.as_str()));
        addresses.extend(self.bootstrap());
        addresses.extend(known.iter().flat_map(|known| known.brokers.values().map(String::as_str)));
        let mut errors = Vec::new();
        for (index, address) in addresses.iter().enumerate() {
            if addresses[..index].contains(address) {
                continue;
            }
            let request = |_| MetadataRequest::default().with_topics(None).with_allow_auto_topic_creation(false);
            match self.brokers.send(address, 7..=12, request).await {
                Ok(response) => return Ok(Arc::new(Topology::new(response, address))),
                Err(error) => errors.push(error),
            }
        }
        // A refusal says more than a broker that is merely down.
        let error = errors.into_iter().min_by_key(|error| matches!(error, SourceError::Unavailable(_)));
        Err(error.unwrap_or_else(|| SourceError::Refused("the source has no address".into())))
    }

    fn bootstrap(&self) -> impl Iterator<Item = &str> {
        self.address.split(',').map(str::trim).filter(|address| !address.is_empty())
    }

    fn remember(&self, topology: &Arc<Topology>) {
        let is_broker = |address: &str| topology.brokers.values().any(|broker| broker == address);
        self.brokers.retain(|address| address == topology.answered_by || is_broker(address));
        *self.topology.lock() = Some((topology.clone(), false));
    }

    async fn topology(&self) -> Result<Arc<Topology>, SourceError> {
        let known = self.topology.lock().clone();
        if let Some((topology, false)) = known {
            return Ok(topology);
        }
        let topology = self.ask_topology().await?;
        // Only `cluster` may move to another cluster, since its caller checks the id. Otherwise a changed DNS name
        // could put a stranger's records into a copy.
        if known.is_some_and(|(known, _)| known.cluster_id != topology.cluster_id) {
            return Err(SourceError::Unavailable(format!("{} now belongs to another cluster", topology.answered_by)));
        }
        self.remember(&topology);
        Ok(topology)
    }

    fn mark_stale(&self) {
        if let Some((_, is_stale)) = &mut *self.topology.lock() {
            *is_stale = true;
        }
    }

    fn mark_stale_after<T>(&self, results: &[Result<T, SourceError>]) {
        if results.iter().any(|result| matches!(result, Err(SourceError::Unavailable(_)))) {
            self.mark_stale();
        }
    }

    /// Calls `ask` for all leaders at once, each with its address and its items, and puts the answers in the items'
    /// order.
    async fn ask_leaders<'a, T, A, F>(
        &self,
        items: &'a [T],
        partition_of: fn(&T) -> &SourcePartition,
        ask: impl Fn(String, Vec<Routed<'a, T>>, usize) -> F,
    ) -> Vec<Result<A, SourceError>>
    where
        F: Future<Output = Result<Vec<Result<A, SourceError>>, SourceError>>,
    {
        let topology = match self.topology().await {
            Ok(topology) => topology,
            Err(error) => return items.iter().map(|_| Err(error.clone())).collect(),
        };
        let (mut results, mut leaders) = (BTreeMap::new(), BTreeMap::<&str, (Vec<usize>, Vec<Routed<T>>)>::new());
        for (index, item) in items.iter().enumerate() {
            let partition = partition_of(item);
            match topology.leader(partition) {
                Ok((address, leader_epoch)) => {
                    let (indexes, routed) = leaders.entry(address).or_default();
                    indexes.push(index);
                    routed.push(Routed { item, partition, leader_epoch });
                }
                Err(error) => _ = results.insert(index, Err(error)),
            }
        }
        let (leader_count, mut all_indexes, mut calls) = (leaders.len(), Vec::new(), Vec::new());
        for (address, (indexes, routed)) in leaders {
            all_indexes.push(indexes);
            calls.push(ask(address.into(), routed, leader_count));
        }
        for (indexes, answers) in all_indexes.into_iter().zip(join_all(calls).await) {
            match answers {
                Ok(answers) => results.extend(indexes.into_iter().zip(answers)),
                Err(error) => results.extend(indexes.into_iter().map(|index| (index, Err(error.clone())))),
            }
        }
        assert_eq!(results.len(), items.len(), "each item has an answer");
        let results = Vec::from_iter(results.into_values());
        self.mark_stale_after(&results);
        results
    }

    async fn describe(&self, topics: &[Arc<str>]) -> Result<Vec<Result<Settings, SourceError>>, SourceError> {
        let topology = self.topology().await?;
        let address = &topology.answered_by;
        let request = |_| {
            let resource = DescribeConfigsResource::default().with_resource_type(TOPIC_RESOURCE);
            let resource = resource.with_configuration_keys(None);
            let resources = topics.iter().map(|topic| resource.clone().with_resource_name(topic_name(topic).0));
            DescribeConfigsRequest::default().with_resources(resources.collect())
        };
        let response = self.brokers.send(address, 1..=4, request).await?;
        let results =
            BTreeMap::from_iter(response.results.iter().map(|result| (result.resource_name.as_str(), result)));
        let settings_of = |topic: &Arc<str>| {
            let result = results.get(&**topic).ok_or_else(|| codes::left_out(address, topic))?;
            codes::check(result.error_code, address, format_args!("read the settings of {topic}"))?;
            let configs = result.configs.iter();
            Ok(configs
                .filter_map(|config| Some((config.name.to_string(), config.value.as_ref()?.to_string())))
                .collect())
        };
        Ok(topics.iter().map(settings_of).collect())
    }
}

#[async_trait]
impl Source for KafkaSource {
    fn address(&self) -> &str {
        &self.address
    }

    async fn cluster(&self) -> Result<SourceCluster, SourceError> {
        let topology = self.ask_topology().await?;
        self.remember(&topology);
        Ok(topology.cluster())
    }

    async fn settings(&self, topics: &[Arc<str>]) -> Vec<Result<Settings, SourceError>> {
        let mut results = Vec::new();
        for topics in topics.chunks(TOPICS_PER_DESCRIBE) {
            results.extend(self.describe(topics).await.unwrap_or_else(|error| vec![Err(error); topics.len()]));
        }
        self.mark_stale_after(&results);
        results
    }

    async fn offsets(&self, partitions: &[SourcePartition]) -> Vec<Result<SourceOffsets, SourceError>> {
        let ask = |address, routed, _| offsets::list(&self.brokers, address, routed);
        self.ask_leaders(partitions, |partition| partition, ask).await
    }

    async fn fetch(&self, fetches: &[SourceFetch], max_bytes: usize) -> Vec<Result<Fetched, SourceError>> {
        let ask =
            |address, routed, leader_count| fetch::fetch(&self.brokers, address, routed, max_bytes / leader_count);
        self.ask_leaders(fetches, |fetch| &fetch.partition, ask).await
    }

    async fn groups(&self, topics: &[Arc<str>]) -> Result<Vec<SourceGroup>, SourceError> {
        // A broker that has joined since the last look may already coordinate groups, which no other broker would list.
        self.mark_stale();
        groups::committed_offsets(&self.brokers, &*self.topology().await?, topics).await
    }
}
