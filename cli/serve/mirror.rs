//! The mirror that a node runs with `--mirror-from`.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use siltlog_mirror::kafka::{ClientConfig, KafkaSource};
use siltlog_mirror::{Mirror, MirrorOptions};
use siltlog_server::Frontend;

use crate::mirror::{blame_usage, bootstrap_servers, interval, patterns};
use crate::values;

/// The flags of `siltlog mirror --follow`. A list is separated by spaces, since patterns and settings may have commas.
#[derive(clap::Args)]
#[command(next_help_heading = "Mirror")]
pub(super) struct MirrorArgs {
    /// Keep copying topics from these bootstrap servers, as `siltlog mirror --follow` does. The node must be a
    /// compactor
    #[arg(long, env = "SILTLOG_MIRROR_FROM", value_name = "HOST:PORT,…", value_parser = bootstrap_servers)]
    pub mirror_from: Option<String>,
    /// Topics' names, or regular expressions for whole names, separated by spaces [default: all but internal topics]
    #[arg(long, env = "SILTLOG_MIRROR_TOPIC", value_delimiter = ' ', value_name = "PATTERN", requires = "mirror_from")]
    mirror_topic: Vec<String>,
    /// Leave out the topics that match
    #[arg(
        long,
        env = "SILTLOG_MIRROR_EXCLUDE",
        value_delimiter = ' ',
        value_name = "PATTERN",
        requires = "mirror_from"
    )]
    mirror_exclude: Vec<String>,
    /// A Java client's properties file, for TLS and SASL
    #[arg(long, env = "SILTLOG_MIRROR_CLIENT_CONFIG", value_name = "FILE", requires = "mirror_from")]
    mirror_client_config: Option<PathBuf>,
    /// Topic settings that the copies get in place of the source's, separated by spaces
    #[arg(long, env = "SILTLOG_MIRROR_CONFIG", value_delimiter = ' ', value_name = "KEY=VALUE", value_parser = values::key_value, requires = "mirror_from")]
    mirror_config: Vec<(String, String)>,
    /// How often new records are fetched and stored. A longer time costs fewer requests [default: 1s]
    #[arg(long, env = "SILTLOG_MIRROR_INTERVAL", value_name = "DURATION", value_parser = interval, requires = "mirror_from")]
    mirror_interval: Option<Duration>,
    /// Do not copy the offsets of consumer groups
    #[arg(long, env = "SILTLOG_MIRROR_NO_GROUPS", value_parser = BoolishValueParser::new(), requires = "mirror_from")]
    mirror_no_groups: bool,
    /// Go on past records that the source removed before they were copied, and leave a gap in their place
    #[arg(long, env = "SILTLOG_MIRROR_ACCEPT_LOSS", value_parser = BoolishValueParser::new(), requires = "mirror_from")]
    mirror_accept_loss: bool,
}

/// A mirror whose flags have been checked, and which only lacks its node.
pub(super) struct PreparedMirror {
    address: String,
    config: ClientConfig,
    options: MirrorOptions,
}

/// How long a mirror that has failed as a whole waits before it starts again.
const RESTART_DELAY: Duration = Duration::from_secs(10);

impl MirrorArgs {
    pub fn prepare(&self, memory_bytes: usize) -> Result<Option<PreparedMirror>> {
        let Some(address) = self.mirror_from.clone() else { return Ok(None) };
        let config = self.mirror_client_config.as_deref().map(ClientConfig::load).transpose();
        let config = config.context("cannot use --mirror-client-config")?.unwrap_or_default();
        let defaults = MirrorOptions::default();
        let options = MirrorOptions {
            topics: patterns(&self.mirror_topic, &self.mirror_exclude)?,
            config: self.mirror_config.iter().cloned().collect(),
            follows: true,
            copies_groups: !self.mirror_no_groups,
            accepts_loss: self.mirror_accept_loss,
            memory_bytes,
            flush_interval: self.mirror_interval.unwrap_or(defaults.flush_interval),
            ..defaults
        };
        Ok(Some(PreparedMirror { address, config, options }))
    }
}

impl PreparedMirror {
    /// Returns the mirror's work, which goes on until it is dropped. Trouble with the source never stops the node,
    /// whose clients need it all the more then.
    pub fn attach(self, frontend: &Frontend) -> Result<impl Future<Output = Infallible> + use<>> {
        let (Self { address, config, options }, manifest) = (self, frontend.node.manifest.clone());
        let source = Arc::new(KafkaSource::new(&address, config, manifest.host().clone()));
        let mirror = Arc::new(Mirror::new(manifest, source, options).map_err(blame_usage)?);
        let metrics = frontend.metrics.watch_mirror(mirror.clone());
        Ok(async move {
            tracing::info!("mirroring from {address}");
            loop {
                if let Err(error) = mirror.run().await {
                    tracing::error!("the mirror has failed, and starts again in {RESTART_DELAY:?}: {error}");
                    metrics.inc();
                }
                tokio::time::sleep(RESTART_DELAY).await;
            }
        })
    }
}
