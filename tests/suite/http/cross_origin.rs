//! Tests the checks of origin and host, with requests that another web page could make a browser send. `console.py`
//! does the same in a real browser.

use siltlog_rig::Store;

use super::{RECORDS, TestEnv, numbered};

#[test]
fn no_route_answers_another_origin_or_a_rebound_name() {
    let env = TestEnv::new(1);
    let port = env.node.http_address().rsplit_once(':').unwrap().1;
    let rebound = format!("pages.example:{port}");
    let foreign_clients = [
        env.http.with_header("origin", "https://pages.example"),
        env.http.with_header("origin", "null"),
        env.http.with_header("origin", "http://127.0.0.1:1"),
        env.http.with_header("sec-fetch-site", "same-site"),
        env.http.with_header("host", &rebound).with_header("origin", &format!("http://{rebound}")),
        env.http.with_header("host", "localhost.pages.example"),
    ];
    let document = env.http.get("/openapi.json").ok();
    let mut routes = vec![("GET".to_owned(), "/".to_owned()), ("OPTIONS".to_owned(), RECORDS.to_owned())];
    for (path, methods) in document["paths"].as_object().unwrap().iter().filter(|(path, _)| *path != "/healthz") {
        let path = path.replace("{topic}", "t").replace("{partition}", "0").replace("{group}", "g");
        routes.extend(methods.as_object().unwrap().keys().map(|method| (method.to_uppercase(), path.clone())));
    }
    assert!(routes.len() > 20);
    for (foreign_client, (method, path)) in
        foreign_clients.iter().flat_map(|client| routes.iter().map(move |route| (client, route)))
    {
        let response = foreign_client.send(method, path, numbered(0..1, 1));
        response.assert_problem(403, "this node");
        assert!(!response.headers.keys().any(|name| name.starts_with("access-control")));
    }
    assert_eq!(env.end_offsets(), [0]);
}

#[test]
fn the_nodes_own_pages_its_listed_hosts_and_a_link_to_the_console_are_allowed() {
    let env = TestEnv::on(Store::directory(), 1, &["--http-hosts", "log.example"]);
    for (host, origin) in [
        ("localhost:8080", "http://localhost:8080"),
        ("[::1]:8080", "http://[::1]:8080"),
        ("LOG.example", "https://log.example"),
        ("127.0.0.1:8080", "https://log.example"),
    ] {
        env.http.with_header("host", host).with_header("origin", origin).post(RECORDS, numbered(0..1, 1)).ok();
    }
    let link = env.http.with_header("sec-fetch-site", "cross-site").with_header("sec-fetch-mode", "navigate");
    let page = link.get("/");
    assert!(page.status == 200 && page.headers["content-security-policy"].contains("frame-ancestors 'none'"));
    link.get("/v1/topics").assert_problem(403, "own pages");
    env.http.with_header("host", "other.example").get("/").assert_problem(403, "--http-hosts");
}
