//! The routes that list, create, describe and delete Iceberg tables.

use std::time::Duration;

use axum::extract::{Path, Query};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use siltlog_admin::tables::{
    NewTable, QueryExample, TableAccess, TableDescription, TableOperation, TableOrder, TablePeriod, TablePreview,
    TableSummary, query_examples,
};
use siltlog_metadata::State;
use siltlog_metadata::access::AclOperation::{AlterConfigs, Delete, Describe, Read};
use siltlog_metadata::access::Resource;
use siltlog_metadata::tables::Table;
use siltlog_records::parse;
use utoipa::{IntoParams, ToSchema};

use super::{NoQuery, ServerState};
use crate::http::auth::AuthContext;
use crate::http::body::{JsonObject, NoBody};
use crate::http::problem::{Code, Problem};
use crate::http::response;

#[derive(Deserialize, IntoParams)]
pub(super) struct TablePath {
    #[param(example = "orders", min_length = 1)]
    table: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListQuery {
    /// List only the tables of the topic that has this name now.
    topic: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = NewTable)]
pub(super) struct CreateForm {
    #[schema(example = "orders")]
    topic: String,
    /// The default is the topic's name.
    #[schema(pattern = "^[A-Za-z0-9._-]{1,249}$")]
    name: Option<String>,
    /// Keep only the latest row of each key.
    upsert: Option<bool>,
    order_by: Option<TableOrder>,
    partition_by: Option<TablePeriod>,
    /// The types to give to fields, as in the file of `--schema`.
    #[schema(value_type = Option<Object>)]
    schema: Option<Map<String, Value>>,
    /// How long new records gather before they are committed. The default is `1m`.
    #[schema(example = "10s")]
    every: Option<String>,
    /// How long rows are kept, by their timestamps. The default is for ever.
    #[schema(example = "90d")]
    retention: Option<String>,
    /// How long a snapshot's files outlive it. The default is `1d`.
    #[schema(example = "7d")]
    keep_snapshots: Option<String>,
    /// This and `registry` are read only to be refused with the reason.
    #[schema(ignore, value_type = Option<String>)]
    to: Option<IgnoredAny>,
    #[schema(ignore, value_type = Option<String>)]
    registry: Option<IgnoredAny>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct DescribeQuery {
    /// The URL at which engines reach the catalog. With it, the response has `queries`.
    #[param(example = "http://localhost:8080/iceberg")]
    catalog_url: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct DeleteQuery {
    /// Only forget the table, and leave its files where they are.
    keep_files: Option<bool>,
    /// Go ahead only if the table of this name still has this `id`.
    id: Option<String>,
    /// Give the preview, and change nothing.
    dry_run: Option<bool>,
}

/// A table, and on request the lines that query it.
#[derive(Serialize, ToSchema)]
pub(super) struct TableWithQueries {
    #[serde(flatten)]
    table: TableDescription,
    #[serde(skip_serializing_if = "Option::is_none")]
    queries: Option<TableQueries>,
}

/// The lines to paste into each engine.
#[derive(Serialize, ToSchema)]
struct TableQueries {
    /// These find the table through the catalog.
    catalog: Vec<QueryExample>,
    /// These find the table by its location, and need no node.
    path: Vec<QueryExample>,
}

/// The approximate size of one partition's report as JSON.
const PARTITION_REPORT_BYTES: usize = 128;

/// List the tables
///
/// Gives the same as `siltlog table list --json`.
#[utoipa::path(
    get, path = "/v1/tables", tag = "tables", params(ListQuery),
    responses((status = 200, description = "The tables, in order of name.", body = Vec<TableSummary>)),
)]
pub(super) async fn list_tables(
    server: ServerState,
    auth: AuthContext,
    Query(query): Query<ListQuery>,
) -> Result<Response, Problem> {
    server.head().await?;
    let is_listed = |state: &State, table: &Table| {
        let is_of = |name| state.topic_named(name).is_some_and(|topic| topic.id == table.definition.topic);
        query.topic.as_deref().is_none_or(is_of)
            && auth.authorizer_in(state).check_table(Describe, state, table).is_ok()
    };
    server.report(TableSummary::matching(&server.node.manifest, &server.node.reader, is_listed).await?).await
}

