//! Works out what a bucket's policy grants to the public. Where that is in doubt, the policy is assumed to grant more.

use serde_json::Value;

/// Whoever has one of these permissions on the bucket can make the log public, or have it deleted.
const ADMIN_ACTIONS: [&str; 3] = ["s3:putbucketpolicy", "s3:putbucketacl", "s3:putlifecycleconfiguration"];

/// How far the policy opens the log to the public.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PublicAccess {
    Closed,
    /// The log is open only under conditions, or another statement denies access to it.
    Conditional,
    Open,
}

/// What a bucket's policy allows with no login.
pub(crate) struct PublicGrants<'a> {
    pub log: PublicAccess,
    /// The actions that the statements which open the log allow.
    pub actions: Vec<&'a str>,
    /// Whether objects other than the log's are public too, as those of a web site are.
    pub serves_others: bool,
}

impl<'a> PublicGrants<'a> {
    /// Evaluates `policy`. Every key of the log begins with `root`, and lies in one of `folders`.
    pub fn from_policy(policy: &'a Value, root: &str, folders: &[String]) -> Self {
        let public = |effect: &'static str| {
            as_list(&policy["Statement"])
                .iter()
                .filter(move |statement| statement["Effect"] == effect && is_for_anyone(statement))
        };
        let covers_log =
            |resources: &Value| folders.iter().all(|folder| keys(resources).any(|keys| keys.matches_all_in(folder)));
        let touches_log = |keys: &KeyPattern| folders.iter().any(|folder| keys.may_match_in(folder));
        let is_log_alone = |keys: &KeyPattern| {
            let is_in_a_folder = folders.iter().any(|folder| keys.start.starts_with(folder));
            touches_log(keys) && (is_in_a_folder || !root.is_empty() && keys.start.starts_with(root))
        };
        let is_denied =
            public("Deny").any(|statement| statement["Condition"].is_null() && covers_log(&statement["Resource"]));
        let mut grants = Self { log: PublicAccess::Closed, actions: Vec::new(), serves_others: false };
        for statement in public("Allow") {
            let (named, excepted) = (&statement["Resource"], &statement["NotResource"]);
            let is_all_but = strings(excepted).next().is_some();
            let opens_objects =
                if is_all_but { !covers_log(excepted) } else { keys(named).any(|keys| touches_log(&keys)) };
            let names_bucket = is_all_but || strings(named).any(|resource| !resource.contains('/'));
            let opens_log = opens_objects || names_bucket && allows_admin_action(statement);
            grants.serves_others |= !opens_log || is_all_but || keys(named).any(|keys| !is_log_alone(&keys));
            if opens_log {
                let is_conditional = is_denied || !statement["Condition"].is_null();
                grants.log =
                    grants.log.max(if is_conditional { PublicAccess::Conditional } else { PublicAccess::Open });
                grants.actions.extend(strings(&statement["Action"]));
                grants.actions.extend(strings(&statement["NotAction"]).next().map(|_| "all but some actions"));
            }
        }
        grants
    }
}

/// The keys that a policy's resource names.
struct KeyPattern<'a> {
    /// The literal text before the first wildcard.
    start: &'a str,
    /// The text from the first wildcard on. It is empty if there is no wildcard.
    pattern: &'a str,
}

impl KeyPattern<'_> {
    /// Whether the pattern may match some key of the log in `folder`.
    fn may_match_in(&self, folder: &str) -> bool {
        // No name in the log has a dot, so `*.html` matches none.
        let has_extension = self.pattern.rsplit(['*', '?', '/']).next().is_some_and(|end| end.contains('.'));
        let reaches_in = !self.pattern.is_empty() && folder.starts_with(self.start);
        !has_extension && (reaches_in || self.start.starts_with(folder))
    }

    /// Whether the pattern matches every key in `folder`.
    fn matches_all_in(&self, folder: &str) -> bool {
        self.pattern == "*" && folder.starts_with(self.start)
    }
}

