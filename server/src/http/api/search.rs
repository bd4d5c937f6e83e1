use std::sync::Arc;

use axum::extract::{Path, Query};
use axum::response::Response;
use serde::Deserialize;
use siltlog_admin::with_steady_index;
use siltlog_metadata::access::AclOperation::Read;
use siltlog_metadata::access::Resource;
use siltlog_metadata::{State, TopicRef};
use siltlog_reader::ReadError;
use siltlog_records::record::whole_number;
use siltlog_records::search::{Findings, Order, Search};
use siltlog_records::{Cursor, Filter};
use utoipa::ToSchema;

use super::fetch::{Outgoing, StoredRecord, page};
use super::removed::{self, RemovedForm};
use super::{NoQuery, Shared, TopicPath, Whereabouts, choose_partitions, find_topic};
use crate::http::body::Object;
use crate::http::login::AuthContext;
use crate::http::problem::{Code, Problem};
use crate::http::room;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SearchForm {
    /// `newest` by default.
    order: Option<Order>,
    /// Where to begin. A time selects exactly the records whose timestamps are at or after it, or going back, before it.
    from: Option<Whereabouts>,
    /// Only this one.
    #[schema(maximum = 2147483647)]
    #[serde(default, deserialize_with = "whole_number")]
    partition: Option<u32>,
    /// Only records with this key.
    key: Option<String>,
    /// Only records that have this in their key, their value or a header, even as JSON's escapes. Case matters.
    text: Option<String>,
    /// Whether a `key` or `text` such as `ff 00 41` also matches those bytes in a binary field.
    hex: Option<bool>,
    #[schema(minimum = 1, maximum = 1000, default = 50)]
    #[serde(default, deserialize_with = "whole_number")]
    limit: Option<u32>,
    /// From the last answer, to go on from there. `from` is then ignored.
    cursor: Option<String>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
struct Found {
    records: Vec<StoredRecord>,
    /// Null once there is no more to search.
    cursor: Option<String>,
    /// The offsets that this answer covers.
    searched: u64,
    unsearched: u64,
    /// The partitions that no longer have the place that `from` or `cursor` names.
    removed: Vec<RemovedForm>,
}

/// Search a topic
///
/// Pages through the committed records of all its partitions, merged by time. A request reads for about two seconds at
/// most, so a page may be short or empty although it has a cursor.
#[utoipa::path(
    post, path = "/v1/topics/{topic}/search", tag = "records", params(TopicPath), request_body = SearchForm,
    responses(
        (status = 200, description = "A page.", body = Found),
        (status = 404, description = "There is no such topic or partition."),
    ),
)]
pub(super) async fn search(
    door: Shared,
    visitor: AuthContext,
    Path(TopicPath { topic }): Path<TopicPath>,
    _: Query<NoQuery>,
    Object(form): Object<SearchForm>,
) -> Result<Response, Problem> {
    visitor.check(Read, Resource::Topic(&topic)).await?;
    let (order, limit) = (form.order.unwrap_or_default(), super::limit(form.limit, 50, 1000)?);
    let filter = Filter::new(form.key, form.text.as_deref(), form.hex.unwrap_or_default());
    let (search, from) = (&Search { order, filter, limit }, form.from.map(|from| from.place("from")).transpose()?);
    let (head, node) = (door.head().await?, &door.node);
    let topic = find_topic(&head, &topic)?;
    let partitions = choose_partitions(topic, form.partition)?;
    let _turn = room(door.searching.acquire()).await?;
    let (from, removed_at_begin) = match form.cursor {
        Some(cursor) => Cursor::parse(&cursor)
            .filter(|bookmark| bookmark.fits(topic, &partitions))
            .map(|bookmark| (bookmark, Vec::new()))
            .ok_or_else(|| Code::Invalid.because("cursor: it is not from a search of these partitions"))?,
        None => search.begin(&node.reader, &head, topic, partitions, from, door.now_ms()).await?,
    };
    let (id, from) = (topic.id, &from);
    let run = |state: Arc<State>| async move {
        search.run(&node.reader, state.topic(id).ok_or(ReadError::NoSuchTopic(TopicRef::Id(id)))?, from).await
    };
    let mut found = with_steady_index(&node.manifest, run).await?;
    found.add_removed(removed_at_begin);
    let Findings { records, memory, rest, searched, unsearched, removed } = found;
    // The right may have been taken away meanwhile.
    visitor.check(Read, Resource::Topic(&topic.name)).await?;
    let cursor = rest.map_or("null".into(), |rest| format!("\"{rest}\""));
    let fields = format!(r#""cursor":{cursor},"searched":{searched},"unsearched":{unsearched},"removed":"#);
    let records = Outgoing::new(&door, records, memory).await?;
    Ok(page(vec![records], &[fields.as_bytes(), &removed::list(removed)].concat()))
}
