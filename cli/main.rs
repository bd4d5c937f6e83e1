//! The `siltlog` binary: flags, wiring and terminal output.
//!
//! Data goes to stdout, everything else to stderr. It exits 0 on success, 2 on bad usage, and otherwise 1.

mod acl;
mod backup;
mod compact;
mod consume;
mod cost;
mod erase;
mod estimate;
mod export;
mod group;
mod init;
mod inspect;
mod lag;
mod mirror;
mod parquet_flags;
mod peers;
mod permissions;
mod preview;
mod produce;
mod registry_client;
mod restore;
mod safety;
mod schema;
mod schema_source;
mod serve;
mod store;
mod table;
mod terminal;
mod text_file;
mod topic;
mod transaction;
mod upgrade;
mod user;
mod values;
mod verify;

use std::io::{ErrorKind, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// mimalloc replaces glibc's allocator, which returns each large buffer to the kernel and so costs a page fault for
/// every 4 KiB of records.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A Kafka-compatible log whose only state is a bucket.
///
/// Every command but `serve` works straight on the store, whether or not a server is running.
#[derive(Parser)]
#[command(name = "siltlog", version, max_term_width = 120)]
struct Cli {
    #[command(flatten)]
    store: store::StoreArgs,
    /// How much to log on stderr: off, error, warn, info or debug [default: info for serve, otherwise warn]
    #[arg(long, global = true, env = "SILTLOG_LOG", value_name = "LEVEL", help_heading = "Global options")]
    log: Option<LevelFilter>,
    /// How the log is written
    #[arg(long, global = true, env = "SILTLOG_LOG_FORMAT", value_enum, default_value_t = LogFormat::Text, value_name = "FORMAT", help_heading = "Global options")]
    log_format: LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LogFormat {
    Text,
    /// One object to a line, with timestamp, level and message
    Json,
}

#[derive(Subcommand)]
enum Command {
    Serve(Box<serve::Args>),
    Init(init::Args),
    /// Create, list, describe, alter, trim, delete and restore topics
    #[command(subcommand)]
    Topic(topic::Command),
    /// Keep topics as Iceberg tables, for DuckDB, Spark, Polars and pyiceberg to query
    #[command(subcommand)]
    Table(table::Command),
    /// List, describe, reset, hold, release and delete consumer groups
    #[command(subcommand)]
    Group(group::Command),
    /// List and abort transactions
    #[command(subcommand)]
    Transaction(transaction::Command),
    /// List, get, add, check, delete and import schemas
    #[command(subcommand)]
    Schema(schema::Command),
    /// Add, alter, list and delete the users who can log in
    #[command(subcommand)]
    User(user::Command),
    /// Grant, list and revoke users' permissions
    #[command(subcommand)]
    Acl(acl::Command),
    Produce(produce::Args),
    Consume(consume::Args),
    Mirror(mirror::Args),
    Compact(compact::Args),
    Export(export::Args),
    Backup(backup::Args),
    Restore(restore::Args),
    Verify(verify::Args),
    Upgrade(upgrade::Args),
    Cost(cost::Args),
    Inspect(inspect::Args),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  siltlog completions bash > ~/.local/share/bash-completion/completions/siltlog")]
    Completions {
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    if matches!(&cli.command, Command::Export(args) if args.is_memory_tight())
        || matches!(&cli.command, Command::Table(command) if command.is_memory_tight())
        || matches!(&cli.command, Command::Produce(args) if args.is_memory_tight())
        || matches!(&cli.command, Command::Compact(args) if args.is_memory_tight())
    {
        stop_keeping_freed_memory();
    }
    let is_server = matches!(cli.command, Command::Serve(_));
    start_logging(cli.log.unwrap_or(if is_server { LevelFilter::INFO } else { LevelFilter::WARN }), cli.log_format);
    let logs_json = cli.log_format == LogFormat::Json && tracing::enabled!(tracing::Level::ERROR);
    let outcome =
        start_runtime(matches!(cli.command, Command::Compact(_))).map_err(anyhow::Error::from).and_then(|runtime| {
            let outcome = runtime.block_on(run(cli));
            // A request to a store that has hung must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    match logs_json {
        true => tracing::error!("{}", terminal::explain(&error)),
        false => terminal::note(format_args!("error: {}", terminal::explain(&error))),
    }
    if error.is::<terminal::BadUsage>() { ExitCode::from(2) } else { ExitCode::FAILURE }
}

/// Makes the allocator return freed pages at once. By default it keeps them for a second, which can come to 100 MiB.
/// The only safe way to change that is a variable that it reads at the start, so the process executes itself again. If
/// that fails, it goes on as it is.
fn stop_keeping_freed_memory() {
    const DELAY: &str = "MIMALLOC_PURGE_DELAY";
    if let (None, Ok(program)) = (std::env::var_os(DELAY), std::env::current_exe()) {
        let _ = std::process::Command::new(program).args(std::env::args_os().skip(1)).env(DELAY, "0").exec();
    }
}

fn start_runtime(is_compact: bool) -> std::io::Result<tokio::runtime::Runtime> {
    // The allocator keeps freed buffers for each thread, so hundreds of threads reading files would multiply --memory.
    let cores = std::thread::available_parallelism()?.get();
    let file_threads = if is_compact { (cores + 1).min(8) } else { (4 * cores).clamp(16, 64) };
    tokio::runtime::Builder::new_multi_thread().enable_all().max_blocking_threads(file_threads).build()
}

async fn run(cli: Cli) -> anyhow::Result<()> {
    match cli.command {
        Command::Serve(args) => serve::run(&cli.store, *args).await,
        Command::Init(args) => init::run(&cli.store, args).await,
        Command::Topic(command) => topic::run(&cli.store, command).await,
        Command::Table(command) => table::run(&cli.store, command).await,
        Command::Group(command) => group::run(&cli.store, command).await,
        Command::Transaction(command) => transaction::run(&cli.store, command).await,
        Command::Schema(command) => schema::run(&cli.store, command).await,
        Command::User(command) => user::run(&cli.store, command).await,
        Command::Acl(command) => acl::run(&cli.store, command).await,
        Command::Produce(args) => produce::run(&cli.store, args).await,
        Command::Consume(args) => consume::run(&cli.store, args).await,
        Command::Mirror(args) => mirror::run(&cli.store, args).await,
        Command::Compact(args) => compact::run(&cli.store, args).await,
        Command::Export(args) => export::run(&cli.store, args).await,
        Command::Backup(args) => backup::run(&cli.store, args).await,
        Command::Restore(args) => restore::run(&cli.store, args).await,
        Command::Verify(args) => verify::run(&cli.store, args).await,
        Command::Upgrade(args) => upgrade::run(&cli.store, args).await,
        Command::Cost(args) => cost::run(&cli.store, args).await,
        Command::Inspect(args) => inspect::run(&cli.store, args).await,
        Command::Completions { shell } => {
            // The script is buffered, because clap_complete would panic if it wrote straight to a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "siltlog", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    }
}

fn start_logging(level: LevelFilter, format: LogFormat) {
    // Libraries are kept quiet: our errors already say what they would, and at debug level they could print
    // credentials.
    let filter = Targets::new().with_target("siltlog", level).with_target("foyer", level.min(LevelFilter::ERROR));
    let layer =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).init();
}
