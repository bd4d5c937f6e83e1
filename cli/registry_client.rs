//! Reads another schema registry through Confluent's REST API. The login in its URL is never printed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::{StatusCode, Url, header, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use siltlog_metadata::SchemaGuid;
use siltlog_metadata::schemas::SchemaType;
use siltlog_records::decode::FoundSchema;
use siltlog_registry::limits::{MAX_DEPENDENCIES, MAX_DEPENDENCY_BYTES};
use tokio::sync::OnceCell;

use crate::terminal::escape_name;

/// A client of one registry. Clones share their connections.
#[derive(Clone)]
pub struct RegistryClient {
    http: reqwest::Client,
    /// It has no login and no final slash.
    base_url: String,
    login: Option<(String, String)>,
    /// The versions that references have led to. Many schemas refer to the same few.
    referenced: Arc<Mutex<HashMap<VersionKey, Arc<SchemaBody>>>>,
    /// It is set once the URL is known to be a registry's.
    is_registry: Arc<OnceCell<()>>,
}

/// A subject and the number of one of its versions.
type VersionKey = (String, i32);

/// A schema or a subject's version, as a registry sends it.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SchemaBody {
    pub id: Option<i32>,
    pub guid: Option<String>,
    schema_type: Option<String>,
    pub schema: String,
    references: Option<Vec<ReferenceBody>>,
    #[serde(default)]
    pub metadata: Value,
    #[serde(default)]
    pub rule_set: Value,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
pub struct ReferenceBody {
    pub name: String,
    pub subject: String,
    pub version: i32,
}

/// Why one attempt at a request failed.
enum Failure {
    /// The same request may succeed later.
    Transient(anyhow::Error),
    Final(anyhow::Error),
}

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The pauses between the attempts at one request.
const RETRY_DELAYS_MS: [u64; 4] = [100, 400, 1500, 4000];
/// It is enough for the largest schema, and for the names of as many subjects as a store can hold.
const MAX_RESPONSE_BYTES: usize = 32 << 20;
/// How much of a registry's error message is repeated.
const MAX_QUOTED_BYTES: usize = 300;

