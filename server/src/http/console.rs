//! Serves the console's files, which are built into the binary unchanged.

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

use super::HttpServer;

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$((concat!("/console/", $name), include_str!(concat!("../../console/", $name)))),*]
    };
}

const PAGE: &str = include_str!("../../console/index.html");
const FILES: &[(&str, &str)] = files![
    "api.js",
    "bill.js",
    "chart.js",
    "danger.js",
    "dialog.js",
    "diff.js",
    "dom.js",
    "format.js",
    "group-actions.js",
    "group.js",
    "groups.js",
    "icon.svg",
    "limited.js",
    "live.js",
    "main.js",
    "members.js",
    "overview.js",
    "payload.js",
    "preview.js",
    "produce.js",
    "records.js",
    "route.js",
    "settings.js",
    "style.css",
    "subject.js",
    "subjects.js",
    "table-page.js",
    "table.js",
    "tables.js",
    "theme.js",
    "topic-actions.js",
    "topic.js",
    "topics.js",
    "connection-status.js",
    "user.js",
    "watch.js",
    "widgets.js",
];

pub(super) fn routes() -> Router<Arc<HttpServer>> {
    FILES.iter().chain(&[("/", PAGE)]).fold(Router::new(), |router, &(path, text)| {
        let media_type = match path.rsplit_once('.').map(|(_, ending)| ending) {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        router.route(path, get(async move || ([(CONTENT_TYPE, media_type)], text)))
    })
}
