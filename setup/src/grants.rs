//! What a bucket's policy grants to anyone. Where that is in doubt, it is taken to grant more.

use serde_json::Value;

/// Whoever has one of these on the bucket can open the log, or have it deleted.
const MASTER_KEYS: [&str; 3] = ["s3:putbucketpolicy", "s3:putbucketacl", "s3:putlifecycleconfiguration"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Openness {
    Closed,
    /// Under conditions, or against a statement that denies.
    Qualified,
    Open,
}

pub(crate) struct Grants<'a> {
    pub log: Openness,
    /// What the statements that open the log allow.
    pub actions: Vec<&'a str>,
    /// Whether anything but the log is open too, as a web site is.
    pub serves_others: bool,
}

impl<'a> Grants<'a> {
    /// `root` begins every key of the log, and `folders` hold them all.
    pub fn of(policy: &'a Value, root: &str, folders: &[String]) -> Self {
        let public = |effect: &'static str| {
            each(&policy["Statement"]).iter().filter(move |one| one["Effect"] == effect && is_for_anyone(one))
        };
        let covers_log =
            |resources: &Value| folders.iter().all(|folder| keys(resources).any(|keys| keys.cover(folder)));
        let touches_log = |keys: &Keys| folders.iter().any(|folder| keys.touch(folder));
        let is_log_alone = |keys: &Keys| {
            let is_in_a_folder = folders.iter().any(|folder| keys.start.starts_with(folder));
            touches_log(keys) && (is_in_a_folder || !root.is_empty() && keys.start.starts_with(root))
        };
        let is_denied = public("Deny").any(|one| one["Condition"].is_null() && covers_log(&one["Resource"]));
        let mut grants = Self { log: Openness::Closed, actions: Vec::new(), serves_others: false };
        for statement in public("Allow") {
            let (named, excepted) = (&statement["Resource"], &statement["NotResource"]);
            let is_all_but = texts(excepted).next().is_some();
            let opens_objects =
                if is_all_but { !covers_log(excepted) } else { keys(named).any(|keys| touches_log(&keys)) };
            let names_bucket = is_all_but || texts(named).any(|resource| !resource.contains('/'));
            let opens_log = opens_objects || names_bucket && has_master_key(statement);
            grants.serves_others |= !opens_log || is_all_but || keys(named).any(|keys| !is_log_alone(&keys));
            if opens_log {
                let is_qualified = is_denied || !statement["Condition"].is_null();
                grants.log = grants.log.max(if is_qualified { Openness::Qualified } else { Openness::Open });
                grants.actions.extend(texts(&statement["Action"]));
                grants.actions.extend(texts(&statement["NotAction"]).next().map(|_| "all but some actions"));
            }
        }
        grants
    }
}

/// The keys that a resource names.
struct Keys<'a> {
    start: &'a str,
    /// From the first wildcard on.
    pattern: &'a str,
}

impl Keys<'_> {
    fn touch(&self, folder: &str) -> bool {
        // No name in the log has a dot, so `*.html` matches none.
        let has_extension = self.pattern.rsplit(['*', '?', '/']).next().is_some_and(|end| end.contains('.'));
        let reaches_in = !self.pattern.is_empty() && folder.starts_with(self.start);
        !has_extension && (reaches_in || self.start.starts_with(folder))
    }

    fn cover(&self, folder: &str) -> bool {
        self.pattern == "*" && folder.starts_with(self.start)
    }
}

/// Leaves out a resource that is the bucket itself.
fn keys(resources: &Value) -> impl Iterator<Item = Keys<'_>> {
    texts(resources).filter_map(|resource| {
        let path = resource.split_once(":::").map_or("*", |(_, path)| path);
        let (start, pattern) = path.split_at(path.find(['*', '?']).unwrap_or(path.len()));
        let start = start.split_once('/').map(|(_, start)| start).or((!pattern.is_empty()).then_some(""))?;
        Some(Keys { start, pattern })
    })
}

