//! Compares the registry's verdicts on random pairs of Avro schemas with those of Java's Avro.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use siltlog_registry::{ParsedSchema, SchemaType};
use siltlog_rig::{Process, Tool, heavy_test_lock, java, skipped_without};

const PRIMITIVES: [&str; 8] = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"];
/// Java's versions disagree about what a name without a namespace means inside a namespace, so a schema has no
/// namespaces at all or gives one to every type.
const NAMESPACES: [&str; 3] = ["a", "a.b", "c"];

#[test]
fn verdicts_on_random_pairs_equal_those_of_java_avro() {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let mut pairs = Vec::new();
    for seed in 0..4000 {
        let mut generator =
            Generator { rng: StdRng::seed_from_u64(seed), names: Vec::new(), has_namespaces: seed % 4 != 0 };
        let old = generator.record("", 3);
        let mut new = old.clone();
        (0..[1, 1, 1, 2, 3][seed as usize % 5]).for_each(|_| generator.mutate(&mut new));
        pairs.extend([(new.to_string(), old.to_string()), (old.to_string(), new.to_string())]);
    }
    let parse = |text: &str| ParsedSchema::parse(SchemaType::Avro, text, &[]).ok();
    let (mut input, mut ours) = (String::new(), Vec::new());
    for (reader, writer) in &pairs {
        let parsed = parse(reader).zip(parse(writer));
        let canonical = parsed.as_ref().map(|(reader, _)| reader.canonical_text()).unwrap_or_default();
        input += &format!("{reader}\t{writer}\t{canonical}\n");
        ours.push(parsed.map(|(reader, writer)| reader.incompatibilities(&writer)));
    }
    let verdicts = Process::run(&mut java(&["-XX:TieredStopAtLevel=1"], "AvroVerdicts"), input).success();

    let mut counts = BTreeMap::<&str, usize>::new();
    for (((reader, writer), ours), theirs) in pairs.iter().zip(ours).zip(verdicts.lines()) {
        *counts.entry(theirs).or_default() += 1;
        let word =
            ours.as_ref().map_or("invalid", |found| if found.is_empty() { "compatible" } else { "incompatible" });
        // Java throws if a field's aliases match two fields, and so gives no verdict.
        let agrees = word == theirs || (theirs == "ambiguous" && word != "invalid");
        assert!(agrees, "Java says {theirs}, and we say {ours:?}\nreader: {reader}\nwriter: {writer}");
    }
    println!("{counts:?}");
    assert_eq!(counts.values().sum::<usize>(), pairs.len());
    assert!(counts["compatible"].min(counts["incompatible"]) > pairs.len() / 5, "{counts:?}");
}

struct Generator {
    rng: StdRng,
    /// The full names that have been defined, including those of the records that are still open.
    names: Vec<String>,
    has_namespaces: bool,
}

