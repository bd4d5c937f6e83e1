//! `siltlog table create`: records a table's definition, fills the table, and says how to query it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use siltlog_admin::tables::{NewTable, TableAccess, TableAdminError, TableOrder, TablePeriod, TableSummary};
use siltlog_store::Location;
use siltlog_tables::SyncOptions;

use super::{OpenStore, show, sync};
use crate::parquet_flags::{OrderByArg, PartitionByArg, ResourceArgs, SchemaArg};
use crate::schema_source::{REGISTRY_VARIABLE, RegistryArg};
use crate::store::{StoreArgs, StoreUrl, find_topic};
use crate::terminal::{self, count, note, size};
use crate::values;

/// Keep a topic as an Iceberg table, beginning with all the records that it has
#[derive(clap::Args)]
#[command(after_help = "It fills the table before it exits, and may be interrupted. From then on a node with the \
compactor role keeps the table fresh, and so do `siltlog table sync` and `siltlog compact`. The topic's retention and \
key compaction wait for records that the table has not read.

Examples:
  siltlog table create orders
  siltlog table create customers --upsert --partition-by none
  siltlog table create clicks --name recent_clicks --retention 30d --to s3://lake/recent_clicks")]
pub struct Args {
    topic: String,
    /// The table's name [default: the topic's]
    #[arg(long)]
    name: Option<String>,
    /// Keep only the latest row of each key, and none for a key that is deleted
    #[arg(long)]
    upsert: bool,
    /// What makes a record the latest of its key [default: offset]
    #[arg(long, value_enum, value_name = "ORDER", requires = "upsert")]
    order_by: Option<OrderByArg>,
    /// Which rows share a partition, by their timestamps in UTC
    #[arg(long, value_enum, value_name = "PERIOD", default_value_t = PartitionByArg::Day)]
    partition_by: PartitionByArg,
    #[command(flatten)]
    schema: SchemaArg,
    /// A directory, or s3://bucket/prefix, that is new or empty [default: tables/NAME in the store]
    #[arg(long, value_name = "DIR|s3://…", value_parser = StoreUrl)]
    to: Option<Location>,
    /// How often a compactor commits new records to the table [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    every: Option<Duration>,
    /// Remove rows whose timestamps are older than this [default: keep them for ever]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    retention: Option<Duration>,
    /// How long old snapshots stay, for time travel and for queries that are running [default: 1d]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    keep_snapshots: Option<Duration>,
    #[command(flatten)]
    registry: RegistryArg,
    /// Only record the definition, and leave filling the table to a compactor
    #[arg(long)]
    no_sync: bool,
    /// Leave the definition as it is, and succeed, if the topic already has such a table of this name
    #[arg(long)]
    if_not_exists: bool,
    #[command(flatten)]
    pub(super) resources: ResourceArgs,
    /// Print the table's description as JSON, on stdout
    #[arg(long)]
    json: bool,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let new = args.new_table()?;
    let mut options = sync::sync_options_within(store, &args.resources)?;
    options.open_registry = Some(args.registry.opener());
    let open = OpenStore::for_sync(store, &options).await?;
    open.close(create(&open, &args, &new, options).await).await
}

async fn create(open: &OpenStore, args: &Args, new: &NewTable, options: SyncOptions) -> Result<()> {
    let (state, name) = (open.manifest.snapshot(), new.name.as_ref().unwrap_or(&new.topic));
    let topic = find_topic(&state, &new.topic)?;
    let mut table = match open.admin.create_table(&open.reader, new).await {
        Err(error @ TableAdminError::TableExists(_)) if args.if_not_exists => {
            let table = open.admin.describe_table(&open.reader, name).await?;
            if table.summary.topic_id != topic.id {
                return Err(anyhow!("{error}, and follows another topic"));
            }
            let TableSummary { upsert, order_by, partition_by, .. } = table.summary;
            if (upsert, order_by, partition_by)
                != (new.is_upsert, new.is_upsert.then_some(new.order_by), new.partition_by)
            {
                return Err(anyhow!("{error}, with another --upsert, --order-by or --partition-by"));
            }
            note(error);
            table
        }
        created => {
            let table = created?;
            let is_adopted =
                |id| open.manifest.snapshot().any_table(id).is_some_and(|table| table.definition.predecessor.is_some());
            let origin = if is_adopted(table.summary.id) { ", from the files that were kept there" } else { "" };
            note(format_args!("created table {name} at {}{origin}", table.summary.location));
            table
        }
    };
    if args.registry.is_flag() && args.registry.has_login() {
        note(format_args!(
            "warning: the registry's login is not stored; give the same URL, with its login, in {REGISTRY_VARIABLE} to \
             every node and command that syncs the table"
        ));
    }
    crate::transaction::warn_if_open(&state, topic.partitions(), None);
    if args.no_sync {
        note("a compactor will fill it, and so does `siltlog table sync`");
    } else {
        let records = count(table.summary.lag, "record");
        note(format_args!("reading {records}; if you interrupt this, a compactor or `siltlog table sync` goes on"));
        let synced = sync::sync_one(&open.manifest, options, table.summary.id).await;
        synced.with_context(|| format!("table {name} exists, but could not be filled"))?;
        table = open.admin.describe_table(&open.reader, name).await?;
        note(format_args!("table {name} has {} ({})", count(table.summary.rows, "row"), size(table.summary.bytes)));
    }
    if args.json {
        return terminal::print_json(&table);
    }
    if table.metadata_location.is_some() {
        show::queries(name, TableAccess::Path { location: &table.summary.location }).into_iter().for_each(note);
    }
    Ok(())
}

impl Args {
    fn new_table(&self) -> Result<NewTable> {
        Ok(NewTable {
            topic: self.topic.clone(),
            name: self.name.clone(),
            is_upsert: self.upsert,
            order_by: if self.order_by == Some(OrderByArg::Time) { TableOrder::Time } else { TableOrder::Offset },
            partition_by: match self.partition_by {
                PartitionByArg::Day => TablePeriod::Day,
                PartitionByArg::Hour => TablePeriod::Hour,
                PartitionByArg::Month => TablePeriod::Month,
                PartitionByArg::None => TablePeriod::None,
            },
            schema: self.schema.pins()?.map(|pins| pins.to_string()),
            to: self.to.clone(),
            every: self.every,
            retention: self.retention,
            keep_snapshots: self.keep_snapshots,
            registry: self.registry.url_without_login()?,
        })
    }
}