/// Parses the key patterns of `resources`, leaving out a resource that is the bucket itself.
fn keys(resources: &Value) -> impl Iterator<Item = KeyPattern<'_>> {
    strings(resources).filter_map(|resource| {
        let path = resource.split_once(":::").map_or("*", |(_, path)| path);
        let (start, pattern) = path.split_at(path.find(['*', '?']).unwrap_or(path.len()));
        let start = start.split_once('/').map(|(_, start)| start).or((!pattern.is_empty()).then_some(""))?;
        Some(KeyPattern { start, pattern })
    })
}

fn is_for_anyone(statement: &Value) -> bool {
    let principal = &statement["Principal"];
    principal == "*" || strings(&principal["AWS"]).any(|who| who == "*") || !statement["NotPrincipal"].is_null()
}

fn allows_admin_action(statement: &Value) -> bool {
    let allows = |action: String| match action.split_once(['*', '?']) {
        Some((start, _)) => ADMIN_ACTIONS.iter().any(|admin_action| admin_action.starts_with(start)),
        None => ADMIN_ACTIONS.contains(&action.as_str()),
    };
    strings(&statement["NotAction"]).next().is_some()
        || strings(&statement["Action"]).map(str::to_lowercase).any(allows)
}

/// Returns a value as a list, since a policy may write a single value either bare or in a list.
fn as_list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn strings(value: &Value) -> impl Iterator<Item = &str> {
    as_list(value).iter().filter_map(Value::as_str)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::PublicAccess::{Closed, Conditional, Open};
    use super::*;

    /// Evaluates a policy of `statements`, each of which lets anyone read unless it says otherwise.
    fn evaluate(root: &str, mut statements: Value) -> (PublicAccess, bool) {
        for statement in
            statements.as_array_mut().unwrap().iter_mut().map(|statement| statement.as_object_mut().unwrap())
        {
            for (field, usual) in [("Effect", "Allow"), ("Principal", "*"), ("Action", "s3:GetObject")] {
                statement.entry(field).or_insert(usual.into());
            }
        }
        let policy = json!({"Statement": statements});
        let grants =
            PublicGrants::from_policy(&policy, root, &[format!("{root}manifest/"), format!("{root}segments/")]);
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
            assert_eq!(evaluate("log/", json!([{"Resource": arn(keys)}])), expected, "{keys}");
        }
        assert_eq!(evaluate("", json!([{"Resource": arn("/*")}])), (Open, true));
    }

    #[test]
    fn statements_that_name_what_they_leave_out_are_read_too() {
        let all_but = |keys| evaluate("log/", json!([{"Resource": [], "NotResource": [arn(keys)]}]));
        assert_eq!(all_but("/private/*"), (Open, true));
        assert_eq!(all_but("/log/segments/*"), (Open, true));
        assert_eq!(all_but("/log/*"), (Closed, true));
        let all_but_one_account = json!([{"Principal": null, "NotPrincipal": {"AWS": "1"}, "Resource": arn("/log/*")}]);
        assert_eq!(evaluate("log/", all_but_one_account), (Open, false));
        assert_eq!(evaluate("log/", json!([{"Principal": {"AWS": "1"}, "Resource": arn("/*")}])), (Closed, false));
    }

    #[test]
    fn permission_to_change_the_policy_opens_the_log() {
        for (action, log) in [("s3:PutBucketPolicy", Open), ("s3:*", Open), ("s3:List*", Closed)] {
            assert_eq!(evaluate("log/", json!([{"Action": action, "Resource": arn("")}])).0, log, "{action}");
        }
    }

    #[test]
    fn only_a_denial_with_no_condition_makes_a_grant_conditional() {
        let beside = |condition| {
            let denial = json!({"Effect": "Deny", "Resource": arn("/log/*"), "Condition": condition});
            evaluate("log/", json!([{"Resource": arn("/*")}, denial])).0
        };
        assert_eq!(beside(Value::Null), Conditional);
        assert_eq!(beside(json!({"Bool": {"aws:SecureTransport": "false"}})), Open);
    }
}
