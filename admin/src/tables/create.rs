//! Checks a new table's definition and records it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use siltlog_metadata::tables::{CreateTable, TableDefinition, TablePartitioning};
use siltlog_metadata::{FormatLevel, Request, State, TableId, TopicRef};
use siltlog_reader::Reader;
use siltlog_store::Location;
use utoipa::ToSchema;

use super::location::table_url;
use super::{SettingsChange, TableAdminError, TableDescription};
use crate::{Admin, AdminError, check_topic_name};

/// A table to create. What is `None` gets its default.
#[derive(Debug, Clone, Default)]
pub struct NewTable {
    pub topic: String,
    /// The default is the topic's name.
    pub name: Option<String>,
    pub is_upsert: bool,
    pub order_by: TableOrder,
    pub partition_by: TablePeriod,
    /// The JSON text of a `--schema` file.
    pub schema: Option<String>,
    /// The default is `tables/NAME` in the store.
    pub to: Option<Location>,
    pub every: Option<Duration>,
    pub retention: Option<Duration>,
    pub keep_snapshots: Option<Duration>,
    /// The URL of another schema registry, with no login.
    pub registry: Option<String>,
}

/// What makes a record the latest of its key in an upsert table.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum TableOrder {
    #[default]
    Offset,
    Time,
}

/// The span of time whose rows share a partition of a table.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum TablePeriod {
    #[default]
    Day,
    Hour,
    Month,
    None,
}

impl Admin {
    /// Records a table's definition. The table has no files until its first sync, unless it adopts those that a deleted
    /// table has left.
    pub async fn create_table(&self, reader: &Reader, new: &NewTable) -> Result<TableDescription, TableAdminError> {
        let name = new.name.as_ref().unwrap_or(&new.topic);
        new.check()?;
        let (every, keep_snapshots) = (new.every, new.keep_snapshots);
        let change =
            SettingsChange { schema: new.schema.clone(), every, retention: Some(new.retention), keep_snapshots };
        let settings = change.apply_to_defaults()?;

        let (head, log) = (self.manifest.sync().await?, self.manifest.store());
        if head.format_level() < FormatLevel::SECOND {
            return Err(AdminError::NeedsUpgrade.into());
        }
        let topic = head.topic_named(&new.topic);
        let topic = topic.ok_or_else(|| AdminError::NoSuchTopic(TopicRef::Name(new.topic.as_str().into())))?;
        check_name_is_free(&head, name)?;
        let location = match &new.to {
            Some(to) => Some(self.check_destination(to).await?),
            None => None,
        };
        let mut definition = TableDefinition {
            id: TableId::from_random(self.manifest.host().random()),
            name: name.clone(),
            topic: topic.id,
            is_upsert: new.is_upsert,
            is_ordered_by_time: new.order_by == TableOrder::Time,
            partitioning: TablePartitioning::from(new.partition_by).into(),
            location,
            store_url: siltlog_tables::store_url(log),
            registry: new.registry.clone(),
            predecessor: None,
            settings,
        };
        definition.check().map_err(|why| TableAdminError::Invalid(why.to_owned()))?;
        if let Some(other) = head.table_overlapping(&definition) {
            let url = table_url(&definition.store_url, &other.definition);
            return Err(TableAdminError::Conflict(format!(
                "the table would overlap the table {:?} at {url}; choose another location",
                other.definition.name
            )));
        }
        definition.predecessor = siltlog_tables::check_location(log, &definition, self.instance_credentials).await?;
        if definition.predecessor.is_some() && definition.settings.retention_ms.is_some() {
            return Err(TableAdminError::Conflict(format!(
                "the table would adopt files that were kept, and a retention could remove their rows. Create it without \
                 one, and then run `siltlog table alter {name} --retention`, which shows what goes"
            )));
        }
        self.run_on_table(&head, name, Request::CreateTable(CreateTable { definition })).await?;
        // Any other error would say that nothing was changed.
        self.describe_table(reader, name).await.map_err(|error| {
            AdminError::OutcomeUnknown(format!("the table was created, but could not be described: {error}")).into()
        })
    }
}

impl NewTable {
    fn check(&self) -> Result<(), TableAdminError> {
        let invalid = |why: &str| Err(TableAdminError::Invalid(why.to_owned()));
        // The name becomes a folder, so it has the rules of a topic's name, which keep it from leading anywhere else.
        if let Some(Err(AdminError::InvalidName { name, why })) = self.name.as_deref().map(check_topic_name) {
            return invalid(&format!("{name:?} cannot be a table's name: {why}"));
        }
        // The URL is never quoted, since it may hold a password.
        match self.registry.as_deref() {
            Some(url) if url.contains(['@', '?', '#']) => {
                invalid("a registry's URL is stored where anyone can read it, so it must have no login and no query")
            }
            Some(url) if !["http://", "https://"].iter().any(|scheme| url.starts_with(scheme)) => {
                invalid("a registry's URL begins with http:// or https://")
            }
            _ => Ok(()),
        }
    }
}

/// Names that differ only in case count as the same, because SQL engines and some file systems would mix the tables up.
fn check_name_is_free(state: &State, name: &str) -> Result<(), TableAdminError> {
    let Some(table) = state.table_named_like(name) else {
        return Ok(());
    };
    let taken = &table.definition.name;
    Err(if table.is_deleted {
        TableAdminError::Conflict(format!(
            "the files of the deleted table {taken:?} are still to be removed, which a compactor or `siltlog table \
             sync` does"
        ))
    } else if taken == name {
        TableAdminError::TableExists(name.to_owned())
    } else {
        TableAdminError::Conflict(format!("query engines could not tell {name:?} from the table {taken:?}"))
    })
}

impl From<TablePeriod> for TablePartitioning {
    fn from(period: TablePeriod) -> Self {
        match period {
            TablePeriod::Day => Self::Day,
            TablePeriod::Hour => Self::Hour,
            TablePeriod::Month => Self::Month,
            TablePeriod::None => Self::None,
        }
    }
}

impl From<TablePartitioning> for TablePeriod {
    fn from(partitioning: TablePartitioning) -> Self {
        match partitioning {
            TablePartitioning::Day => Self::Day,
            TablePartitioning::Hour => Self::Hour,
            TablePartitioning::Month => Self::Month,
            TablePartitioning::None => Self::None,
        }
    }
}
