//! Finds what a `$ref` refers to, among a schema and its references and nowhere else.

use std::collections::HashMap;

use jsonschema::Draft;
use serde_json::Value;

use crate::limits::MAX_NAME_BYTES;
use crate::{Dependency, InvalidSchema, invalid, json_text};

/// The base of a document that has no `$id`. It only makes relative names comparable.
const DEFAULT_BASE: &str = "schema:///";

/// The schema, one of its references, or a part of either that has an `$id` of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DocumentId(usize);

impl DocumentId {
    pub const ROOT: Self = Self(0);
}

#[derive(Debug, Default)]
pub(super) struct Documents {
    texts: Vec<Value>,
    documents: Vec<Document>,
    /// Documents by their `$id`, and by their reference's name both as it is given and as a URI.
    by_name: HashMap<String, DocumentId>,
    /// The embedded documents, by the address of their JSON.
    embedded: HashMap<usize, DocumentId>,
}

#[derive(Debug)]
struct Document {
    text: usize,
    /// Where the document is in its text, as a JSON pointer.
    pointer: String,
    base: String,
    draft: Draft,
    anchors: HashMap<String, String>,
}

impl Documents {
    pub fn parse(text: &str, dependencies: &[Dependency]) -> Result<Self, InvalidSchema> {
        let mut texts = vec![json_text::parse(text)?];
        for Dependency { name, text } in dependencies {
            texts.push(json_text::parse(text).map_err(|error| error.in_reference(name))?);
        }
        let mut this = Self::default();
        let root = this.add(0, &texts[0], "", DEFAULT_BASE, Draft::Draft7)?;
        this.index(root, &texts[0], &mut String::new())?;
        let Document { base: root_base, draft, .. } = &this.documents[0];
        let (root_base, draft) = (root_base.clone(), *draft);
        for (index, Dependency { name, .. }) in dependencies.iter().enumerate() {
            let (json, uri) = (&texts[index + 1], absolute(&root_base, name));
            let id = this.add(index + 1, json, "", uri.as_deref().unwrap_or(DEFAULT_BASE), draft)?;
            this.index(id, json, &mut String::new()).map_err(|error| error.in_reference(name))?;
            this.by_name.extend(uri.into_iter().chain([name.clone()]).map(|name| (name, id)));
        }
        // Moving the vector leaves its values where they are, so their addresses stay true.
        Ok(Self { texts, ..this })
    }

    pub fn contents(&self, id: DocumentId) -> &Value {
        let document = &self.documents[id.0];
        self.texts[document.text].pointer(&document.pointer).expect("a document's pointer was made from its text")
    }

    pub fn draft(&self, id: DocumentId) -> Draft {
        self.documents[id.0].draft
    }

    /// The document that `json` belongs to, if it is directly inside the document `parent`.
    pub fn enter(&self, parent: DocumentId, json: &Value) -> DocumentId {
        self.embedded.get(&address(json)).copied().unwrap_or(parent)
    }

