//! Turns documents of any draft into a [`Graph`].

use std::collections::{BTreeMap, HashMap};

use jsonschema::Draft;
use serde_json::{Map, Value};

use super::documents::{DocumentId, Documents, address, is_recent};
use super::graph::{ANYTHING, Graph, Id, NOTHING, Subschema};
use crate::{InvalidSchema, abbreviate, invalid};

type Object = Map<String, Value>;

/// The keywords without subschemas that mean the same in every draft. The validator checks their values.
const ASSERTIONS: &str = "type enum const multipleOf minimum maximum exclusiveMinimum exclusiveMaximum minLength \
    maxLength pattern minItems maxItems uniqueItems minProperties maxProperties required";

pub(super) fn translate(documents: &Documents) -> Result<Graph, InvalidSchema> {
    let nothing = Subschema { singles: [("not", ANYTHING)].into(), ..Subschema::default() };
    let subschemas = vec![Subschema::default(), nothing];
    let mut translator = Translator { documents, subschemas, ids: HashMap::new(), waiting: Vec::new() };
    let root = translator.id(DocumentId::ROOT, documents.contents(DocumentId::ROOT), "#")?;
    while let Some((id, document, object)) = translator.waiting.pop() {
        let location = std::mem::take(&mut translator.subschemas[id].location);
        let source = Source { document, object, location: &location, draft: documents.draft(document) };
        let subschema = translator.subschema(source)?;
        translator.subschemas[id] = Subschema { location, ..subschema };
    }
    Ok(Graph { subschemas: translator.subschemas, root })
}

struct Translator<'a> {
    documents: &'a Documents,
    subschemas: Vec<Subschema>,
    /// The subschemas by the address of their JSON.
    ids: HashMap<usize, Id>,
    /// Those that have an id and are yet to be translated. A chain of references may be too long to recurse on.
    waiting: Vec<(Id, DocumentId, &'a Object)>,
}

/// The subschema that is being translated.
#[derive(Clone, Copy)]
struct Source<'a, 'b> {
    document: DocumentId,
    object: &'a Object,
    location: &'b str,
    draft: Draft,
}

impl<'a> Translator<'a> {
    fn id(&mut self, parent: DocumentId, json: &'a Value, location: &str) -> Result<Id, InvalidSchema> {
        let object = match json {
            Value::Bool(accepts) => return Ok(if *accepts { ANYTHING } else { NOTHING }),
            Value::Object(object) if object.is_empty() => return Ok(ANYTHING),
            Value::Object(object) => object,
            _ => invalid!("{location}: a schema must be an object, true or false, and not {json}"),
        };
        if let Some(&id) = self.ids.get(&address(json)) {
            return Ok(id);
        }
        let id = self.add(Subschema::default(), location);
        self.ids.insert(address(json), id);
        self.waiting.push((id, self.documents.enter(parent, json), object));
        Ok(id)
    }

    fn add(&mut self, subschema: Subschema, location: &str) -> Id {
        let location = match location.len().checked_sub(150) {
            Some(excess) => format!("...{}", &location[location.ceil_char_boundary(excess)..]),
            None => location.to_owned(),
        };
        self.subschemas.push(Subschema { location, ..subschema });
        self.subschemas.len() - 1
    }

    fn subschema(&mut self, source: Source<'a, '_>) -> Result<Subschema, InvalidSchema> {
        let mut out = Subschema::default();
        // Definitions are translated even if nothing uses them, so that their faults are found.
        for keyword in ["definitions", "$defs"] {
            self.map(source, keyword, |_| true)?;
        }
        let mut all_of = self.references(source)?;
        // Until draft 2019-09, whatever stands beside a `$ref` is ignored.
        if all_of.is_empty() || is_recent(source.draft) {
            out.assertions = assertions(source)?;
            self.objects(source, &mut out)?;
            self.arrays(source, &mut out)?;
            all_of.extend(self.list(source, "allOf")?.unwrap_or_default());
            for part in self.parts(source)? {
                all_of.push(self.add(part, source.location));
            }
        }
        if !all_of.is_empty() {
            out.lists.insert("allOf", all_of);
        }
        Ok(out)
    }

    fn references(&mut self, source: Source<'a, '_>) -> Result<Vec<Id>, InvalidSchema> {
        let keywords: &[&str] =
            if is_recent(source.draft) { &["$ref", "$dynamicRef", "$recursiveRef"] } else { &["$ref"] };
        let mut targets = Vec::new();
        for (keyword, reference) in keywords.iter().filter_map(|&keyword| Some((keyword, source.object.get(keyword)?)))
        {
            let resolved =
                reference.as_str().and_then(|text| Some((text, self.documents.resolve(source.document, text)?)));
            let Some((text, mut target)) = resolved else {
                invalid!("{}: the {keyword} {reference} is not in the schema or its references", source.location);
            };
            // A dynamic reference prefers the outermost document that has its anchor, and validation begins at the
            // root.
            let anchor = if keyword == "$dynamicRef" { "$dynamicAnchor" } else { "$recursiveAnchor" };
            if keyword != "$ref"
                && let Some(outer) = self.documents.resolve(DocumentId::ROOT, &text[text.find('#').unwrap_or(0)..])
                && target.1.get(anchor).is_some_and(|own| *own != false && outer.1.get(anchor) == Some(own))
            {
                target = outer;
            }
            targets.push(self.id(target.0, target.1, text)?);
        }
        Ok(targets)
    }

