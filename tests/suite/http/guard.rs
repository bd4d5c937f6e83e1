//! Requests as another web page would have a browser send them. `console.py` tries it with a real one.

use siltlog_rig::Store;

use super::{RECORDS, Site, numbered};

#[test]
fn no_route_answers_another_origin_or_a_rebound_name() {
    let site = Site::new(1);
    let port = site.node.http_address().rsplit_once(':').unwrap().1;
    let rebound = format!("pages.example:{port}");
    let strangers = [
        site.http.with("origin", "https://pages.example"),
        site.http.with("origin", "null"),
        site.http.with("origin", "http://127.0.0.1:1"),
        site.http.with("sec-fetch-site", "same-site"),
        site.http.with("host", &rebound).with("origin", &format!("http://{rebound}")),
        site.http.with("host", "localhost.pages.example"),
    ];
    let document = site.http.get("/openapi.json").ok();
    let mut routes = vec![("GET".to_owned(), "/".to_owned()), ("OPTIONS".to_owned(), RECORDS.to_owned())];
    for (path, methods) in document["paths"].as_object().unwrap().iter().filter(|(path, _)| *path != "/healthz") {
        let path = path.replace("{topic}", "t").replace("{partition}", "0").replace("{group}", "g");
        routes.extend(methods.as_object().unwrap().keys().map(|method| (method.to_uppercase(), path.clone())));
    }
    assert!(routes.len() > 20);
    for (stranger, (method, path)) in strangers.iter().flat_map(|one| routes.iter().map(move |route| (one, route))) {
        let answer = stranger.send(method, path, numbered(0..1, 1));
        answer.assert_problem(403, "this node");
        assert!(!answer.headers.keys().any(|name| name.starts_with("access-control")));
    }
    assert_eq!(site.end_offsets(), [0]);
}

#[test]
fn its_own_pages_its_listed_names_and_a_link_to_the_console_are_answered() {
    let site = Site::on(Store::directory(), 1, &["--http-hosts", "log.example"]);
    for (host, origin) in [
        ("localhost:8080", "http://localhost:8080"),
        ("[::1]:8080", "http://[::1]:8080"),
        ("LOG.example", "https://log.example"),
        ("127.0.0.1:8080", "https://log.example"),
    ] {
        site.http.with("host", host).with("origin", origin).post(RECORDS, numbered(0..1, 1)).ok();
    }
    let link = site.http.with("sec-fetch-site", "cross-site").with("sec-fetch-mode", "navigate");
    let page = link.get("/");
    assert!(page.status == 200 && page.headers["content-security-policy"].contains("frame-ancestors 'none'"));
    link.get("/v1/topics").assert_problem(403, "own pages");
    site.http.with("host", "other.example").get("/").assert_problem(403, "--http-hosts");
}