fn is_for_anyone(statement: &Value) -> bool {
    let principal = &statement["Principal"];
    principal == "*" || texts(&principal["AWS"]).any(|who| who == "*") || !statement["NotPrincipal"].is_null()
}

fn has_master_key(statement: &Value) -> bool {
    let allows = |action: String| match action.split_once(['*', '?']) {
        Some((start, _)) => MASTER_KEYS.iter().any(|key| key.starts_with(start)),
        None => MASTER_KEYS.contains(&action.as_str()),
    };
    texts(&statement["NotAction"]).next().is_some() || texts(&statement["Action"]).map(str::to_lowercase).any(allows)
}

/// A policy writes one value either bare or as a list.
fn each(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn texts(value: &Value) -> impl Iterator<Item = &str> {
    each(value).iter().filter_map(Value::as_str)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Openness::{Closed, Open, Qualified};
    use super::*;

    /// Each statement lets anyone read, unless it says otherwise.
    fn judge(root: &str, mut statements: Value) -> (Openness, bool) {
        for statement in statements.as_array_mut().unwrap().iter_mut().map(|one| one.as_object_mut().unwrap()) {
            for (field, usual) in [("Effect", "Allow"), ("Principal", "*"), ("Action", "s3:GetObject")] {
                statement.entry(field).or_insert(usual.into());
            }
        }
        let policy = json!({"Statement": statements});
        let grants = Grants::of(&policy, root, &[format!("{root}manifest/"), format!("{root}segments/")]);
        (grants.log, grants.serves_others)
    }

    fn arn(keys: &str) -> String {
        format!("arn:aws:s3:::b{keys}")
    }

    #[test]
    fn a_resource_opens_the_log_only_if_it_can_name_one_of_its_objects() {
        for (keys, expected) in [
            ("/log/*", (Open, false)),
            ("/log/segments/0a", (Open, false)),
            ("/*", (Open, true)),
            ("*", (Open, true)),
            ("/l?g/*", (Open, true)),
            ("/*/segments/*", (Open, true)),
            ("/log-2/*", (Closed, true)),
            ("/log/exports/*", (Closed, true)),
            ("/*.html", (Closed, true)),
            ("/l", (Closed, true)),
            ("", (Closed, true)),
        ] {
            assert_eq!(judge("log/", json!([{"Resource": arn(keys)}])), expected, "{keys}");
        }
        assert_eq!(judge("", json!([{"Resource": arn("/*")}])), (Open, true));
    }

    #[test]
    fn statements_that_name_what_they_leave_out_are_read_too() {
        let all_but = |keys| judge("log/", json!([{"Resource": [], "NotResource": [arn(keys)]}]));
        assert_eq!(all_but("/private/*"), (Open, true));
        assert_eq!(all_but("/log/segments/*"), (Open, true));
        assert_eq!(all_but("/log/*"), (Closed, true));
        let strangers = json!([{"Principal": null, "NotPrincipal": {"AWS": "1"}, "Resource": arn("/log/*")}]);
        assert_eq!(judge("log/", strangers), (Open, false));
        assert_eq!(judge("log/", json!([{"Principal": {"AWS": "1"}, "Resource": arn("/*")}])), (Closed, false));
    }

    #[test]
    fn the_right_to_change_the_policy_opens_the_log() {
        for (action, log) in [("s3:PutBucketPolicy", Open), ("s3:*", Open), ("s3:List*", Closed)] {
            assert_eq!(judge("log/", json!([{"Action": action, "Resource": arn("")}])).0, log, "{action}");
        }
    }

    #[test]
    fn only_a_denial_with_no_condition_qualifies_a_grant() {
        let beside = |condition| {
            let denial = json!({"Effect": "Deny", "Resource": arn("/log/*"), "Condition": condition});
            judge("log/", json!([{"Resource": arn("/*")}, denial])).0
        };
        assert_eq!(beside(Value::Null), Qualified);
        assert_eq!(beside(json!({"Bool": {"aws:SecureTransport": "false"}})), Open);
    }
}
