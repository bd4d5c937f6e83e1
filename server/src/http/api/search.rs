//! The route that searches a topic, one page for each request.

use std::sync::Arc;

use axum::extract::{Path, Query};
use axum::response::Response;
use serde::Deserialize;
use siltlog_admin::retry_if_collected;
use siltlog_metadata::access::AclOperation::Read;
use siltlog_metadata::access::Resource;
use siltlog_metadata::{State, TopicRef};
use siltlog_reader::ReadError;
use siltlog_records::record::whole_number;
use siltlog_records::search::{Order, Search, SearchPage};
use siltlog_records::{Cursor, Filter, RecordSelector};
use utoipa::ToSchema;

use super::fetch::{BodyChunk, RecordSchema, page};
use super::removed::{self, RemovedPartition};
use super::{NoQuery, PlaceForm, ServerState, TopicPath, choose_partitions, find_topic};
use crate::http::auth::AuthContext;
use crate::http::body::JsonObject;
use crate::http::problem::{Code, Problem};
use crate::http::wait_for_capacity;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SearchForm {
    /// The default is `newest`.
    order: Option<Order>,
    /// Where to begin. A time selects exactly the records whose timestamps are at or after it, or with the order
    /// `newest`, before it.
    from: Option<PlaceForm>,
    /// Read only this partition.
    #[schema(maximum = 2147483647)]
    #[serde(default, deserialize_with = "whole_number")]
    partition: Option<u32>,
    /// Return only records with this key.
    key: Option<String>,
    /// Return only records that have this text in their key, their value or a header, even if it is spelled there with
    /// JSON's escapes. Case matters.
    text: Option<String>,
    /// Whether a `key` or `text` such as `ff 00 41` also matches those bytes in a binary field.
    hex: Option<bool>,
    /// Whether a key or a value that has a schema also comes decoded, as `key_decoded` or `value_decoded`. `key` and
    /// `text` match the decoded forms in any case.
    decode: Option<bool>,
    #[schema(minimum = 1, maximum = 1000, default = 50)]
    #[serde(default, deserialize_with = "whole_number")]
    limit: Option<u32>,
    /// The `cursor` of the last response, to get the next page. `from` is then ignored.
    cursor: Option<String>,
}

/// One page of a search's results.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
#[schema(as = Found)]
struct SearchResponse {
    records: Vec<RecordSchema>,
    /// The cursor of the next page. It is null once there is no more to search.
    cursor: Option<String>,
    /// How many offsets this response covers.
    searched: u64,
    /// How many offsets are left to search.
    unsearched: u64,
    /// The partitions that no longer have the place that `from` or `cursor` names.
    removed: Vec<RemovedPartition>,
}

/// Search a topic
///
/// Pages through the committed records of all its partitions, merged by time. A request reads for about two seconds at
/// most, so a page may be short or empty although it has a cursor.
#[utoipa::path(
    post, path = "/v1/topics/{topic}/search", tag = "records", params(TopicPath), request_body = SearchForm,
    responses(
        (status = 200, description = "A page.", body = SearchResponse),
        (status = 404, description = "There is no such topic or partition."),
    ),
)]
pub(super) async fn search(
    server: ServerState,
    auth: AuthContext,
    Path(TopicPath { topic }): Path<TopicPath>,
    _: Query<NoQuery>,
    JsonObject(form): JsonObject<SearchForm>,
) -> Result<Response, Problem> {
    auth.check(Read, Resource::Topic(&topic)).await?;
    let (order, limit) = (form.order.unwrap_or_default(), super::limit(form.limit, 50, 1000)?);
    let filter = Filter::new(form.key, form.text.as_deref(), form.hex.unwrap_or_default());
    let selector = RecordSelector::new(filter, auth.schema_catalog(), form.decode.unwrap_or_default());
    let (search, from) = (&Search { order, selector, limit }, form.from.map(|from| from.place("from")).transpose()?);
    let (head, node) = (server.head().await?, &server.node);
    let topic = find_topic(&head, &topic)?;
    let partitions = choose_partitions(topic, form.partition)?;
    let _permit = wait_for_capacity(server.search_permits.acquire()).await?;
    let (from, removed_at_begin) = match form.cursor {
        Some(cursor) => Cursor::parse(&cursor)
            .filter(|cursor| cursor.is_for(topic, &partitions))
            .map(|cursor| (cursor, Vec::new()))
            .ok_or_else(|| Code::Invalid.because("cursor: it is not from a search of these partitions"))?,
        None => search.begin(&node.reader, &head, topic, partitions, from, server.now_ms()).await?,
    };
    let (id, from) = (topic.id, &from);
    let run = |state: Arc<State>| async move {
        search.run(&node.reader, state.topic(id).ok_or(ReadError::NoSuchTopic(TopicRef::Id(id)))?, from).await
    };
    let mut found = retry_if_collected(&node.manifest, run).await?;
    found.add_removed(removed_at_begin);
    let SearchPage { records, memory, next_cursor, searched, unsearched, removed } = found;
    // The permission may have been revoked during the search.
    auth.check(Read, Resource::Topic(&topic.name)).await?;
    let cursor = next_cursor.map_or("null".into(), |next_cursor| format!("\"{next_cursor}\""));
    let fields = format!(r#""cursor":{cursor},"searched":{searched},"unsearched":{unsearched},"removed":"#);
    let records = BodyChunk::new(&server, records, memory).await?;
    Ok(page(vec![records], &[fields.as_bytes(), &removed::to_json_array(removed)].concat()))
}
