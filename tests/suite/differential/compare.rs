//! Finds the differences between Kafka's response and Siltlog's. It ignores what is bound to differ: generated ids,
//! clock readings, free text, and the order of unordered lists.

use std::collections::BTreeMap;

use serde_json::Value;

/// Maps the ids that Kafka generates to those that Siltlog generates. Two ids are paired when they first appear at the
/// same place in a response, and from then on each may appear only opposite the other.
#[derive(Default)]
pub struct IdMap {
    kafka_to_siltlog: BTreeMap<(IdKind, String), String>,
    siltlog_to_kafka: BTreeMap<(IdKind, String), String>,
}

/// What a generated id identifies. Each kind is mapped separately.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum IdKind {
    Topic,
    Producer,
    Member,
    Broker,
    /// The cluster id, the broker's port, or its log directory.
    Other,
}

/// A value that is not the same in the two responses.
pub struct Difference<'a> {
    /// The field's path, such as `topics.partitions.offset`. If only one list has an entry, the path is the list's, and
    /// the other broker's value is null.
    pub path: String,
    pub kafka: &'a Value,
    pub siltlog: &'a Value,
    /// The structures that enclose the value, from the outermost in. Each is given as Kafka's and then Siltlog's.
    pub ancestors: Vec<[&'a Value; 2]>,
}

/// The fields that identify an entry of a list, so that it can be matched with an entry of the other broker's list.
const KEY_FIELDS: [&str; 17] = [
    "api_key",
    "resource_type",
    "resource_name",
    "name",
    "topic",
    "topic_id",
    "group_id",
    "transactional_id",
    "key",
    "index",
    "partition",
    "partition_index",
    "member_id",
    "group_instance_id",
    "producer_id",
    "first_offset",
    "batch_index",
];
/// The only lists whose order is compared.
const ORDERED_LISTS: [&str; 2] = ["records", "synonyms"];
/// Fields of free text, which are not compared.
const FREE_TEXT_FIELDS: [&str; 3] = ["error_message", "batch_index_error_message", "documentation"];
const UUID_CHARS: usize = 36;
/// Scenarios give their records timestamps before this one, so any later time was read from a broker's clock.
pub const MIN_CLOCK_READING_MS: i64 = 1_700_000_000_000;
/// Two clock readings count as equal if they are closer than this.
const MAX_CLOCK_DIFFERENCE_MS: i64 = 600_000;

impl IdKind {
    /// Returns the kind and the text of a generated id. Returns `None` for other fields, and for values that mean "no
    /// id".
    fn of(field: &str, value: &Value) -> Option<(Self, String)> {
        let text = to_text(value);
        let kind = match field {
            _ if ["", "-1", "null", "00000000-0000-0000-0000-000000000000"].contains(&&*text) => return None,
            "topic_id" => Self::Topic,
            "producer_id" => Self::Producer,
            "member_id" | "leader" => Self::Member,
            "node_id" | "broker_id" | "leader_id" | "controller_id" | "replica_nodes" | "isr_nodes" => Self::Broker,
            "resource_name" if text.parse::<i32>().is_ok() => Self::Broker,
            "cluster_id" | "port" | "log_dir" => Self::Other,
            _ => return None,
        };
        Some((kind, text))
    }
}

fn to_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl IdMap {
    /// Translates one of Kafka's ids. An id that Kafka never generated is returned unchanged.
    pub fn siltlog_id(&self, kind: IdKind, kafka_id: String) -> String {
        self.kafka_to_siltlog.get(&(kind, kafka_id.clone())).cloned().unwrap_or(kafka_id)
    }

    /// Pairs the two ids if both are new. Returns whether they are paired with each other.
    pub fn pair(&mut self, kind: IdKind, kafka_id: String, siltlog_id: String) -> bool {
        if let Some(known) = self.kafka_to_siltlog.get(&(kind, kafka_id.clone())) {
            return *known == siltlog_id;
        }
        if self.siltlog_to_kafka.contains_key(&(kind, siltlog_id.clone())) {
            return false;
        }
        self.kafka_to_siltlog.insert((kind, kafka_id.clone()), siltlog_id.clone());
        self.siltlog_to_kafka.insert((kind, siltlog_id), kafka_id);
        true
    }

    /// Returns the differences between two responses, and pairs the ids that appear in them for the first time.
    pub fn compare<'a>(&mut self, kafka: &'a Value, siltlog: &'a Value) -> Vec<Difference<'a>> {
        let mut comparison =
            Comparison { id_map: self, path: Vec::new(), ancestors: Vec::new(), differences: Vec::new() };
        comparison.compare_values(kafka, siltlog);
        comparison.differences
    }
}