impl RegistryClient {
    /// Makes no request yet. `url` begins with `http://` or `https://`, and may hold `user:password@`.
    pub fn new(url: &str) -> Result<Self> {
        const EXPECTED: &str = "a registry's URL looks like http://localhost:8081 or https://USER:PASSWORD@HOST/PATH, \
                                with any / ? # or @ in the login percent-encoded";
        let mut url = Url::parse(url).ok().context(EXPECTED)?;
        // An unencoded slash in a password would make the rest of the password a part of the path, which errors show.
        let is_plain = url.query().is_none() && url.fragment().is_none() && !url.path().contains('@');
        ensure!(["http", "https"].contains(&url.scheme()) && is_plain, EXPECTED);
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let has_login = !url.username().is_empty() || url.password().is_some();
        let login = has_login.then(|| (decode(url.username()), decode(url.password().unwrap_or_default())));
        url.set_username("").and(url.set_password(None)).ok().context(EXPECTED)?;
        let builder = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).timeout(REQUEST_TIMEOUT);
        // A redirect is not followed, so that requests go only where the operator has sent them.
        let builder = builder.redirect(redirect::Policy::none());
        // Plain HTTP needs no certificates, and a container may have none to load.
        let builder = if url.scheme() == "http" { builder.tls_certs_only([]) } else { builder };
        let http = builder.user_agent(concat!("siltlog/", env!("CARGO_PKG_VERSION"))).build()?;
        Ok(Self {
            http,
            base_url: url.as_str().trim_end_matches('/').to_owned(),
            login,
            referenced: Arc::default(),
            is_registry: Arc::default(),
        })
    }

    /// The registry's URL without its login.
    pub fn url(&self) -> &str {
        &self.base_url
    }

    pub fn has_login(&self) -> bool {
        self.login.is_some()
    }

    /// Gives `None` if the registry has no such schema.
    pub async fn schema_by_id(&self, id: i32) -> Result<Option<FoundSchema>> {
        let schema = self.schema_at(&format!("/schemas/ids/{id}")).await?;
        if schema.is_none() {
            self.is_registry.get_or_try_init(|| self.check_is_registry()).await?;
        }
        Ok(schema.map(|schema| FoundSchema { id: Some(id), ..schema }))
    }

    /// Gives `None` if the registry has no such schema.
    pub async fn schema_by_guid(&self, guid: [u8; 16]) -> Result<Option<FoundSchema>> {
        self.schema_at(&format!("/schemas/guids/{}", SchemaGuid::from(guid))).await
    }

    /// One version of a subject, even if it is soft-deleted.
    pub async fn version(&self, subject: &str, version: i32) -> Result<Option<SchemaBody>> {
        self.get(&format!("/subjects/{}/versions/{version}?deleted=true", path_segment(subject)?)).await
    }

    /// A wrong path gives status 404 for every schema, which must not be taken for schemas that are missing.
    async fn check_is_registry(&self) -> Result<()> {
        let subjects = self.get::<Vec<String>>("/subjects?limit=1").await?;
        subjects.map(drop).with_context(|| format!("there is no schema registry at {}; check its path", self.base_url))
    }

    async fn schema_at(&self, path: &str) -> Result<Option<FoundSchema>> {
        let Some(body) = self.get::<SchemaBody>(path).await? else { return Ok(None) };
        let (kind, dependencies) = (body.kind()?, self.dependencies(&body).await?);
        Ok(Some(FoundSchema { id: body.id, kind, text: body.schema, dependencies }))
    }

    /// A name that leads to several versions is listed with each of them. The parser refuses it if they differ.
    async fn dependencies(&self, root: &SchemaBody) -> Result<Vec<(String, String)>> {
        let (mut dependencies, mut seen, mut size_bytes) = (Vec::new(), HashSet::new(), 0);
        let mut path = vec![(None, root.references().to_vec().into_iter())];
        while let Some((_, unvisited)) = path.last_mut() {
            match unvisited.next() {
                Some(reference) if seen.insert(reference.clone()) => {
                    let body = self.follow(&reference).await?;
                    size_bytes += body.schema.len();
                    ensure!(
                        seen.len() <= MAX_DEPENDENCIES && size_bytes <= MAX_DEPENDENCY_BYTES,
                        "a schema at {} refers to more than {MAX_DEPENDENCIES} others, or to more than {} MiB",
                        self.base_url,
                        MAX_DEPENDENCY_BYTES >> 20
                    );
                    path.push((Some((reference.name, body.schema.clone())), body.references().to_vec().into_iter()));
                }
                Some(_) => {}
                None => dependencies.extend(path.pop().and_then(|(finished, _)| finished)),
            }
        }
        Ok(dependencies)
    }

    async fn follow(&self, ReferenceBody { subject, version, .. }: &ReferenceBody) -> Result<Arc<SchemaBody>> {
        let key = (subject.clone(), *version);
        if let Some(known) = self.referenced.lock().get(&key) {
            return Ok(known.clone());
        }
        let missing = || format!("a schema refers to version {version} of {subject:?}, which {} lacks", self.base_url);
        let body = Arc::new(self.version(subject, *version).await?.with_context(missing)?);
        self.referenced.lock().insert(key, body.clone());
        Ok(body)
    }

    /// Reads the JSON at `path`, which begins with a slash. Gives `None` for status 404.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let (url, mut delays) = (format!("{}{path}", self.base_url), RETRY_DELAYS_MS.into_iter());
        let body = loop {
            match (self.attempt(&url).await, delays.next()) {
                (Ok(body), _) => break body,
                (Err(Failure::Transient(_)), Some(delay_ms)) => {
                    tokio::time::sleep(Duration::from_millis(delay_ms)).await
                }
                (Err(Failure::Transient(error) | Failure::Final(error)), _) => bail!("cannot read {url}: {error:#}"),
            }
        };
        let parsed = body.map(|body| serde_json::from_slice(&body)).transpose();
        parsed
            .map_err(|error| anyhow!("{url} does not answer as a schema registry does: {}", quote(&error.to_string())))
    }

    async fn attempt(&self, url: &str) -> Result<Option<Vec<u8>>, Failure> {
        let mut request =
            self.http.get(url).header(header::ACCEPT, "application/vnd.schemaregistry.v1+json, application/json");
        if let Some((user, password)) = &self.login {
            request = request.basic_auth(user, Some(password));
        }
        let transient = |error: reqwest::Error| Failure::Transient(error.without_url().into());
        let (mut response, mut body) = (request.send().await.map_err(transient)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(transient)? {
            if body.len() + chunk.len() > MAX_RESPONSE_BYTES {
                return Err(Failure::Final(anyhow!("the response is larger than {} MiB", MAX_RESPONSE_BYTES >> 20)));
            }
            body.extend_from_slice(&chunk);
        }
        match response.status() {
            StatusCode::OK => Ok(Some(body)),
            StatusCode::NOT_FOUND => Ok(None),
            status => Err(refusal(status, &body)),
        }
    }
}

fn refusal(status: StatusCode, body: &[u8]) -> Failure {
    let body = serde_json::from_slice::<Value>(body).unwrap_or_default();
    let message = body["message"].as_str().map(|message| format!(": {}", quote(message))).unwrap_or_default();
    let help = match status {
        StatusCode::UNAUTHORIZED => "; a login goes in the URL, as in https://USER:PASSWORD@HOST",
        _ if status.is_redirection() => "; give the URL that it redirects to",
        _ => "",
    };
    let error = anyhow!("it answered {status}{message}{help}");
    let is_busy = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
    if is_busy || status.is_server_error() { Failure::Transient(error) } else { Failure::Final(error) }
}

/// Makes another server's words fit for a terminal.
fn quote(text: &str) -> String {
    escape_name(&text[..text.floor_char_boundary(MAX_QUOTED_BYTES)])
}

/// Encodes a subject so that it stays one segment of a path.
pub fn path_segment(subject: &str) -> Result<String> {
    const ENCODED: percent_encoding::AsciiSet = NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    ensure!(!["", ".", ".."].contains(&subject), "no URL can name the subject {subject:?}");
    Ok(utf8_percent_encode(subject, &ENCODED).to_string())
}

impl SchemaBody {
    /// A registry leaves the type out for Avro.
    pub fn kind(&self) -> Result<SchemaType> {
        let Some(name) = &self.schema_type else { return Ok(SchemaType::Avro) };
        SchemaType::from_name(name)
            .with_context(|| format!("schemas of the type \"{}\" are not supported", quote(name)))
    }

    pub fn references(&self) -> &[ReferenceBody] {
        self.references.as_deref().unwrap_or_default()
    }
}