impl Generator {
    fn pick(&mut self, words: &[&'static str]) -> &'static str {
        words.choose(&mut self.rng).unwrap()
    }

    fn schema(&mut self, namespace: &str, depth: u32) -> Value {
        match self.rng.random_range(0..if depth == 0 { 8 } else { 14 }) {
            0..3 => self.pick(&PRIMITIVES).into(),
            3 => json!({"type": self.pick(&PRIMITIVES), "logicalType": self.pick(&["date", "decimal", "uuid"])}),
            4 | 5 => self.names.choose(&mut self.rng).map_or("int", String::as_str).into(),
            6 => {
                let symbols = &["A", "B", "C"][..self.rng.random_range(1..=3)];
                self.named(json!({"type": "enum", "symbols": symbols}), namespace).0
            }
            7 => self.named(json!({"type": "fixed", "size": 4}), namespace).0,
            8 => json!({"type": "array", "items": self.schema(namespace, depth - 1)}),
            9 => json!({"type": "map", "values": self.schema(namespace, depth - 1)}),
            10 | 11 => self.union(namespace, depth - 1),
            _ => self.record(namespace, depth - 1),
        }
    }

    fn union(&mut self, namespace: &str, depth: u32) -> Value {
        let mut branches = BTreeMap::new();
        for _ in 0..self.rng.random_range(1..=4) {
            let defined = self.names.len();
            let branch = self.schema(namespace, depth);
            let word = branch["name"].as_str().or(branch["type"].as_str()).or(branch.as_str());
            match word.map(|word| word.rsplit('.').next().unwrap().to_owned()) {
                Some(word) if !branches.contains_key(&word) => drop(branches.insert(word, (branches.len(), branch))),
                _ => self.names.truncate(defined),
            }
        }
        let mut branches = Vec::from_iter(branches.into_values());
        branches.sort_by_key(|(position, _)| *position);
        branches.into_iter().map(|(_, branch)| branch).collect()
    }

    fn record(&mut self, namespace: &str, depth: u32) -> Value {
        let (mut record, namespace) = self.named(json!({"type": "record"}), namespace);
        let count = self.rng.random_range(1..=4);
        record["fields"] = (0..count).map(|at| self.field(&format!("f{at}"), &namespace, depth)).collect();
        record
    }

    fn field(&mut self, name: &str, namespace: &str, depth: u32) -> Value {
        let mut field = json!({"name": name, "type": self.schema(namespace, depth)});
        if self.rng.random_bool(0.4) {
            field["default"] = Value::Null;
        }
        field
    }

    /// Gives a type a name, and returns its namespace too. Simple names repeat across namespaces.
    fn named(&mut self, mut schema: Value, enclosing: &str) -> (Value, String) {
        let inherits = !self.has_namespaces || (!enclosing.is_empty() && self.rng.random_bool(0.6));
        let namespace = if inherits { enclosing } else { self.pick(&NAMESPACES) }.to_owned();
        let full_name = |simple: &str| format!("{namespace}.{simple}").trim_start_matches('.').to_owned();
        let simple = (0..).map(|number| format!("T{number}")).find(|name| !self.names.contains(&full_name(name)));
        let simple = simple.unwrap();
        self.names.push(full_name(&simple));
        schema["name"] = simple.into();
        if namespace != enclosing {
            schema["namespace"] = namespace.as_str().into();
        }
        (schema, namespace)
    }

    /// Changes one type somewhere in the schema. The result need not be valid.
    fn mutate(&mut self, root: &mut Value) {
        let mut places = Vec::new();
        list_types(root, String::new(), &mut places);
        let schema = root.pointer_mut(places.choose(&mut self.rng).unwrap()).unwrap();
        let choice = self.rng.random_range(0..10);
        match (schema["type"].as_str().unwrap_or_default(), choice) {
            ("record" | "enum" | "fixed", 0) => schema["name"] = "Renamed".into(),
            ("record" | "enum" | "fixed", 1) => {
                let prefix = self.pick(&["", "", "a.", "."]);
                schema["aliases"] = json!([format!("{prefix}{}", schema["name"].as_str().unwrap())]);
                schema["name"] = "Aliased".into();
            }
            ("record" | "enum" | "fixed", 2) if self.has_namespaces => {
                schema["namespace"] = self.pick(&NAMESPACES).into()
            }
            ("record", 3..9) => self.mutate_fields(schema["fields"].as_array_mut().unwrap()),
            ("enum", 3..5) => schema["default"] = "A".into(),
            ("enum", 5..9) => schema["symbols"] = json!(["A", self.pick(&["B", "C", "D"])]),
            ("fixed", 3..9) => schema["size"] = 8.into(),
            _ if choice < 8 && schema.is_array() => {
                let branches = schema.as_array_mut().unwrap();
                match choice {
                    0..3 => branches.push(self.schema("", 1)),
                    3..5 => branches.shuffle(&mut self.rng),
                    5..7 => drop(branches.pop()),
                    _ => *schema = branches.pop().unwrap_or("null".into()),
                }
            }
            _ if choice < 4 => *schema = self.pick(&PRIMITIVES[2..]).into(),
            _ if choice < 6 => *schema = self.schema("", 1),
            _ => *schema = json!([self.pick(&["null", "string"]), schema.take()]),
        }
    }

    fn mutate_fields(&mut self, fields: &mut Vec<Value>) {
        let at = self.rng.random_range(0..fields.len().max(1));
        match self.rng.random_range(0..7).min(if fields.is_empty() { 0 } else { 6 }) {
            0 | 1 => fields.push(self.field(&format!("g{}", fields.len()), "", 1)),
            2 => drop(fields.remove(at)),
            3 => fields.shuffle(&mut self.rng),
            4 => fields[at]["name"] = "renamed".into(),
            5 => fields[at]["aliases"] = json!([self.pick(&["f0", "old"])]),
            _ => fields[at]["aliases"] = json!([std::mem::replace(&mut fields[at]["name"], "aliased".into())]),
        }
    }
}

/// Lists the JSON pointer of every type in the schema.
fn list_types(schema: &Value, pointer: String, places: &mut Vec<String>) {
    let branches = (0..schema.as_array().map_or(0, Vec::len)).map(|at| format!("/{at}"));
    let fields = (0..schema["fields"].as_array().map_or(0, Vec::len)).map(|at| format!("/fields/{at}/type"));
    for step in branches.chain(fields).chain(["/items".to_owned(), "/values".to_owned()]) {
        schema.pointer(&step).inspect(|child| list_types(child, format!("{pointer}{step}"), places));
    }
    places.push(pointer);
}
