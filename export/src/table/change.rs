//! The column that says which change in a database a row comes from. Only an upsert table has it, since only that
//! meets a TRUNCATE or a new column after the row's own event has been read.

use serde::Deserialize;
use siltlog_records::decode::Value;
use siltlog_records::decode::change::{ChangeEvent, SourcePosition};

use super::declared::CHANGE;
use super::row::Row;
use super::schema::{ColumnType, Field};
use crate::latest::EventPlace;

/// The source table of a stored row, and the place of its event.
pub struct RowChange {
    pub table: String,
    pub place: EventPlace,
}

const TABLE: &str = "table";
const TIME_MS: &str = "time_ms";
const LOG_POSITION: &str = "log_position";

impl RowChange {
    pub fn field() -> Field {
        let member = |name: &str, kind| Field { column: name.into(), ..Field::new(name, kind) };
        let members = [(TABLE, ColumnType::String), (TIME_MS, ColumnType::Int64), (LOG_POSITION, ColumnType::Int64)];
        let kind = ColumnType::Struct(members.map(|(name, kind)| member(name, kind)).into());
        Field { is_from_decoder: true, ..member(CHANGE, kind) }
    }

    /// Returns `None` if the stored row does not come from a change event.
    pub fn of(row: Row<'_>) -> Option<Self> {
        #[derive(Deserialize)]
        struct Stored {
            table: String,
            time_ms: i64,
            log_position: i64,
        }
        let Stored { table, time_ms, log_position } = serde_json::from_slice(row.stored.change?).ok()?;
        let (position, timestamp_ms) = (SourcePosition { time_ms, log_position }, row.record.timestamp_ms);
        Some(Self { table, place: EventPlace { position, timestamp_ms, partition: row.partition, offset: row.offset } })
    }

    pub(super) fn value(event: ChangeEvent) -> Value<'static> {
        Value::Struct(vec![
            (TABLE.into(), Value::String(event.table.into())),
            (TIME_MS.into(), Value::Integer(event.position.time_ms)),
            (LOG_POSITION.into(), Value::Integer(event.position.log_position)),
        ])
    }
}