    fn objects(&mut self, source: Source<'a, '_>, out: &mut Subschema) -> Result<(), InvalidSchema> {
        self.copy_singles(source, &["additionalProperties", "propertyNames"], out)?;
        let mut dependents = self.map(source, "dependencies", |dependency| !dependency.is_array())?;
        let lists = source.object.get("dependencies").and_then(Value::as_object).into_iter().flatten();
        let lists: Object =
            lists.filter(|(_, list)| list.is_array()).map(|(key, list)| (key.clone(), list.clone())).collect();
        if !lists.is_empty() {
            out.assertions.entry("dependentRequired").or_insert(lists.into());
        }
        if is_recent(source.draft) {
            self.copy_singles(source, &["unevaluatedProperties"], out)?;
            dependents.extend(self.map(source, "dependentSchemas", |_| true)?);
        }
        out.maps.insert("dependentSchemas", dependents);
        for keyword in ["properties", "patternProperties"] {
            out.maps.insert(keyword, self.map(source, keyword, |_| true)?);
        }
        out.maps.retain(|_, members| !members.is_empty());
        Ok(())
    }

    fn arrays(&mut self, source: Source<'a, '_>, out: &mut Subschema) -> Result<(), InvalidSchema> {
        let (prefix, rest) = match source.object.get("items") {
            _ if source.draft == Draft::Draft202012 => (self.list(source, "prefixItems")?, "items"),
            Some(Value::Array(_)) => (self.list(source, "items")?, "additionalItems"),
            _ => (None, "items"),
        };
        out.lists.extend(prefix.filter(|prefix| !prefix.is_empty()).map(|prefix| ("prefixItems", prefix)));
        out.singles.extend(self.single(source, rest)?.map(|rest| ("items", rest)));
        if is_recent(source.draft) {
            self.copy_singles(source, &["unevaluatedItems"], out)?;
        }
        Ok(())
    }

    /// The keywords that become subschemas of their own.
    fn parts(&mut self, source: Source<'a, '_>) -> Result<Vec<Subschema>, InvalidSchema> {
        let mut parts = Vec::new();
        for keyword in ["anyOf", "oneOf"] {
            let lists = self.list(source, keyword)?.map(|branches| [(keyword, branches)].into());
            parts.extend(lists.map(|lists| Subschema { lists, ..Subschema::default() }));
        }
        let has_conditionals = !matches!(source.draft, Draft::Draft4 | Draft::Draft6);
        for keywords in [&["not"][..], &["contains"], &["if", "then", "else"]] {
            if source.object.contains_key(keywords[0]) && (keywords[0] != "if" || has_conditionals) {
                let mut part = Subschema::default();
                self.copy_singles(source, keywords, &mut part)?;
                if keywords[0] == "contains" && is_recent(source.draft) {
                    part.assertions = copied(source.object, "minContains maxContains");
                }
                parts.push(part);
            }
        }
        Ok(parts)
    }

    fn copy_singles(
        &mut self,
        source: Source<'a, '_>,
        keywords: &[&'static str],
        out: &mut Subschema,
    ) -> Result<(), InvalidSchema> {
        for &keyword in keywords {
            out.singles.extend(self.single(source, keyword)?.map(|id| (keyword, id)));
        }
        Ok(())
    }

    fn single(&mut self, source: Source<'a, '_>, keyword: &str) -> Result<Option<Id>, InvalidSchema> {
        let json = source.object.get(keyword);
        json.map(|json| self.id(source.document, json, &format!("{}/{keyword}", source.location))).transpose()
    }

    fn list(&mut self, source: Source<'a, '_>, keyword: &str) -> Result<Option<Vec<Id>>, InvalidSchema> {
        let Some(json) = source.object.get(keyword) else { return Ok(None) };
        let location = format!("{}/{keyword}", source.location);
        let Some(items) = json.as_array() else { invalid!("{location}: this must be an array of schemas") };
        let ids =
            items.iter().enumerate().map(|(at, item)| self.id(source.document, item, &format!("{location}/{at}")));
        ids.collect::<Result<_, _>>().map(Some)
    }

    fn map(
        &mut self,
        source: Source<'a, '_>,
        keyword: &str,
        is_schema: fn(&Value) -> bool,
    ) -> Result<BTreeMap<String, Id>, InvalidSchema> {
        let Some(json) = source.object.get(keyword) else { return Ok(BTreeMap::new()) };
        let location = format!("{}/{keyword}", source.location);
        let Some(members) = json.as_object() else { invalid!("{location}: this must be an object") };
        let mut ids = BTreeMap::new();
        for (name, member) in members.iter().filter(|(_, member)| is_schema(member)) {
            ids.insert(
                name.clone(),
                self.id(source.document, member, &format!("{location}/{}", abbreviate(name, 100)))?,
            );
        }
        Ok(ids)
    }
}

fn assertions(source: Source) -> Result<Object, InvalidSchema> {
    let mut assertions = copied(source.object, ASSERTIONS);
    if is_recent(source.draft) {
        assertions.extend(copied(source.object, "dependentRequired"));
    }
    for keyword in ["title", "description", "format"] {
        if source.object.get(keyword).is_some_and(|text| !text.is_string()) {
            invalid!("{}/{keyword}: this must be a string", source.location);
        }
    }
    // In draft 4 these are flags on the bound.
    for (exclusive, inclusive) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
        if source.draft == Draft::Draft4
            && assertions.get(exclusive).is_some_and(Value::is_boolean)
            && assertions.remove(exclusive) == Some(Value::Bool(true))
            && let Some(bound) = assertions.remove(inclusive)
        {
            assertions.insert(exclusive.to_owned(), bound);
        }
    }
    Ok(assertions)
}

fn copied(object: &Object, keywords: &str) -> Object {
    keywords.split(' ').filter_map(|keyword| Some((keyword.to_owned(), object.get(keyword)?.clone()))).collect()
}