    pub fn resolve(&self, from: DocumentId, reference: &str) -> Option<(DocumentId, &Value)> {
        let (name, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let mut id = match name {
            "" => from,
            _ => {
                let uri = absolute(&self.documents[from.0].base, name);
                *uri.and_then(|uri| self.by_name.get(&uri)).or_else(|| self.by_name.get(name))?
            }
        };
        let fragment = percent_decoded(fragment)?;
        if !fragment.is_empty() && !fragment.starts_with('/') {
            let document = &self.documents[id.0];
            return Some((id, self.texts[document.text].pointer(document.anchors.get(&fragment)?)?));
        }
        let mut json = self.contents(id);
        for token in fragment.split('/').skip(1) {
            json = json.pointer(&format!("/{token}"))?;
            id = self.enter(id, json);
        }
        Some((id, json))
    }

    fn add(
        &mut self,
        text: usize,
        json: &Value,
        at: &str,
        base: &str,
        draft: Draft,
    ) -> Result<DocumentId, InvalidSchema> {
        let draft = declared_draft(json).unwrap_or(draft);
        let base = own_id(json, draft).and_then(|own| absolute(base, own)).unwrap_or_else(|| base.to_owned());
        if base.len() > MAX_NAME_BYTES {
            invalid!("an $id is longer than {MAX_NAME_BYTES} bytes");
        }
        let id = DocumentId(self.documents.len());
        self.by_name.entry(base.clone()).or_insert(id);
        self.documents.push(Document { text, pointer: kept_pointer(at)?, base, draft, anchors: HashMap::new() });
        Ok(id)
    }

    /// Notes the embedded documents and the anchors in `json`, which is at `pointer`.
    fn index(&mut self, mut id: DocumentId, json: &Value, pointer: &mut String) -> Result<(), InvalidSchema> {
        let Document { text, draft, .. } = self.documents[id.0];
        let is_ignored = json.get("$ref").is_some() && !is_recent(draft);
        // Generators give each property an `$id` such as "#/properties/a" or "/properties/a", and mean no new document.
        if !pointer.is_empty() && !is_ignored && own_id(json, draft).is_some_and(|own| !own.starts_with("/properties/"))
        {
            id = self.add(text, json, pointer, &self.documents[id.0].base.clone(), draft)?;
            self.embedded.insert(address(json), id);
        }
        let old_anchor = json[id_keyword(draft)].as_str().and_then(|own| Some(own.split_once('#')?.1));
        let anchors = [old_anchor, json["$anchor"].as_str(), json["$dynamicAnchor"].as_str()];
        for anchor in anchors.into_iter().flatten().filter(|anchor| !anchor.is_empty() && !anchor.starts_with('/')) {
            self.documents[id.0].anchors.insert(anchor.to_owned(), kept_pointer(pointer)?);
        }
        for (keyword, value) in json.as_object().into_iter().flatten() {
            let children: Vec<(Option<String>, &Value)> = match (keyword.as_str(), value) {
                ("const" | "default" | "enum" | "examples", _) => continue,
                (
                    "$defs" | "definitions" | "dependencies" | "dependentSchemas" | "patternProperties" | "properties",
                    Value::Object(members),
                ) => members.iter().map(|(name, child)| (Some(escaped(name)), child)).collect(),
                (_, Value::Array(items)) => {
                    items.iter().enumerate().map(|(at, item)| (Some(at.to_string()), item)).collect()
                }
                _ => vec![(None, value)],
            };
            let length = pointer.len();
            pointer.extend(["/", &escaped(keyword)]);
            let keyword_end = pointer.len();
            for (token, child) in children.into_iter().filter(|(_, child)| child.is_object()) {
                pointer.extend(token.iter().flat_map(|token| ["/", token]));
                self.index(id, child, pointer)?;
                pointer.truncate(keyword_end);
            }
            pointer.truncate(length);
        }
        Ok(())
    }
}

/// Identifies a part of a document for as long as the document lives.
pub(super) fn address(json: &Value) -> usize {
    std::ptr::from_ref(json).addr()
}

fn kept_pointer(pointer: &str) -> Result<String, InvalidSchema> {
    if pointer.len() > 4 * MAX_NAME_BYTES {
        invalid!("the path to an $id or an anchor is longer than {} bytes", 4 * MAX_NAME_BYTES);
    }
    Ok(pointer.to_owned())
}

fn declared_draft(json: &Value) -> Option<Draft> {
    let uri = json["$schema"].as_str()?;
    let drafts = [
        ("draft-04", Draft::Draft4),
        ("draft-06", Draft::Draft6),
        ("draft-07", Draft::Draft7),
        ("2019-09", Draft::Draft201909),
        ("2020-12", Draft::Draft202012),
    ];
    drafts.into_iter().find(|(name, _)| uri.contains(name)).map(|(_, draft)| draft)
}

/// Whether this is draft 2019-09 or later. Before that, whatever stands beside a `$ref` is ignored.
pub(super) fn is_recent(draft: Draft) -> bool {
    matches!(draft, Draft::Draft201909 | Draft::Draft202012)
}

fn id_keyword(draft: Draft) -> &'static str {
    if draft == Draft::Draft4 { "id" } else { "$id" }
}

/// The `$id` without its fragment, if that leaves anything.
fn own_id(json: &Value, draft: Draft) -> Option<&str> {
    json[id_keyword(draft)].as_str()?.split('#').next().filter(|own| !own.is_empty())
}

fn absolute(base: &str, name: &str) -> Option<String> {
    let base = jsonschema::uri::from_str(base).ok()?;
    Some(jsonschema::uri::resolve_against(&base.borrow(), name).ok()?.as_str().to_owned())
}

fn escaped(token: &str) -> String {
    token.replace('~', "~0").replace('/', "~1")
}

fn percent_decoded(fragment: &str) -> Option<String> {
    let mut parts = fragment.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(part[2..].bytes())),
            None => bytes.extend([b'%'].into_iter().chain(part.bytes())),
        }
    }
    String::from_utf8(bytes).ok()
}
