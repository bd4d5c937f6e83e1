//! Requests and parses one page of ListObjectsV2. object_store cannot be used for this, because it fails the whole page
//! over one key that it would not have written itself, such as `a//b`.

use chrono::{DateTime, Utc};
use object_store::CredentialProvider;
use object_store::client::{HttpError, HttpService};
use object_store::path::Path;
use serde::Deserialize;
use url::form_urlencoded;

use super::{S3, transport};
use crate::ListedObject;
use crate::error::{STATUS_PREFIX, describe_error};

/// One page of a listing.
pub(crate) struct ListPage {
    pub objects: Vec<ListedObject>,
    /// The continuation token for the next page, if there is one. An empty page may still have a next.
    pub token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListBucketResult {
    /// This field is required, so that some other XML document is not mistaken for an empty listing.
    is_truncated: bool,
    #[serde(default)]
    contents: Vec<Contents>,
    next_continuation_token: Option<String>,
    encoding_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Contents {
    key: String,
    size: u64,
    last_modified: DateTime<Utc>,
    e_tag: Option<String>,
}

impl S3 {
    /// The objects under `folder` whose keys sort after `after`, from where `token` left off.
    pub(crate) async fn list_page(
        &self,
        folder: &str,
        after: &str,
        token: Option<&str>,
    ) -> object_store::Result<ListPage> {
        // Getting the credentials first makes their absence show as that, and not as a failed request.
        self.credentials().get_credential().await?;
        let url = self.transport.bucket_url();
        let request_failed = |error: HttpError| failure(format!("GET {url}: {}", describe_error(&error)));
        let request = transport::get(&format!("{url}?{}", self.query(folder, after, token))).map_err(request_failed)?;
        let (head, body) = self.transport.call(request).await.map_err(request_failed)?.into_parts();
        let body = body.bytes().await.map_err(request_failed)?;
        if !head.status.is_success() {
            return Err(failure(format!("{STATUS_PREFIX}{}: {}", head.status, String::from_utf8_lossy(&body))));
        }
        parse(&body, &self.root).map_err(|why| failure(format!("{url} did not answer with a listing: {why}")))
    }

    fn query(&self, folder: &str, after: &str, token: Option<&str>) -> String {
        let slash = if folder.is_empty() { "" } else { "/" };
        let mut query = form_urlencoded::Serializer::new(String::new());
        // The keys are requested URL-encoded, because XML cannot carry every character that a key may have.
        query.append_pair("list-type", "2").append_pair("encoding-type", "url");
        query.append_pair("prefix", &format!("{}{}{slash}", self.root, Path::from(folder)));
        if let Some(token) = token {
            query.append_pair("continuation-token", token);
        } else if !after.is_empty() {
            query.append_pair("start-after", &format!("{}{}", self.root, Path::from(after)));
        }
        query.finish().replace('+', "%20")
    }
}

/// Parses a listing, and strips `root` from its keys.
fn parse(body: &[u8], root: &str) -> Result<ListPage, String> {
    let result: ListBucketResult = quick_xml::de::from_reader(body).map_err(|error| error.to_string())?;
    let token = result.next_continuation_token.filter(|token| result.is_truncated && !token.is_empty());
    if result.is_truncated && token.is_none() {
        return Err("it is cut short, and names no next page".into());
    }
    let is_encoded = result.encoding_type.is_some_and(|encoding| encoding == "url");
    let listed = |object: Contents| {
        let key = if is_encoded { decode(&object.key) } else { object.key };
        let key = key.strip_prefix(root).ok_or_else(|| format!("{key:?} is not under {root:?}"))?.to_owned();
        Ok(ListedObject {
            key,
            size_bytes: object.size,
            modified_ms: object.last_modified.timestamp_millis(),
            e_tag: object.e_tag,
        })
    };
    Ok(ListPage { objects: result.contents.into_iter().map(listed).collect::<Result<_, String>>()?, token })
}

fn decode(key: &str) -> String {
    let field = format!("key={}", key.replace('&', "%26"));
    form_urlencoded::parse(field.as_bytes()).map(|(_, key)| key).collect()
}

fn failure(cause: String) -> object_store::Error {
    object_store::Error::Generic { store: "S3", source: cause.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_key_is_listed_and_an_incomplete_listing_is_refused() {
        let object = |key| {
            format!(
                "<Contents><Key>{key}</Key><Size>1</Size><LastModified>1970-01-01T00:00:01Z</LastModified></Contents>"
            )
        };
        let objects = ["my+log/a//b", "my%20log/date%3D1/%01%2B", "my+log/a=b&amp;c"].map(object).concat();
        let page = |trailer: &str| {
            parse(format!("<R>{objects}<EncodingType>url</EncodingType>{trailer}</R>").as_bytes(), "my log/")
        };
        let listed = page("<IsTruncated>false</IsTruncated>").unwrap().objects;
        assert_eq!(Vec::from_iter(listed.iter().map(|object| &object.key)), ["a//b", "date=1/\u{1}+", "a=b&c"]);
        assert!(page("<IsTruncated>true</IsTruncated>").is_err() && page("").is_err());
    }
}
