//! Reads the path, the query and the body of a request to the registry.
//!
//! Clients send many parameters and members that we do not implement, mostly switched off. One that asks for nothing is
//! passed over, and any other is refused, so that no client believes that it was obeyed.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use siltlog_admin::schemas::{
    GivenIds, MAX_SCHEMA_BYTES, NewReference, NewSchema, VersionSpec, asks_for_nothing, check_subject,
};
use siltlog_metadata::access::{AclOperation, Authorizer, Resource};
use siltlog_metadata::schemas::SchemaType;
use siltlog_metadata::{SchemaGuid, SchemaId, SchemaVersion, State};

use super::error::{ErrorCode, RegistryError};
use crate::http::auth::AuthContext;
use crate::http::body::{self, BodyText};
use crate::http::{HttpServer, SMALL_WORK_BYTES};

/// A request to the registry, without its body.
pub(super) struct Call {
    pub server: Arc<HttpServer>,
    pub auth: AuthContext,
    headers: HeaderMap,
    path: BTreeMap<String, String>,
    /// The parameters that the handler has not asked for yet.
    query: BTreeMap<String, String>,
}

/// The part of a list that was asked for.
#[derive(Clone, Copy)]
pub(super) struct Page {
    offset: usize,
    limit: usize,
}

/// The members of a body beside those that its route knows.
pub(super) type OtherMembers = serde_json::Map<String, Value>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SchemaBody {
    schema: Option<String>,
    schema_type: Option<String>,
    references: Option<Vec<ReferenceBody>>,
    subject: Option<String>,
    id: Option<i32>,
    version: Option<i32>,
    guid: Option<String>,
    #[serde(flatten)]
    others: OtherMembers,
}

#[derive(Deserialize)]
struct ReferenceBody {
    name: String,
    subject: String,
    version: i32,
}

/// franz-go sends a call's parameters with each of the requests that the call makes. So these, which only choose how a
/// schema is spelled or what an answer includes, are accepted on the routes where they have nothing to act on.
const SHARED_PARAMETERS: [&str; 5] = ["defaultToGlobal", "deleted", "format", "normalize", "verbose"];
/// It leaves room for the largest schema, however much of it JSON has to escape, and for its references.
const MAX_BODY_BYTES: usize = 4 * MAX_SCHEMA_BYTES;

impl FromRequestParts<Arc<HttpServer>> for Call {
    type Rejection = RegistryError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<HttpServer>) -> Result<Self, RegistryError> {
        let auth = AuthContext::from_request_parts(parts, server).await?;
        let not_text = |_| ErrorCode::Malformed.because("the path is not UTF-8");
        let Path(path) = Path::from_request_parts(parts, server).await.map_err(not_text)?;
        let Query(query) = Query::try_from_uri(&parts.uri).map_err(|error| ErrorCode::Malformed.because(error))?;
        Ok(Self { server: server.clone(), auth, headers: std::mem::take(&mut parts.headers), path, query })
    }
}

impl Call {
    pub fn segment(&self, name: &str) -> Option<&str> {
        self.path.get(name).map(String::as_str)
    }

    /// The subject in the path, once the user is known to be allowed `operation` on it.
    pub async fn subject(&self, operation: AclOperation) -> Result<String, RegistryError> {
        let subject = self.segment("subject").unwrap_or_default();
        check_subject(subject)?;
        self.auth.check(operation, Resource::Subject(subject)).await?;
        Ok(subject.to_owned())
    }

    /// The version in the path, if the route has one.
    pub fn version(&self) -> Result<Option<VersionSpec>, RegistryError> {
        self.segment("version").map(str::parse).transpose().map_err(|why| ErrorCode::InvalidVersion.because(why))
    }

    /// The head, and what the user may do in it.
    pub async fn head(&self) -> Result<(Arc<State>, Authorizer), RegistryError> {
        let head = self.server.head().await?;
        let authorizer = self.auth.authorizer_in(&head);
        Ok((head, authorizer))
    }

    pub fn parameter(&mut self, name: &str) -> Option<String> {
        self.query.remove(name).filter(|value| !value.is_empty())
    }

    /// A boolean parameter. Python's client spells its values with capitals.
    pub fn flag(&mut self, name: &str) -> Result<bool, RegistryError> {
        let Some(value) = self.query.remove(name) else { return Ok(false) };
        let invalid = |_| ErrorCode::Malformed.because(format!("{name} must be true or false"));
        value.to_ascii_lowercase().parse().map_err(invalid)
    }

    /// The parameters `offset` and `limit`. A negative limit means none.
    pub fn page(&mut self) -> Result<Page, RegistryError> {
        let mut number = |name: &str| {
            let number = self.parameter(name).map(|text| text.parse::<i64>()).transpose();
            let number = number.map_err(|_| ErrorCode::Malformed.because(format!("{name} must be a whole number")))?;
            Ok::<_, RegistryError>(number.and_then(|number| usize::try_from(number).ok()))
        };
        Ok(Page { offset: number("offset")?.unwrap_or(0), limit: number("limit")?.unwrap_or(usize::MAX) })
    }