/// Create a table
///
/// The table lies in the store, and gets its first rows at a compactor's next sync.
#[utoipa::path(
    post, path = "/v1/tables", tag = "tables", request_body = CreateForm,
    responses(
        (status = 201, description = "The new table.", body = TableDescription),
        (status = 404, description = "There is no such topic."),
        (status = 409, description = "The name or the location is taken, or the store has as many tables as it can."),
    ),
)]
pub(super) async fn create_table(
    server: ServerState,
    auth: AuthContext,
    _: Query<NoQuery>,
    JsonObject(form): JsonObject<CreateForm>,
) -> Result<Response, Problem> {
    // A table copies the topic's records, and makes its retention wait.
    for operation in [Read, AlterConfigs] {
        auth.check(operation, Resource::Topic(&form.topic)).await?;
    }
    if let Some(name) = form.name.as_ref().filter(|name| **name != form.topic) {
        // Otherwise anyone with a topic could pass their records off as those of the topic with that name.
        auth.check_create(name).await?;
    }
    server.check_writer()?;
    let new = form.into_new_table()?;
    let partitions = server.node.manifest.snapshot().topic_named(&new.topic).map_or(0, |topic| topic.partition_count());
    let permit = server.responses.reserve(partitions as usize * PARTITION_REPORT_BYTES).await?;
    let table = server.node.admin.create_table(&server.node.reader, &new).await?;
    let location = [(header::LOCATION, format!("/v1/tables/{}", table.summary.name))];
    Ok((StatusCode::CREATED, location, response::json(vec![permit.fill(response::to_json(&table))])).into_response())
}

/// Describe a table
///
/// Gives the same as `siltlog table describe --json`.
#[utoipa::path(
    get, path = "/v1/tables/{table}", tag = "tables", params(TablePath, DescribeQuery),
    responses(
        (status = 200, description = "The table.", body = TableWithQueries),
        (status = 404, description = "There is no such table that the user may see."),
        (status = 409, description = "Another table has just taken the name."),
    ),
)]
pub(super) async fn describe_table(
    server: ServerState,
    auth: AuthContext,
    Path(TablePath { table: name }): Path<TablePath>,
    Query(query): Query<DescribeQuery>,
) -> Result<Response, Problem> {
    // The columns are made from the records, so seeing them takes more than Describe.
    let id = auth.find_table(&*server.head().await?, &name, Read)?.definition.id;
    let table = server.read_table(server.node.admin.describe_table(&server.node.reader, &name)).await?;
    if table.summary.id != id {
        return Err(replaced(&name));
    }
    let needs_login = server.frontend.authenticator.needs_login();
    let queries = query.catalog_url.map(|url| TableQueries {
        catalog: query_examples(&name, TableAccess::Catalog { url: &url, needs_login }),
        path: query_examples(&name, TableAccess::Path { location: &table.summary.location }),
    });
    server.report(TableWithQueries { table, queries }).await
}

/// Delete a table
///
/// A compactor then removes the table's files, which cannot be undone. Rows whose records have left the topic are lost.
#[utoipa::path(
    delete, path = "/v1/tables/{table}", tag = "tables", params(TablePath, DeleteQuery),
    responses(
        (status = 200, description = "With `dry_run`, what would be removed.", body = TablePreview),
        (status = 204, description = "It is deleted."),
        (status = 404, description = "There is no such table that the user may see."),
        (status = 409, description = "The table has another `id`."),
    ),
)]
pub(super) async fn delete_table(
    server: ServerState,
    auth: AuthContext,
    Path(TablePath { table: name }): Path<TablePath>,
    Query(query): Query<DeleteQuery>,
    _: NoBody,
) -> Result<Response, Problem> {
    let table = auth.find_table(&*server.head().await?, &name, Delete)?.definition.id;
    server.check_writer()?;
    if query.id.is_some_and(|id| id != table.to_string()) {
        return Err(replaced(&name));
    }
    let (admin, operation) =
        (&server.node.admin, TableOperation::Delete { table, keep_files: query.keep_files.unwrap_or(false) });
    if query.dry_run == Some(true) {
        return server.report(server.read_table(admin.preview_table(&server.node.reader, &operation)).await?).await;
    }
    admin.perform_on_table(&operation).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn replaced(name: &str) -> Problem {
    Code::Changed.because(format!("the table {name:?} is no longer the same one: another has taken its name"))
}

impl CreateForm {
    fn into_new_table(self) -> Result<NewTable, Problem> {
        // These would let a user have the nodes write to any place, or call any address, with the nodes' own access.
        if self.to.is_some() || self.registry.is_some() {
            return Err(Code::Invalid.because("`to` and `registry` can be given only to `siltlog table create`"));
        }
        let duration = |name: &str, text: Option<String>| -> Result<Option<Duration>, Problem> {
            let parsed = text.as_deref().map(parse::duration).transpose();
            parsed.map_err(|help| Code::Invalid.because(format!("{name}: {help}")))
        };
        Ok(NewTable {
            topic: self.topic,
            name: self.name,
            is_upsert: self.upsert.unwrap_or(false),
            order_by: self.order_by.unwrap_or_default(),
            partition_by: self.partition_by.unwrap_or_default(),
            schema: self.schema.map(|pins| Value::Object(pins).to_string()),
            to: None,
            every: duration("every", self.every)?,
            retention: duration("retention", self.retention)?,
            keep_snapshots: duration("keep_snapshots", self.keep_snapshots)?,
            registry: None,
        })
    }
}
