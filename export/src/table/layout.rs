//! Defines what a table has beside its fields: its folders, and the names of the columns that every row has.

use std::fmt;
use std::str::FromStr;

use chrono::{Datelike, NaiveDate};
use serde::{Deserialize, Serialize};

use super::time::{DAY_MS, readable_ms};

/// The choices of folders and column names, which stay the same for all runs on a destination.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableLayout {
    pub partitioning: Partitioning,
    pub prefix: ColumnPrefix,
}

/// How rows are divided among folders, by their timestamps in UTC.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Partitioning {
    #[default]
    Day,
    Hour,
    Month,
    None,
}

/// The span of time that has one folder, counted in the unit of its [`Partitioning`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Period(pub i32);

/// What the names of the columns for a record's partition, offset, timestamp, key and headers begin with.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnPrefix(String);

pub const REST: &str = "_rest";
pub const VALUE: &str = "_value";
pub const TOMBSTONE: &str = "_tombstone";
pub const FAR_TIMESTAMP: &str = "_far_timestamp";
/// pyarrow adds columns with these names while it reads.
const PYARROW_COLUMNS: [&str; 4] = ["__batch_index", "__filename", "__fragment_index", "__last_in_fragment"];
const MAX_PREFIX_BYTES: usize = 64;
const HOUR_MS: i64 = DAY_MS / 24;

impl TableLayout {
    /// Returns the column names that no JSON field may take.
    pub fn reserved_names(&self) -> Vec<String> {
        let fixed = [REST, VALUE, TOMBSTONE, FAR_TIMESTAMP].iter().chain(&PYARROW_COLUMNS);
        fixed.chain(self.partitioning.columns()).map(ToString::to_string).chain(self.prefix.names()).collect()
    }
}

impl Partitioning {
    /// The columns that engines make from the folders' names, from the outermost folder in.
    pub fn columns(self) -> &'static [&'static str] {
        match self {
            Self::Day => &["date"],
            Self::Hour => &["date", "hour"],
            Self::Month => &["month"],
            Self::None => &[],
        }
    }

    pub fn period(self, timestamp_ms: i64) -> Period {
        let count = |unit_ms| readable_ms(timestamp_ms).div_euclid(unit_ms) as i32;
        Period(match self {
            Self::Day => count(DAY_MS),
            Self::Hour => count(HOUR_MS),
            Self::Month => {
                let date = date(count(DAY_MS));
                date.year() * 12 + date.month0() as i32
            }
            Self::None => 0,
        })
    }

    /// Returns the period's folder, which ends in a slash unless it is empty.
    pub fn folder(self, Period(count): Period) -> String {
        match self {
            Self::Day => format!("date={}/", date(count)),
            // With a leading zero, DuckDB would take the hour for text.
            Self::Hour => format!("date={}/hour={}/", date(count.div_euclid(24)), count.rem_euclid(24)),
            Self::Month => format!("month={:04}-{:02}/", count / 12, count % 12 + 1),
            Self::None => String::new(),
        }
    }

    /// How many folders deep `path` is, if each of them is named as this partitioning names them.
    pub fn depth_of(self, path: &str) -> Option<usize> {
        let mut columns = self.columns().iter();
        let is_ours = |folder: &str| folder.split_once('=').is_some_and(|(name, _)| columns.next() == Some(&name));
        path.split_terminator('/').all(is_ours).then(|| path.split_terminator('/').count())
    }
}

fn date(days: i32) -> NaiveDate {
    NaiveDate::from_epoch_days(days).expect("a day lies in the years 1 to 9999")
}

impl ColumnPrefix {
    pub(super) fn names(&self) -> [String; 5] {
        ["partition", "offset", "timestamp", "key", "headers"].map(|name| format!("{self}{name}"))
    }
}

impl Default for ColumnPrefix {
    fn default() -> Self {
        Self("_".into())
    }
}

impl FromStr for ColumnPrefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_PREFIX_BYTES || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            return Err(format!("a prefix has at most {MAX_PREFIX_BYTES} letters, digits and underscores"));
        }
        let prefix = Self(text.into());
        match prefix.names().iter().any(|name| name.eq_ignore_ascii_case(FAR_TIMESTAMP)) {
            true => Err(format!("every table already has a column named {FAR_TIMESTAMP}")),
            false => Ok(prefix),
        }
    }
}

impl fmt::Display for ColumnPrefix {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl fmt::Display for Partitioning {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Day => "day",
            Self::Hour => "hour",
            Self::Month => "month",
            Self::None => "none",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_timestamp_has_a_folder_that_engines_can_read() {
        let folders =
            |by: Partitioning| [i64::MIN, -1, DAY_MS - 1, i64::MAX].map(|ms| by.folder(by.period(ms))).concat();
        assert_eq!(folders(Partitioning::Day), "date=0001-01-01/date=1969-12-31/date=1970-01-01/date=9999-12-31/");
        assert_eq!(folders(Partitioning::Month), "month=0001-01/month=1969-12/month=1970-01/month=9999-12/");
        assert_eq!(
            folders(Partitioning::Hour),
            "date=0001-01-01/hour=0/date=1969-12-31/hour=23/date=1970-01-01/hour=23/date=9999-12-31/hour=23/"
        );
    }
}
