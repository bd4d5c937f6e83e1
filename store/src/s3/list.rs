//! One page of ListObjectsV2. object_store cannot be used for it, because it fails the whole page over one key that it
//! would not have written itself, such as `a//b`.

use chrono::{DateTime, Utc};
use object_store::CredentialProvider;
use object_store::client::{HttpError, HttpService};
use object_store::path::Path;
use serde::Deserialize;
use url::form_urlencoded;

use super::{S3, transport};
use crate::Listed;
use crate::error::{STATUS_PREFIX, describe};

pub(crate) struct Page {
    pub objects: Vec<Listed>,
    /// Asks for the next page, if there is one. A page may be empty and still have a next.
    pub token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListBucketResult {
    /// Required, so that some other document is not taken for an empty listing.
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
    pub(crate) async fn list_page(&self, folder: &str, after: &str, token: Option<&str>) -> object_store::Result<Page> {
        // A lack of credentials is then reported as that, and not as a failed request.
        self.credentials().get_credential().await?;
        let url = self.transport.bucket_url();
        let unanswered = |error: HttpError| failure(format!("GET {url}: {}", describe(&error)));
        let request = transport::get(&format!("{url}?{}", self.query(folder, after, token))).map_err(unanswered)?;
        let (head, body) = self.transport.call(request).await.map_err(unanswered)?.into_parts();
        let body = body.bytes().await.map_err(unanswered)?;
        if !head.status.is_success() {
            return Err(failure(format!("{STATUS_PREFIX}{}: {}", head.status, String::from_utf8_lossy(&body))));
        }
        parse(&body, &self.root).map_err(|why| failure(format!("{url} did not answer with a listing: {why}")))
    }

    fn query(&self, folder: &str, after: &str, token: Option<&str>) -> String {
        let slash = if folder.is_empty() { "" } else { "/" };
        let mut query = form_urlencoded::Serializer::new(String::new());
        // XML cannot carry every character that a key may have.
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

fn parse(body: &[u8], root: &str) -> Result<Page, String> {
    let result: ListBucketResult = quick_xml::de::from_reader(body).map_err(|error| error.to_string())?;
    let token = result.next_continuation_token.filter(|token| result.is_truncated && !token.is_empty());
    if result.is_truncated && token.is_none() {
        return Err("it is cut short, and names no next page".into());
    }
    let is_encoded = result.encoding_type.is_some_and(|encoding| encoding == "url");
    let listed = |object: Contents| {
        let key = if is_encoded { decode(&object.key) } else { object.key };
        let key = key.strip_prefix(root).ok_or_else(|| format!("{key:?} is not under {root:?}"))?.to_owned();
        Ok(Listed {
            key,
            size_bytes: object.size,
            modified_ms: object.last_modified.timestamp_millis(),
            e_tag: object.e_tag,
        })
    };
    Ok(Page { objects: result.contents.into_iter().map(listed).collect::<Result<_, String>>()?, token })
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
    fn any_key_is_listed_and_only_a_whole_listing_is_believed() {
        let object = |key| {
            format!(
                "<Contents><Key>{key}</Key><Size>1</Size><LastModified>1970-01-01T00:00:01Z</LastModified></Contents>"
            )
        };
        let objects = ["my+log/a//b", "my%20log/date%3D1/%01%2B", "my+log/a=b&amp;c"].map(object).concat();
        let page =
            |rest: &str| parse(format!("<R>{objects}<EncodingType>url</EncodingType>{rest}</R>").as_bytes(), "my log/");
        let listed = page("<IsTruncated>false</IsTruncated>").unwrap().objects;
        assert_eq!(Vec::from_iter(listed.iter().map(|one| &one.key)), ["a//b", "date=1/\u{1}+", "a=b&c"]);
        assert!(page("<IsTruncated>true</IsTruncated>").is_err() && page("").is_err());
    }
}