    /// The parameter `subjectPrefix`. It may begin by naming every context or the default one, which is all there is.
    pub fn subject_prefix(&mut self) -> String {
        let prefix = self.parameter("subjectPrefix").unwrap_or_default();
        prefix.strip_prefix(":*:").or(prefix.strip_prefix(":.:")).unwrap_or(&prefix).to_owned()
    }

    /// Whether the parameter `format` asks for Protobuf as a descriptor.
    pub fn wants_serialized(&mut self) -> Result<bool, RegistryError> {
        match self.parameter("format").map(|format| format.to_ascii_lowercase()).as_deref() {
            None | Some("default") => Ok(false),
            Some("serialized") => Ok(true),
            Some(_) => Err(ErrorCode::Unprocessable.because("the only format that is supported is serialized")),
        }
    }

    /// Fails if the query asks for anything beyond the parameters that have been read.
    pub fn finish_query(&self) -> Result<(), RegistryError> {
        let is_off = |value: &str| value.is_empty() || value.eq_ignore_ascii_case("false");
        match self.query.iter().find(|(name, value)| !is_off(value) && !SHARED_PARAMETERS.contains(&name.as_str())) {
            Some((name, _)) => {
                Err(ErrorCode::Unprocessable.because(format!("the parameter {name:?} is not supported here")))
            }
            None => Ok(()),
        }
    }

    /// Reads a body that is one JSON object. The second value limits its memory, and must be kept as long as the first.
    pub async fn object<T: DeserializeOwned + Send + 'static>(
        &self,
        body: Body,
    ) -> Result<(T, impl Send + use<T>), RegistryError> {
        let BodyText { text, reservation } = body::read(&self.server, &self.headers, body, MAX_BODY_BYTES).await?;
        let parse = move || {
            let text = text.trim_start_matches('\u{feff}');
            // Without this check, serde would also fill a struct from an array.
            if !text.trim_ascii_start().starts_with('{') {
                return Err(ErrorCode::Malformed.because("the body must be a JSON object, in braces"));
            }
            serde_json::from_str(text).map_err(|error| match error.is_data() {
                true => ErrorCode::Unprocessable.because(format!("the body is not what this route takes: {error}")),
                false => ErrorCode::Malformed.because(format!("the body is not valid JSON: {error}")),
            })
        };
        Ok((self.server.offload_if_large(SMALL_WORK_BYTES, parse).await?, reservation))
    }

    /// Reads a body that holds a schema, and the parameter `normalize`. No other parameter may be left.
    pub async fn schema(&mut self, body: Body) -> Result<(NewSchema, GivenIds, impl Send + use<>), RegistryError> {
        let normalize = self.flag("normalize")?;
        self.finish_query()?;
        let (body, reservation) = self.object::<SchemaBody>(body).await?;
        refuse_others(&body.others)?;
        if body.subject.is_some_and(|subject| !subject.is_empty() && Some(&*subject) != self.segment("subject")) {
            return Err(ErrorCode::InvalidSubject.because("the body names another subject than the path does"));
        }
        let invalid = |why| ErrorCode::InvalidSchema.because(why);
        let kind = body.schema_type.filter(|name| !name.is_empty()).map(|name| SchemaType::from_name(&name));
        let kind = kind
            .unwrap_or(Some(SchemaType::Avro))
            .ok_or_else(|| invalid("schemaType must be AVRO, JSON or PROTOBUF"))?;
        let text =
            body.schema.ok_or_else(|| invalid("the body needs the member schema, with the schema as a string"))?;
        let reference = |ReferenceBody { name, subject, version }| {
            Ok(NewReference { name, subject, version: version.to_string().parse().map_err(invalid)? })
        };
        let references = body.references.into_iter().flatten().map(reference).collect::<Result<_, RegistryError>>()?;
        let guid = body.guid.filter(|guid| !guid.is_empty());
        // Clients send 0 or -1 for a number that they leave to the registry.
        let given = GivenIds {
            id: body.id.filter(|id| *id > 0).map(SchemaId),
            version: body.version.filter(|version| *version > 0).map(SchemaVersion),
            guid: guid
                .map(|guid| SchemaGuid::parse(&guid).ok_or_else(|| invalid("guid must be a UUID")))
                .transpose()?,
        };
        Ok((NewSchema { kind, text, references, normalize }, given, reservation))
    }
}

/// Fails if one of the members asks for something, such as metadata, rules or an alias.
pub(super) fn refuse_others(others: &OtherMembers) -> Result<(), RegistryError> {
    match others.iter().find(|(_, value)| !asks_for_nothing(value)) {
        Some((name, _)) => Err(ErrorCode::Unprocessable.because(format!("the member {name:?} is not supported"))),
        None => Ok(()),
    }
}

impl Page {
    pub fn of<T>(self, items: impl Iterator<Item = T>) -> Vec<T> {
        items.skip(self.offset).take(self.limit).collect()
    }
}
