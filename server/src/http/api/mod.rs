//! The HTTP API's routes, and the parsing of the parameters that they share. The doc comments on handlers and their
//! types become the OpenAPI document.

mod erase;
mod fetch;
mod groups;
mod health;
mod operation;
mod overview;
mod produce;
mod removed;
mod search;
mod tables;
mod tail;
mod topics;
mod user;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use siltlog_metadata::{State, Topic};
use siltlog_reader::OffsetSpec;
use siltlog_records::parse;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::HttpServer;
use super::problem::{Code, Problem};

type ServerState = axum::extract::State<Arc<HttpServer>>;

pub(super) fn routes() -> OpenApiRouter<Arc<HttpServer>> {
    OpenApiRouter::new()
        .routes(routes!(topics::list_topics, topics::create_topic))
        .routes(routes!(topics::describe_topic, topics::alter_topic, topics::delete_topic))
        .routes(routes!(topics::preview_topic))
        .routes(routes!(topics::restore_topic))
        .routes(routes!(erase::erase_keys))
        .routes(routes!(topics::list_settings))
        .routes(routes!(produce::produce))
        .routes(routes!(fetch::fetch))
        .routes(routes!(tail::tail))
        .routes(routes!(search::search))
        .routes(routes!(groups::list_groups))
        .routes(routes!(groups::describe_group, groups::delete_group))
        .routes(routes!(groups::reset_group))
        .routes(routes!(groups::hold_group, groups::release_group))
        .routes(routes!(tables::list_tables, tables::create_table))
        .routes(routes!(tables::describe_table, tables::delete_table))
        .routes(routes!(overview::overview))
        .routes(routes!(overview::usage))
        .routes(routes!(user::user))
        .routes(routes!(health::healthz))
        .routes(routes!(health::readyz))
        .routes(routes!(health::metrics))
}

#[derive(Deserialize, IntoParams)]
struct TopicPath {
    #[param(example = "orders", min_length = 1)]
    topic: String,
}

/// The query of a route that takes none. It refuses every parameter, so that a client does not believe that an unknown
/// one took effect.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoQuery {}

/// A place in a partition: `start`, `end`, an offset, a time in ISO 8601, or a span back from now such as `-2h`.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a place must be an offset, or a string such as \"start\", \"end\" or \"-2h\"")]
#[schema(as = Whereabouts)]
enum PlaceForm {
    #[schema(value_type = i64)]
    Offset(serde_json::Number),
    Text(String),
}

impl PlaceForm {
    fn place(&self, name: &str) -> Result<OffsetSpec, Problem> {
        match self {
            Self::Offset(offset) => place(name, &integer_text(offset)),
            Self::Text(text) => place(name, text),
        }
    }
}

/// Writes a number without a final `.0`, because JSON Schema takes `5.0` for an integer.
fn integer_text(number: &serde_json::Number) -> String {
    number.to_string().trim_end_matches(".0").to_owned()
}

/// Parses a place in a partition. `name` is the parameter that an error blames.
fn place(name: &str, text: &str) -> Result<OffsetSpec, Problem> {
    // In a query, the + of a time's zone comes as a space unless it was escaped.
    let zoned =
        text.rsplit_once(' ').filter(|(time, _)| time.contains(':')).map(|(time, zone)| format!("{time}+{zone}"));
    let place = parse::place(text).or_else(|help| zoned.and_then(|text| parse::place(&text).ok()).ok_or(help));
    place.map_err(|help| Code::Invalid.because(format!("{name}: {help}")))
}

/// Parses the `wait` parameter, which is a duration such as `500ms` or a bare number of seconds.
fn wait(text: &str, max: Duration) -> Result<Duration, Problem> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let wait = seconds.map_or_else(|| parse::duration(text), Ok);
    match wait.map_err(|help| Code::Invalid.because(format!("wait: {help}")))? {
        wait if wait <= max => Ok(wait),
        _ => Err(Code::Invalid.because(format!("wait: it must be at most {}", humantime::format_duration(max)))),
    }
}

/// Checks the `limit` parameter, or gives its default.
fn limit(requested: Option<u32>, default: u32, max: u32) -> Result<usize, Problem> {
    let limit = Some(requested.unwrap_or(default)).filter(|limit| (1..=max).contains(limit));
    Ok(limit.ok_or_else(|| Code::Invalid.because(format!("limit: it must be from 1 to {max}")))? as usize)
}

/// Finds a topic by name. `head` must be confirmed to be the head, or a topic that was just created could be reported
/// missing.
fn find_topic<'a>(head: &'a State, name: &str) -> Result<&'a Topic, Problem> {
    head.topic_named(name).ok_or_else(|| Problem::no_such_topic(name))
}

/// The partition that was asked for, or all of them.
fn choose_partitions(topic: &Topic, requested: Option<u32>) -> Result<Range<u32>, Problem> {
    let message = || no_such_partition_message(requested.unwrap_or_default(), topic.partition_count());
    topic.partition_range(requested).ok_or_else(|| Code::NoSuchPartition.because(message()))
}

fn no_such_partition_message(index: u32, count: u32) -> String {
    format!("the topic has no partition {index}; its partitions are 0 to {}", count - 1)
}