/// Walks two responses side by side and collects their differences.
struct Comparison<'a, 'b> {
    id_map: &'b mut IdMap,
    path: Vec<&'a str>,
    ancestors: Vec<[&'a Value; 2]>,
    differences: Vec<Difference<'a>>,
}

impl<'a> Comparison<'a, '_> {
    fn field(&self) -> &'a str {
        self.path.last().copied().unwrap_or_default()
    }

    fn compare_values(&mut self, kafka: &'a Value, siltlog: &'a Value) {
        match (kafka, siltlog) {
            (Value::Object(kafka_fields), Value::Object(siltlog_fields)) => {
                // If the error codes differ, the other fields will too, so only the error code is reported.
                let error_field =
                    kafka_fields.keys().find(|field| field.ends_with("error_code") && kafka[field] != siltlog[field]);
                self.ancestors.push([kafka, siltlog]);
                for field in
                    kafka_fields.keys().chain(siltlog_fields.keys().filter(|field| !kafka_fields.contains_key(*field)))
                {
                    if error_field.is_none_or(|error_field| error_field == field)
                        && !FREE_TEXT_FIELDS.contains(&&**field)
                    {
                        self.path.push(field);
                        self.compare_values(&kafka[field], &siltlog[field]);
                        self.path.pop();
                    }
                }
                self.ancestors.pop();
            }
            (Value::Array(kafka_items), Value::Array(siltlog_items)) => {
                let mut rows = BTreeMap::<_, [Vec<&Value>; 2]>::new();
                for (side, items) in [kafka_items, siltlog_items].into_iter().enumerate() {
                    items.iter().for_each(|item| rows.entry(self.match_key(side, item)).or_default()[side].push(item));
                }
                let is_ordered = ORDERED_LISTS.contains(&self.field());
                for row in rows.values_mut() {
                    // If a request names an item twice, a broker may answer for it once or twice.
                    row.iter_mut().filter(|_| !is_ordered).for_each(Vec::dedup);
                    for at in 0..row[0].len().max(row[1].len()) {
                        let [kafka_item, siltlog_item] =
                            row.each_ref().map(|items| items.get(at).copied().unwrap_or(&Value::Null));
                        self.compare_values(kafka_item, siltlog_item);
                    }
                }
            }
            _ if self.are_equivalent(kafka, siltlog) => {}
            _ => self.differences.push(Difference {
                path: self.path.join("."),
                kafka,
                siltlog,
                ancestors: self.ancestors.clone(),
            }),
        }
    }

    fn are_equivalent(&mut self, kafka: &Value, siltlog: &Value) -> bool {
        let field = self.field();
        if let Some(((kind, kafka_id), (_, siltlog_id))) = IdKind::of(field, kafka).zip(IdKind::of(field, siltlog)) {
            return self.id_map.pair(kind, kafka_id, siltlog_id);
        }
        // Kafka sends either null or an empty list when no transaction was aborted.
        if field == "aborted_transactions" {
            return [kafka, siltlog].iter().all(|list| list.as_array().is_none_or(Vec::is_empty));
        }
        let clock_reading =
            |value: &Value| value.as_i64().filter(|ms| *ms >= MIN_CLOCK_READING_MS && field.contains("time"));
        let readings = clock_reading(kafka).zip(clock_reading(siltlog));
        kafka == siltlog
            || readings.is_some_and(|(kafka_ms, siltlog_ms)| (kafka_ms - siltlog_ms).abs() < MAX_CLOCK_DIFFERENCE_MS)
    }

    /// Returns a key that is equal for the two list entries that should be compared. `side` is 0 for Kafka and 1 for
    /// Siltlog.
    fn match_key(&self, side: usize, item: &Value) -> Vec<String> {
        let in_kafka_ids = |field: &str, value: &Value| {
            let Some(id) = IdKind::of(field, value) else { return to_text(value) };
            match [&self.id_map.kafka_to_siltlog, &self.id_map.siltlog_to_kafka][side].get(&id) {
                Some(other) => {
                    if side == 0 {
                        id.1
                    } else {
                        other.clone()
                    }
                }
                // A member id that is not paired yet is matched by its prefix, which is the client id or the instance
                // id.
                None if id.0 == IdKind::Member => id.1[..id.1.len().saturating_sub(UUID_CHARS)].to_owned(),
                None => String::new(),
            }
        };
        match item {
            _ if ORDERED_LISTS.contains(&self.field()) => Vec::new(),
            Value::Object(fields) => {
                let is_named = item["name"].as_str().is_some_and(|name| !name.is_empty());
                let keys =
                    KEY_FIELDS.iter().filter(|key| fields.contains_key(**key) && !(is_named && **key == "topic_id"));
                keys.map(|key| in_kafka_ids(key, &item[key])).collect()
            }
            _ => vec![in_kafka_ids(self.field(), item)],
        }
    }
}
