//! A blocking HTTP/1.0 client, in which a body is all that follows the headers. It sends exactly what it is given.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::wait::DEFAULT_TIMEOUT;

/// A client of one address, with the headers that it sends in every request.
#[derive(Clone)]
pub struct Http {
    address: String,
    headers: BTreeMap<String, String>,
}

/// A request that has been sent, and whose response has not been read yet.
pub struct PendingResponse(BufReader<TcpStream>);

#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    /// The headers, by their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

/// A stream of server-sent events.
pub struct Events(BufReader<TcpStream>);

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Event {
    pub name: Option<String>,
    pub id: Option<String>,
    pub data: Option<String>,
}

impl Http {
    pub fn new(address: &str) -> Self {
        let headers = [("host", address), ("content-type", "application/json")];
        Self { address: address.into(), headers: headers.map(|(name, value)| (name.into(), value.into())).into() }
    }

    /// Returns the same client with one more header, or with another value for a header. `name` must be in lower case.
    #[must_use]
    pub fn with_header(&self, name: &str, value: &str) -> Self {
        let mut other = self.clone();
        other.headers.insert(name.into(), value.into());
        other
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> HttpResponse {
        self.send("GET", path, "")
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: impl AsRef<[u8]>) -> HttpResponse {
        self.send("POST", path, body)
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> HttpResponse {
        self.try_send(method, path, body).expect("a response")
    }

    pub fn try_send(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> io::Result<HttpResponse> {
        self.begin(method, path, body)?.response()
    }

    /// Sends a request, and returns without waiting for its response.
    pub fn begin(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> io::Result<PendingResponse> {
        let mut socket = TcpStream::connect(&self.address)?;
        socket.set_read_timeout(Some(DEFAULT_TIMEOUT))?;
        socket.set_nodelay(true)?;
        let mut headers = self.headers.clone();
        headers.entry("content-length".into()).or_insert(body.as_ref().len().to_string());
        let lines = String::from_iter(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        socket.write_all(format!("{method} {path} HTTP/1.0\r\n{lines}\r\n").as_bytes())?;
        // A write error is ignored, because a server that refuses a request early stops reading it. The response says
        // why.
        let _ = socket.write_all(body.as_ref());
        Ok(PendingResponse(BufReader::new(socket)))
    }

    /// Requests a stream of server-sent events, and returns once it has begun.
    #[track_caller]
    pub fn events(&self, path: &str) -> Events {
        let mut pending = self.begin("GET", path, "").expect("send a request");
        let head = pending.read_head().expect("a response");
        assert_eq!((head.status, &*head.headers["content-type"]), (200, "text/event-stream"));
        Events(pending.0)
    }
}

impl PendingResponse {
    pub fn response(mut self) -> io::Result<HttpResponse> {
        let mut response = self.read_head()?;
        let size_bytes = response.headers.get("content-length").and_then(|size| size.parse().ok());
        self.0.take(size_bytes.unwrap_or(u64::MAX)).read_to_string(&mut response.body)?;
        Ok(response)
    }

    fn read_head(&mut self) -> io::Result<HttpResponse> {
        let lines = read_until_blank_line(&mut self.0)?;
        let status = lines.first().and_then(|line| line.split(' ').nth(1)?.parse().ok());
        let status = status.ok_or_else(|| io::Error::other(format!("not HTTP: {lines:?}")))?;
        let pairs = lines[1..].iter().filter_map(|line| line.split_once(':'));
        let headers = pairs.map(|(name, value)| (name.to_lowercase(), value.trim().to_owned())).collect();
        Ok(HttpResponse { status, headers, body: String::new() })
    }
}

impl HttpResponse {
    /// Asserts the status, and returns the body's JSON, or null if there is no body.
    #[track_caller]
    pub fn expect(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        if self.body.is_empty() { Value::Null } else { serde_json::from_str(&self.body).expect("a response in JSON") }
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        self.expect(200)
    }

    /// Asserts that the body is a problem document with `text` somewhere in its detail, and returns the document.
    #[track_caller]
    pub fn assert_problem(&self, status: u16, text: &str) -> Value {
        let problem = self.expect(status);
        assert_eq!((&*self.headers["content-type"], &problem["status"]), ("application/problem+json", &status.into()));
        assert!(problem["detail"].as_str().is_some_and(|detail| detail.contains(text)), "no {text:?} in {problem}");
        problem
    }
}

impl Iterator for Events {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let lines = read_until_blank_line(&mut self.0).expect("read an event");
        let field = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name)).map(str::to_owned);
        (!lines.is_empty()).then(|| Event { name: field("event: "), id: field("id: "), data: field("data: ") })
    }
}

/// Reads the lines before the next blank one.
fn read_until_blank_line(socket: &mut BufReader<TcpStream>) -> io::Result<Vec<String>> {
    socket.lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty)).collect()
}
