//! Writes the lines that query a table, for a user to paste into each engine.

use serde::Serialize;
use utoipa::ToSchema;

/// How an engine finds a table.
#[derive(Debug, Clone, Copy)]
pub enum TableAccess<'a> {
    /// Through a node's REST catalog, whose `url` ends in `/iceberg`.
    Catalog { url: &'a str, needs_login: bool },
    /// By the table's `version-hint.text`, with no node running.
    Path { location: &'a str },
}

/// The lines that show a table's first rows in one engine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, ToSchema)]
pub struct QueryExample {
    /// `DuckDB`, `Spark`, `Polars` or `pyiceberg`.
    pub engine: &'static str,
    /// `sql` or `python`.
    pub language: &'static str,
    pub code: String,
}

/// The lines that query the table `name` in DuckDB, Spark, Polars and pyiceberg.
pub fn query_examples(name: &str, access: TableAccess<'_>) -> Vec<QueryExample> {
    let [duckdb, spark, polars, pyiceberg] = match access {
        TableAccess::Catalog { url, needs_login } => through_catalog(name, url, needs_login),
        TableAccess::Path { location } => by_path(location),
    };
    let example = |engine, language, lines: Vec<String>| QueryExample { engine, language, code: lines.join("\n") };
    vec![
        example("DuckDB", "sql", duckdb),
        example("Spark", "python", spark),
        example("Polars", "python", polars),
        example("pyiceberg", "python", pyiceberg),
    ]
}

fn by_path(location: &str) -> [Vec<String>; 4] {
    let (sql, python) = (sql_string(location), python_string(location));
    [
        vec![format!("SELECT * FROM iceberg_scan({sql}) LIMIT 10;")],
        vec![format!("spark.read.format(\"iceberg\").load({python}).show(10)")],
        vec!["import polars as pl".into(), format!("print(pl.scan_iceberg({python}).head(10).collect())")],
        vec![
            "from pyiceberg.table import StaticTable".into(),
            format!("print(StaticTable.from_metadata({python}).scan(limit=10).to_arrow())"),
        ],
    ]
}

fn through_catalog(name: &str, url: &str, needs_login: bool) -> [Vec<String>; 4] {
    let duckdb_login =
        if needs_login { "CLIENT_ID 'USER', CLIENT_SECRET 'PASSWORD'" } else { "AUTHORIZATION_TYPE 'none'" };
    let duckdb = vec![
        format!("ATTACH '' AS lake (TYPE iceberg, ENDPOINT {}, {duckdb_login});", sql_string(url)),
        format!("SELECT * FROM lake.siltlog.{} LIMIT 10;", quoted(name, '"')),
    ];

    let settings = [("", "org.apache.iceberg.spark.SparkCatalog"), (".type", "rest"), (".uri", url)];
    let settings = settings.into_iter().chain(needs_login.then_some((".credential", "USER:PASSWORD")));
    let set = |(key, value)| format!("spark.conf.set(\"spark.sql.catalog.lake{key}\", {})", python_string(value));
    let show = format!("spark.table({}).show(10)", python_string(&format!("lake.siltlog.{}", quoted(name, '`'))));
    let spark = settings.map(set).chain([show]).collect();

    let login = if needs_login { ", credential=\"USER:PASSWORD\"" } else { "" };
    // The name is given as a tuple, since pyiceberg would split a string at every dot.
    let load = [
        "from pyiceberg.catalog import load_catalog".to_owned(),
        format!("catalog = load_catalog(\"lake\", type=\"rest\", uri={}{login})", python_string(url)),
        format!("table = catalog.load_table((\"siltlog\", {}))", python_string(name)),
    ];
    let polars =
        [&["import polars as pl".into()], &load[..], &["print(pl.scan_iceberg(table).head(10).collect())".into()]];
    let pyiceberg = [&load[..], &["print(table.scan(limit=10).to_arrow())".into()]];
    [duckdb, spark, polars.concat(), pyiceberg.concat()]
}

fn sql_string(text: &str) -> String {
    quoted(text, '\'')
}

/// Quotes `text` as SQL does, by doubling any `quote` in it.
fn quoted(text: &str, quote: char) -> String {
    format!("{quote}{}{quote}", text.replace(quote, &format!("{quote}{quote}")))
}

/// Every escape that JSON's writer uses means the same in Python.
fn python_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code(name: &str, access: TableAccess<'_>) -> [String; 4] {
        Vec::from_iter(query_examples(name, access).into_iter().map(|example| example.code)).try_into().unwrap()
    }

    #[test]
    fn a_path_cannot_end_the_string_that_holds_it() {
        let [duckdb, python @ ..] = code("t", TableAccess::Path { location: "/it's \"a\"\\b\n" });
        assert_eq!(duckdb, "SELECT * FROM iceberg_scan('/it''s \"a\"\\b\n') LIMIT 10;");
        assert!(python.iter().all(|code| code.contains(r#"("/it's \"a\"\\b\n")"#)), "{python:?}");
    }

    #[test]
    fn a_name_with_dots_stays_one_name() {
        let access = TableAccess::Catalog { url: "http://a'b/iceberg", needs_login: false };
        let [duckdb, spark, polars, pyiceberg] = code("shop.new-orders", access);
        assert!(duckdb.contains("'http://a''b/iceberg'") && duckdb.contains(r#"siltlog."shop.new-orders""#));
        assert!(spark.contains(r#""lake.siltlog.`shop.new-orders`""#), "{spark}");
        assert!([polars, pyiceberg].iter().all(|code| code.contains(r#"("siltlog", "shop.new-orders")"#)));
    }
}
