//! `siltlog serve`: listens, serves, and stops in good order.

mod flags;
mod memory;
mod start;

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use siltlog_compactor::{Compactor, Options};
use siltlog_server::http::HttpOptions;
use siltlog_server::kafka::KafkaOptions;
use siltlog_server::{http, kafka, peer};
use siltlog_store::Store;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub use self::flags::Args;
use self::flags::Role;
use self::start::{Doors, start};
use crate::store::StoreArgs;
use crate::terminal;

/// Shorter than the 30 s after which supervisors usually kill.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// For joining the cluster and for leaving it. A node works without either, and the others find out for themselves.
const COURTESY_TIMEOUT: Duration = Duration::from_secs(5);
const GREETING_TIMEOUT: Duration = Duration::from_millis(500);

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let mut signalled = std::pin::pin!(terminal::stop_signal()?);
    let (safety, secret) = (args.safety.prepare()?, args.peers.secret(args.safety.auth)?);
    let has_door = args.has_door();
    let kafka_listener =
        if has_door { Some(args.safety.listen(&args.kafka_listen, "--kafka-listen").await?) } else { None };
    let http_listener = args.safety.listen(&args.http_listen, "--http-listen").await?;
    let peer_door = match secret.as_ref().filter(|_| has_door) {
        Some(secret) => Some(args.peers.listen(secret, args.advertised_host()).await?),
        None => None,
    };
    let http_address = http_listener.local_addr()?;
    let kafka_address = kafka_listener.as_ref().map(TcpListener::local_addr).transpose()?;
    let doors = Doors { kafka: kafka_address, http: http_address, peer: peer_door, secret };
    let (waiting, tls) = (CancellationToken::new(), safety.tls.clone());
    let answering = async {
        waiting.cancelled().await;
        http::answer_while_waiting(&http_listener, tls).await
    };
    let node = tokio::select! {
        node = start(store, &args, safety, doors, &waiting) => node?,
        () = answering => bail!("the HTTP listener failed"),
        () = &mut signalled => return Ok(()),
    };
    let (stop, closed) = (CancellationToken::new(), CancellationToken::new());
    let mut kafka = match kafka_listener.zip(kafka_address) {
        Some((listener, address)) => {
            let options = kafka_options(&args);
            let serving = tokio::spawn(kafka::serve(listener, node.clone(), options, stop.clone(), closed.clone()));
            // Nobody may be reading these lines, and that is no reason to stop.
            let _ = writeln!(std::io::stdout(), "kafka listening on {address}");
            serving
        }
        None => tokio::spawn(stop.clone().cancelled_owned()),
    };
    let options = http_options(&args, node.manifest.store());
    let mut http = tokio::spawn(http::serve(http_listener, node.clone(), options, stop.clone()));
    let _ = writeln!(std::io::stdout(), "http listening on {http_address}");

    let (meters, host) = (node.meters.clone(), node.manifest.host().clone());
    let on_pass = move |is_success: bool| meters.compacted(is_success, host.now_ms());
    let options = Options { on_pass: Some(Box::new(on_pass)), ..Options::new(args.shares().compactor, args.gc_grace) };
    let compactor = Compactor::new(node.manifest.clone(), options);
    let outcome = tokio::select! {
        () = signalled => Ok(()),
        error = node.manifest.failed() => Err(error.into()),
        ended = &mut kafka => return ended.context("the Kafka listener failed"),
        ended = &mut http => return ended.context("the HTTP listener failed"),
        // On this thread, where its planning holds up no client.
        () = compactor.run_for_ever(args.compact_interval), if args.has(Role::Compactor) => Ok(()),
    };

    tracing::info!("stopping once the requests in flight are answered");
    let drained = async {
        stop.cancel();
        // A writer stays in Metadata until its clients have their answers, or they would send the same records elsewhere.
        if args.has(Role::Writer) {
            // A hung peer must not delay the next step, since clients have nowhere to go between the two.
            let leaving = async {
                node.manifest.announce_leaving().await;
                std::future::pending::<()>().await;
            };
            closed.run_until_cancelled(leaving).await;
        }
        let _ = timeout(GREETING_TIMEOUT, node.manifest.announce_closed()).await;
        let _ = kafka.await;
        let _ = http.await;
        node.writer.drain().await;
        if !matches!(timeout(COURTESY_TIMEOUT, node.manifest.leave()).await, Ok(Ok(()))) && outcome.is_ok() {
            tracing::warn!("this writer stays listed until another finds that it has gone");
        }
        node.manifest.close().await;
        let _ = timeout(GREETING_TIMEOUT, peer::report_stopped(&node)).await;
    };
    tokio::select! {
        () = drained => {}
        () = terminal::stop_signal()? => tracing::warn!("stopping at once; unanswered writes may or may not be stored"),
        () = tokio::time::sleep(DRAIN_TIMEOUT) => tracing::warn!("gave up waiting; unanswered writes may or may not be stored"),
    }
    node.reader.close().await;
    tracing::info!("requests to the store: {}", node.manifest.store().meter());
    outcome
}

fn kafka_options(args: &Args) -> KafkaOptions {
    KafkaOptions {
        advertised_host: args.advertised_host().map(str::to_owned),
        auto_create: !args.no_auto_create && args.has(Role::Writer),
    }
}

fn http_options(args: &Args, store: &Store) -> HttpOptions {
    HttpOptions {
        hosts: args.http_hosts.clone(),
        advertised_host: args.advertised_host().map(str::to_owned),
        auto_create: !args.no_auto_create,
        leaving_bytes: args.shares().leaving,
        metrics_partitions: args.metrics_partitions,
        flush_interval: args.flush_interval(store),
    }
}
