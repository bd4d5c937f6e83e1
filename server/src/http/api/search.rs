use std::sync::Arc;

use axum::extract::{Path, Query};
use axum::response::Response;
use serde::Deserialize;
use siltlog_admin::record::whole_number;
use siltlog_admin::{Bookmark, Filter, Findings, Order, Search, with_steady_index};
use siltlog_manifest::state::access::Operation::Read;
use siltlog_manifest::state::access::Resource;
use siltlog_manifest::state::{State, TopicRef};
use siltlog_reader::{Place, ReadError};
use utoipa::ToSchema;

use super::fetch::StoredRecord;
use super::{NoQuery, Shared, TopicPath, Whereabouts, choose_partitions, find_topic};
use crate::http::body::Object;
use crate::http::login::Visitor;
use crate::http::problem::{Code, Problem};
use crate::http::{answer, room};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SearchForm {
    /// `newest` by default.
    order: Option<Order>,
    /// Where to begin. Going back from a time, the records are those before it.
    from: Option<Whereabouts>,
    /// Only this one.
    #[schema(maximum = 2147483647)]
    #[serde(default, deserialize_with = "whole_number")]
    partition: Option<u32>,
    /// Only records with this key.
    key: Option<String>,
    /// Only records that have this in their key, their value or a header. Case matters.
    text: Option<String>,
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
    visitor: Visitor,
    Path(TopicPath { topic }): Path<TopicPath>,
    _: Query<NoQuery>,
    Object(form): Object<SearchForm>,
) -> Result<Response, Problem> {
    visitor.check(Read, Resource::Topic(&topic)).await?;
    let (order, limit) = (form.order.unwrap_or_default(), super::limit(form.limit, 50, 1000)?);
    let search = &Search { order, filter: Filter::new(form.key, form.text.as_deref()), limit };
    let from = match (form.from.map(|from| from.place("from")).transpose()?, order) {
        (Some(Place::Offset(offset)), Order::Newest) => Place::Offset(offset.saturating_add(1)),
        (Some(from), _) => from,
        (None, Order::Newest) => Place::End,
        (None, Order::Oldest) => Place::Start,
    };
    let (head, node) = (door.head().await?, &door.node);
    let topic = find_topic(&head, &topic)?;
    let partitions = choose_partitions(topic, form.partition)?;
    let _turn = room(door.searching.acquire()).await?;
    let from = &match form.cursor {
        Some(cursor) => Bookmark::parse(&cursor)
            .filter(|bookmark| bookmark.fits(topic, &partitions))
            .ok_or_else(|| Code::Invalid.because("cursor: it is not from a search of these partitions"))?,
        None => Bookmark::new(
            topic,
            partitions.start,
            node.reader.offsets_of(&head, topic, partitions, from, door.now_ms()).await?,
        ),
    };
    let id = topic.id;
    let run = |state: Arc<State>| async move {
        let topic = state.topic(id).ok_or(ReadError::NoSuchTopic(TopicRef::Id(id)))?;
        search.run(&node.reader, node.manifest.host(), topic, from).await
    };
    let Findings { records, rest, searched, unsearched } = with_steady_index(&node.manifest, run).await?;
    // The right may have been taken away meanwhile.
    visitor.check(Read, Resource::Topic(&topic.name)).await?;
    let cursor = rest.map_or("null".into(), |rest| format!("\"{rest}\""));
    let end = format!(r#"],"cursor":{cursor},"searched":{searched},"unsearched":{unsearched}}}"#);
    let json = [br#"{"records":["#, &records.join(&b',')[..], end.as_bytes()].concat();
    Ok(answer::json(vec![door.leaving.lodge(json).await?]))
}
