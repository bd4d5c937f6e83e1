//! Serves clients until a signal comes or the node fails.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use siltlog_compactor::{Compactor, CompactorOptions};
use siltlog_server::http::HttpOptions;
use siltlog_server::kafka::KafkaOptions;
use siltlog_server::{Frontend, http, kafka};
use siltlog_store::Store;
use siltlog_tables::{SyncOptions, TableSyncer};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::flags::{Args, Role};
use super::listeners::Listeners;
use super::start::start;
use crate::store::StoreArgs;
use crate::{schema_source, terminal};

/// The longest that a node drains. It is shorter than the 30 s after which supervisors usually kill a process.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);

/// Runs `siltlog serve`. A second signal stops the node without waiting for the drain.
pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let mut signalled = std::pin::pin!(terminal::stop_signal()?);
    let (safety, secret) = (args.safety.prepare()?, args.peers.secret(args.safety.auth)?);
    if args.mirror.mirror_from.is_some() && !args.has(Role::Compactor) {
        bail!(terminal::BadUsage("--mirror-from needs the compactor role; add it to --roles".into()));
    }
    let mirror = args.mirror.prepare(args.memory_shares().mirror_bytes)?;
    let mut listeners = Listeners::open(&args, secret.as_ref()).await?;
    let (awaits_store, tls) = (CancellationToken::new(), safety.tls.clone());
    let (me, peer) = (listeners.node_info(&args, tls.is_some())?, listeners.peer.take());
    // A reader may wait a long time for its store to be created, and must answer health checks meanwhile.
    let answer_early = async {
        awaits_store.cancelled().await;
        http::answer_while_waiting(&listeners.http, tls).await
    };
    let frontend = tokio::select! {
        frontend = start(store, &args, safety, me, secret, peer, &awaits_store) => frontend?,
        () = answer_early => bail!("the HTTP listener failed"),
        () = &mut signalled => return Ok(()),
    };
    let node = &frontend.node;
    // The mirror has a task of its own, so that the compactor's planning does not hold it up.
    let mirror = mirror.map(|mirror| mirror.attach(&frontend)).transpose()?.map(tokio::spawn);
    let mut kafka = match listeners.kafka {
        Some(listener) => {
            let address = listener.local_addr()?;
            let serving = tokio::spawn(kafka::serve(listener, frontend.clone(), kafka_options(&args)));
            // Nobody may be reading these lines, and that is no reason to stop.
            let _ = writeln!(std::io::stdout(), "kafka listening on {address}");
            serving
        }
        None => tokio::spawn(node.shutdown.token().cancelled_owned()),
    };
    let (address, options) =
        (listeners.http.local_addr()?, http_options(&args, node.manifest.store(), store.instance_credentials));
    let registry_address = listeners.registry.as_ref().map(TcpListener::local_addr).transpose()?;
    let mut http = tokio::spawn(http::serve(listeners.http, listeners.registry, frontend.clone(), options));
    let _ = writeln!(std::io::stdout(), "http listening on {address}");
    if let Some(address) = registry_address {
        let _ = writeln!(std::io::stdout(), "registry listening on {address}");
    }

    let new_compactor = |has_tables| compactor(&args, &frontend, has_tables);
    let new_syncer = || table_syncer(store, &args, &frontend);
    let outcome = tokio::select! {
        () = signalled => Ok(()),
        error = node.run(new_compactor, new_syncer, args.compact_interval) => Err(error.into()),
        ended = &mut kafka => return ended.context("the Kafka listener failed"),
        ended = &mut http => return ended.context("the HTTP listener failed"),
    };

    mirror.inspect(JoinHandle::abort);
    tracing::info!("stopping once the requests in flight are answered");
    tokio::select! {
        has_left = node.drain(async { _ = (kafka.await, http.await) }) => {
            if !has_left && outcome.is_ok() {
                tracing::warn!("this writer stays listed until another finds that it has gone");
            }
        }
        () = terminal::stop_signal()? => tracing::warn!("stopping at once; unanswered writes may or may not be stored"),
        () = tokio::time::sleep(DRAIN_TIMEOUT) => tracing::warn!("gave up waiting; unanswered writes may or may not be stored"),
    }
    node.reader.close().await;
    tracing::info!("requests to the store: {}", node.manifest.store().meter());
    outcome
}

fn compactor(args: &Args, frontend: &Frontend, has_tables: bool) -> Compactor {
    let shares = args.memory_shares();
    let memory_bytes = shares.compactor_bytes - if has_tables { shares.table_bytes() } else { 0 };
    let (metrics, manifest) = (frontend.metrics.clone(), &frontend.node.manifest);
    let host = manifest.host().clone();
    let on_pass = move |is_success: bool| metrics.record_compactor_pass(is_success, host.now_ms());
    let options =
        CompactorOptions { on_pass: Some(Box::new(on_pass)), ..CompactorOptions::new(memory_bytes, args.gc_grace) };
    Compactor::new(manifest.clone(), options)
}

fn table_syncer(store: &StoreArgs, args: &Args, frontend: &Frontend) -> TableSyncer {
    let mut options = SyncOptions::for_node(args.memory_shares().table_bytes());
    options.instance_credentials = store.instance_credentials;
    options.open_registry = Some(schema_source::open_registry());
    // A container's /tmp is often read-only or in memory, while the cache is on a disk that is meant for the node.
    if let Some(directory) = args.cache_dir.as_ref().filter(|directory| directory.is_dir()) {
        options.temp_dir = directory.clone();
    }
    TableSyncer::new(frontend.node.manifest.clone(), options)
}

fn kafka_options(args: &Args) -> KafkaOptions {
    KafkaOptions {
        advertised_host: args.advertised_host().map(str::to_owned),
        auto_create: !args.no_auto_create && args.has(Role::Writer),
    }
}

fn http_options(args: &Args, store: &Store, instance_credentials: bool) -> HttpOptions {
    HttpOptions {
        hosts: args.http_hosts.clone(),
        advertised_host: args.advertised_host().map(str::to_owned),
        auto_create: !args.no_auto_create,
        response_bytes: args.memory_shares().response_bytes,
        metrics_partitions: args.metrics_partitions,
        flush_interval: args.flush_interval(store),
        instance_credentials,
    }
}
