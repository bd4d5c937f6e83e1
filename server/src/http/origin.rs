//! Keeps other web pages in the user's browser from calling this node.
//!
//! Such a page can send requests here, which its `Origin` and `Sec-Fetch-Site` headers reveal. It can also make its own
//! name resolve to this node (DNS rebinding), and then counts as our own origin; only its `Host` header reveals that.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderName, HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::connection::Connection;
use super::problem::{Code, Problem};
use super::{HttpOptions, HttpServer};

/// The security headers of every response.
const HEADERS: [(&str, &str); 5] = [
    ("cache-control", "no-store"),
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

/// Nobody can register a name under these domains, so no page on the web has one.
const PRIVATE_DOMAINS: [&str; 4] = [".internal", ".local", ".svc", ".home.arpa"];

/// Middleware that refuses a foreign host or origin, and adds the security headers.
pub(super) async fn guard(
    State(server): State<Arc<HttpServer>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match check(&server.options, connection.is_local, &request) {
        Ok(()) => next.run(request).await,
        Err(problem) => problem.into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().entry(HeaderName::from_static(name)).or_insert(HeaderValue::from_static(value));
    }
    response
}

fn check(options: &HttpOptions, is_local: bool, request: &Request) -> Result<(), Problem> {
    let path = request.uri().path();
    if path == "/healthz" {
        return Ok(());
    }
    let text = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or("?"));
    let host = text(header::HOST.as_str());
    if let Some(host) = host.filter(|host| !host_name(host).is_some_and(|name| answers_to(options, is_local, &name))) {
        let shown = &host[..host.len().min(255)];
        return Err(Code::ForeignHost.because(format!(
            "this node does not answer to the host {shown:?}; if that is its name, start it with that in --http-hosts"
        )));
    }
    let is_own = |origin: &str| {
        let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://")).unwrap_or_default();
        host.is_some_and(|host| host.eq_ignore_ascii_case(authority))
            // Behind a proxy that rewrites the host, the origin is instead one of the names in `--http-hosts`.
            || host_name(authority).is_some_and(|name| !is_literal_or_localhost(&name) && is_listed(options, &name))
    };
    let is_link_to_console =
        path == "/" && request.method() == Method::GET && text("sec-fetch-mode") == Some("navigate");
    let is_from_elsewhere = text("sec-fetch-site").is_some_and(|site| !["same-origin", "none"].contains(&site));
    if text(header::ORIGIN.as_str()).is_some_and(|origin| !is_own(origin)) || (is_from_elsewhere && !is_link_to_console)
    {
        return Err(Code::ForeignOrigin.because("only this node's own pages may call it from a browser"));
    }
    Ok(())
}

/// The host name of `authority` in lower case, with no port, brackets or final dot.
fn host_name(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok().filter(|_| !authority.contains('@'))?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase())
}

/// Whether this node serves requests for the host `name`. `is_local` says that the client connected to a loopback
/// address.
fn answers_to(options: &HttpOptions, is_local: bool, name: &str) -> bool {
    let is_private = !name.contains('.') || PRIVATE_DOMAINS.iter().any(|domain| name.ends_with(domain));
    is_literal_or_localhost(name)
        || (is_private && !is_local)
        || is_listed(options, name)
        || options.hosts.iter().any(|host| host == "*")
        || options.advertised_host.as_ref().is_some_and(|host| host.eq_ignore_ascii_case(name))
}

/// Whether `name` is an IP address or localhost. No name server decides where these lead, so they cannot be rebound.
fn is_literal_or_localhost(name: &str) -> bool {
    name.parse::<IpAddr>().is_ok() || name == "localhost" || name.ends_with(".localhost")
}

fn is_listed(options: &HttpOptions, name: &str) -> bool {
    options.hosts.iter().any(|host| host != "*" && host.eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_loopback_private_names_are_answered_too() {
        let options = HttpOptions {
            hosts: Vec::new(),
            advertised_host: None,
            auto_create: true,
            response_bytes: 0,
            metrics_partitions: 0,
            flush_interval: Default::default(),
            instance_credentials: false,
        };
        for (name, on_loopback, beyond) in [
            ("10.0.0.7", true, true),
            ("siltlog", false, true),
            ("siltlog.logs.svc.cluster.local", false, true),
            ("ip-10-0-0-7.ec2.internal", false, true),
            ("local.example.com", false, false),
        ] {
            assert_eq!(
                [true, false].map(|is_local| answers_to(&options, is_local, name)),
                [on_loopback, beyond],
                "{name}"
            );
        }
    }
}
