//! Finds where two answers differ, beyond what differs by nature: ids, times, prose, and the order of what has none.

use std::collections::BTreeMap;

use serde_json::Value;

/// Which of Siltlog's ids stands for which of Kafka's. Two are paired when they first appear in the same place, and from
/// then on each may appear only opposite the other.
#[derive(Default)]
pub struct Aliases {
    ours: BTreeMap<(Id, String), String>,
    theirs: BTreeMap<(Id, String), String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Id {
    Topic,
    Producer,
    Member,
    Broker,
    /// Of the cluster, its port, its directory.
    Other,
}

pub struct Difference<'a> {
    /// Such as `topics.partitions.offset`. An entry that only one list has is opposite null, at the list's path.
    pub path: String,
    pub kafka: &'a Value,
    pub siltlog: &'a Value,
    /// The structures round it, in Kafka's answer and in Siltlog's, from the outermost in.
    pub within: Vec<[&'a Value; 2]>,
}

/// Fields that tell the entries of a list apart.
const KEYS: [&str; 17] = [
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
const ORDERED: [&str; 2] = ["records", "synonyms"];
const PROSE: [&str; 3] = ["error_message", "batch_index_error_message", "documentation"];
const UUID_CHARS: usize = 36;
/// Scenes date their records before this, so a later time is a reading of a broker's clock.
pub const CLOCKS_FROM_MS: i64 = 1_700_000_000_000;
const CLOCKS_APART_MS: i64 = 600_000;

impl Id {
    fn of(field: &str, value: &Value) -> Option<(Self, String)> {
        let text = plain(value);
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

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl Aliases {
    /// An id that Kafka never gave out stands for itself.
    pub fn ours(&self, kind: Id, kafkas: String) -> String {
        self.ours.get(&(kind, kafkas.clone())).cloned().unwrap_or(kafkas)
    }

    /// Whether the two stand for each other, now if not before.
    pub fn pair(&mut self, kind: Id, kafkas: String, ours: String) -> bool {
        if let Some(known) = self.ours.get(&(kind, kafkas.clone())) {
            return *known == ours;
        }
        if self.theirs.contains_key(&(kind, ours.clone())) {
            return false;
        }
        self.ours.insert((kind, kafkas.clone()), ours.clone());
        self.theirs.insert((kind, ours), kafkas);
        true
    }

    pub fn compare<'a>(&mut self, kafka: &'a Value, siltlog: &'a Value) -> Vec<Difference<'a>> {
        let mut walk = Walk { aliases: self, path: Vec::new(), within: Vec::new(), found: Vec::new() };
        walk.values(kafka, siltlog);
        walk.found
    }
}

struct Walk<'a, 'b> {
    aliases: &'b mut Aliases,
    path: Vec<&'a str>,
    within: Vec<[&'a Value; 2]>,
    found: Vec<Difference<'a>>,
}

impl<'a> Walk<'a, '_> {
    fn field(&self) -> &'a str {
        self.path.last().copied().unwrap_or_default()
    }

    fn values(&mut self, kafka: &'a Value, siltlog: &'a Value) {
        match (kafka, siltlog) {
            (Value::Object(theirs), Value::Object(ours)) => {
                // Where the outcomes differ, all that goes with them does.
                let outcome =
                    theirs.keys().find(|field| field.ends_with("error_code") && kafka[field] != siltlog[field]);
                self.within.push([kafka, siltlog]);
                for field in theirs.keys().chain(ours.keys().filter(|field| !theirs.contains_key(*field))) {
                    if outcome.is_none_or(|outcome| outcome == field) && !PROSE.contains(&&**field) {
                        self.path.push(field);
                        self.values(&kafka[field], &siltlog[field]);
                        self.path.pop();
                    }
                }
                self.within.pop();
            }
            (Value::Array(theirs), Value::Array(ours)) => {
                let mut rows = BTreeMap::<_, [Vec<&Value>; 2]>::new();
                for (side, items) in [theirs, ours].into_iter().enumerate() {
                    items.iter().for_each(|item| rows.entry(self.key(side, item)).or_default()[side].push(item));
                }
                let is_ordered = ORDERED.contains(&self.field());
                for row in rows.values_mut() {
                    // What was asked twice may be answered once.
                    row.iter_mut().filter(|_| !is_ordered).for_each(Vec::dedup);
                    for at in 0..row[0].len().max(row[1].len()) {
                        let [theirs, ours] = row.each_ref().map(|items| items.get(at).copied().unwrap_or(&Value::Null));
                        self.values(theirs, ours);
                    }
                }
            }
            _ if self.are_alike(kafka, siltlog) => {}
            _ => self.found.push(Difference { path: self.path.join("."), kafka, siltlog, within: self.within.clone() }),
        }
    }

    fn are_alike(&mut self, kafka: &Value, siltlog: &Value) -> bool {
        let field = self.field();
        if let Some(((kind, theirs), (_, ours))) = Id::of(field, kafka).zip(Id::of(field, siltlog)) {
            return self.aliases.pair(kind, theirs, ours);
        }
        // Kafka has both ways to say that there are none.
        if field == "aborted_transactions" {
            return [kafka, siltlog].iter().all(|list| list.as_array().is_none_or(Vec::is_empty));
        }
        let reading = |value: &Value| value.as_i64().filter(|ms| *ms >= CLOCKS_FROM_MS && field.contains("time"));
        let readings = reading(kafka).zip(reading(siltlog));
        kafka == siltlog || readings.is_some_and(|(theirs, ours)| (theirs - ours).abs() < CLOCKS_APART_MS)
    }

    /// The same for two entries that are to be compared.
    fn key(&self, side: usize, item: &Value) -> Vec<String> {
        let shared = |field: &str, value: &Value| {
            let Some(id) = Id::of(field, value) else { return plain(value) };
            match [&self.aliases.ours, &self.aliases.theirs][side].get(&id) {
                Some(other) => {
                    if side == 0 {
                        id.1
                    } else {
                        other.clone()
                    }
                }
                // A member that has not been paired yet is known by its client's or its instance's id.
                None if id.0 == Id::Member => id.1[..id.1.len().saturating_sub(UUID_CHARS)].to_owned(),
                None => String::new(),
            }
        };
        match item {
            _ if ORDERED.contains(&self.field()) => Vec::new(),
            Value::Object(fields) => {
                let is_named = item["name"].as_str().is_some_and(|name| !name.is_empty());
                let keys = KEYS.iter().filter(|key| fields.contains_key(**key) && !(is_named && **key == "topic_id"));
                keys.map(|key| shared(key, &item[key])).collect()
            }
            _ => vec![shared(self.field(), item)],
        }
    }
}
