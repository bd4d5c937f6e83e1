//! `siltlog mirror`: copies topics from a Kafka cluster with the same offsets, and shows how far it has come.

mod plan;
pub mod promote;
mod report;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use siltlog_mirror::kafka::{ClientConfig, KafkaSource};
use siltlog_mirror::{Mirror, MirrorError, MirrorOptions, Source, SourceError, TopicPatterns};
use siltlog_store::{Access, Host};
use tokio::time::Instant;

use crate::store::StoreArgs;
use crate::terminal::{self, BadUsage};
use crate::values;

/// Copy topics from a Kafka cluster, with the same offsets
#[derive(clap::Args)]
#[command(after_help = "It copies records, transactions' outcomes, settings and groups' offsets up to the source's \
present end, and exits. It may be stopped at any moment, and goes on from there when it is run again. The copies \
refuse producers until `siltlog topic promote`. It exits 1 if a topic has had to stop, and says why.

Examples:
  siltlog mirror --from kafka-1:9092,kafka-2:9092 --dry-run
  siltlog mirror --from kafka-1:9092 --topic orders --topic 'payments\\..*' --follow
  siltlog mirror --from kafka-1:9093 --client-config client.properties -c retention.ms=-1 --follow")]
pub struct Args {
    /// The source's bootstrap servers
    #[arg(long, value_name = "HOST:PORT,…", value_parser = bootstrap_servers)]
    from: String,
    /// A topic's name, or a regular expression for whole names; may be repeated [default: all but internal topics]
    #[arg(long, value_name = "PATTERN")]
    topic: Vec<String>,
    /// Leave out the topics that match; may be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// A Java client's properties file, for TLS and SASL
    #[arg(long, value_name = "FILE")]
    client_config: Option<PathBuf>,
    /// Keep copying until stopped, and pick up new topics and partitions
    #[arg(long)]
    follow: bool,
    /// With --follow, how often new records are fetched and stored. A longer time costs fewer requests [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = interval, requires = "follow")]
    interval: Option<Duration>,
    /// A topic setting that the copies get in place of the source's; may be repeated
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = values::key_value)]
    config: Vec<(String, String)>,
    /// Do not copy the offsets of consumer groups
    #[arg(long)]
    no_groups: bool,
    /// Go on past records that the source removed before they were copied, and leave a gap in their place
    #[arg(long)]
    accept_loss: bool,
    /// Memory for records on their way to the store
    #[arg(long, default_value = "512MiB", value_name = "SIZE", value_parser = |text: &str| values::size_of_at_least(text, 16 << 20))]
    memory: u64,
    /// List the topics that would be copied, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the summary as JSON, on stdout
    #[arg(long)]
    json: bool,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let mut signalled = std::pin::pin!(terminal::stop_signal()?);
    let source = connect(&args.from, args.client_config.as_deref())?;
    let defaults = MirrorOptions::default();
    let options = MirrorOptions {
        topics: patterns(&args.topic, &args.exclude)?,
        config: args.config.iter().cloned().collect(),
        follows: args.follow,
        copies_groups: !args.no_groups,
        accepts_loss: args.accept_loss,
        memory_bytes: args.memory as usize,
        flush_interval: args.interval.unwrap_or(defaults.flush_interval),
        ..defaults
    };
    let start = async {
        if args.dry_run {
            return plan::show(&*source, &options.topics, args.json).await.map(|()| None);
        }
        // A mistyped address or password is reported at once, and before it has left an empty store behind.
        match source.cluster().await {
            Err(SourceError::Unavailable(_)) if args.follow => {}
            outcome => _ = outcome.map_err(MirrorError::Source)?,
        }
        store.manifest(Access::Create).await.map(Some)
    };
    let manifest = tokio::select! {
        manifest = start => manifest?,
        () = &mut signalled => bail!("stopped before anything was copied"),
    };
    let Some(manifest) = manifest else { return Ok(()) };

    let (mirror, began_at) = (Mirror::new(manifest.clone(), source, options).map_err(blame_usage)?, Instant::now());
    let outcome = tokio::select! {
        outcome = mirror.run() => Some(outcome),
        () = signalled => None,
        never = report::show_progress(&mirror, args.follow) => match never {},
    };
    if outcome.is_some() {
        manifest.finish_background_writes().await;
    }
    tracing::info!("requests to the store: {}", manifest.store().meter());
    let is_interrupted = outcome.is_none() && !args.follow;
    let last = outcome.transpose()?.unwrap_or_else(|| mirror.report());
    report::show_summary(&last, began_at.elapsed(), args.json)?;
    report::check(&last)?;
    if is_interrupted {
        bail!("stopped before the source's end; run the same command again to go on from here");
    }
    Ok(())
}

/// Returns the cluster at `address`. It reads `client_config` now, and connects when it is first asked something.
pub fn connect(address: &str, client_config: Option<&Path>) -> Result<Arc<dyn Source>> {
    let config = client_config.map(ClientConfig::load).transpose().context("cannot use --client-config")?;
    Ok(Arc::new(KafkaSource::new(address, config.unwrap_or_default(), Host::system())))
}

pub fn patterns(included: &[String], excluded: &[String]) -> Result<TopicPatterns> {
    TopicPatterns::new(included, excluded).map_err(blame_usage)
}

/// Gives exit status 2 to an error that lies in the flags alone.
pub fn blame_usage(error: MirrorError) -> anyhow::Error {
    match error {
        MirrorError::InvalidPattern { .. } | MirrorError::InvalidConfig(_) => BadUsage(error.to_string()).into(),
        _ => error.into(),
    }
}

/// Parses addresses as `bootstrap.servers` has them, where each may begin with a listener's name, such as `SSL://`.
pub fn bootstrap_servers(text: &str) -> Result<String, &'static str> {
    let addresses = text.split(',').map(|address| address.split_once("://").map_or(address, |(_, rest)| rest).trim());
    Ok(addresses.map(values::address).collect::<Result<Vec<_>, _>>()?.join(","))
}

pub fn interval(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(600);
    Some(values::duration(text)?)
        .filter(|interval| allowed.contains(interval))
        .ok_or("it must be from 10ms to 10m".into())
}
