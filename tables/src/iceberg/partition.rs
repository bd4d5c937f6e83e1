//! Translates a table's partitioning into Iceberg's partition spec and partition values.

use serde::{Deserialize, Serialize};
use siltlog_export::{Partitioning, Period};

use super::Schema;

/// A table has one spec, with at most one field.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct PartitionSpec {
    spec_id: i32,
    pub fields: Vec<PartitionField>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct PartitionField {
    pub name: String,
    /// Iceberg's transforms have the names of Siltlog's partitionings.
    transform: Partitioning,
    source_id: i32,
    field_id: i32,
}

const SOURCE_COLUMN: &str = "_kafka_timestamp";
pub(super) const PARTITION_FIELD_ID: i32 = 1000;
/// Iceberg counts months from 1970, and a [`Period`] from the year 0.
const EPOCH_MONTH: i32 = 1970 * 12;

impl PartitionSpec {
    pub fn new(partitioning: Partitioning, schema: &Schema) -> Self {
        let field = (partitioning != Partitioning::None).then(|| {
            // Engines refuse a partition field that has the name of a column, so no field's column is given this one.
            let name = format!("{SOURCE_COLUMN}_{partitioning}");
            let source_id = schema.id_of(SOURCE_COLUMN).expect("a partitioned table has the records' timestamps");
            PartitionField { name, transform: partitioning, source_id, field_id: PARTITION_FIELD_ID }
        });
        Self { spec_id: 0, fields: field.into_iter().collect() }
    }

    pub fn partitioning(&self) -> Partitioning {
        self.fields.first().map_or(Partitioning::None, |field| field.transform)
    }
}

/// Returns the partition value of the files of `period`, or `None` if the table is not partitioned.
pub(super) fn partition_value(partitioning: Partitioning, Period(count): Period) -> Option<i32> {
    match partitioning {
        Partitioning::Day | Partitioning::Hour => Some(count),
        Partitioning::Month => Some(count - EPOCH_MONTH),
        Partitioning::None => None,
    }
}

pub(super) fn period_of(partitioning: Partitioning, value: i32) -> Period {
    Period(if partitioning == Partitioning::Month { value.saturating_add(EPOCH_MONTH) } else { value })
}
