//! Chooses the branch of a union, by its name or as the only one that can hold the value.

use siltlog_registry::avro::{Kind, NodeId};

use super::Writing;
use crate::encode::{EncodeError, Result, deeper, expected, put_zigzag, within};
use crate::json::{self, Json};

impl Writing<'_> {
    pub(super) fn union(&mut self, id: NodeId, branches: &[NodeId], json: Json<'_>, depth: usize) -> Result<()> {
        let (schema, labels) = (self.schema, &self.meanings[id.index()].labels);
        let kind = |at: usize| &schema.node(branches[at]).kind;
        self.spend(branches.len() / 16)?;
        // An object with one member may name its branch, as it does in Avro's own JSON encoding too.
        let only =
            json.children().next().filter(|_| json.kind() == json::Kind::Object && json.children().nth(1).is_none());
        let named = only.and_then(|member| {
            let name = member.name()?;
            let is_named = |&at: &usize| match kind(at).name() {
                Some(own) => own.full == name || labels[at].as_deref() == Some(&name),
                None => kind(at).word() == name,
            };
            Some(((0..branches.len()).find(is_named)?, member, name))
        });
        let as_named = |this: &mut Self| {
            let (at, member, name) = named.as_ref()?;
            Some(deeper(depth).and_then(|depth| this.branch(branches, *at, *member, depth)).map_err(within(name)))
        };
        // Where the decoder names the branch, a name wins. Where it does not, the bare value does.
        let named_error = match labels.iter().any(Option::is_some).then(|| as_named(self)).flatten() {
            Some(Ok(())) => return Ok(()),
            outcome => outcome,
        };
        let is_null = json.kind() == json::Kind::Null;
        let candidates = (0..branches.len()).filter(|&at| matches!(kind(at), Kind::Null) == is_null);
        self.bare(branches, candidates, json, depth)
            .or_else(|error| named_error.or_else(|| as_named(self)).unwrap_or(Err(error)))
    }

    /// Writes a value that does not name its branch, if exactly one of the candidates can hold it.
    fn bare(
        &mut self,
        branches: &[NodeId],
        candidates: impl Iterator<Item = usize>,
        json: Json<'_>,
        depth: usize,
    ) -> Result<()> {
        let (start, mut fitting, mut errors) = (self.out.len(), None, Vec::new());
        let label = |at: usize| {
            let kind = &self.schema.node(branches[at]).kind;
            kind.name().map_or(kind.word(), |name| &name.full)
        };
        for at in candidates {
            match (self.branch(branches, at, json, depth), fitting) {
                (Ok(()), None) => fitting = Some(label(at)),
                (Ok(()), Some(first)) => {
                    self.out.truncate(start);
                    let advice = format!("it fits both {first} and {}; write it as {{\"{first}\": ...}}", label(at));
                    return Err(EncodeError::new(advice));
                }
                (Err(error), _) => errors.push(error),
            }
        }
        if errors.len() > 1 {
            // If only one branch has the value's shape, it is the one that was meant.
            errors.retain(|error| !error.path.is_empty());
        }
        match (fitting, errors.pop()) {
            (Some(_), _) => Ok(()),
            (None, Some(only)) if errors.is_empty() => Err(only),
            _ => Err(expected(
                format_args!("one of {}", Vec::from_iter((0..branches.len()).take(20).map(label)).join(", ")),
                json,
            )),
        }
    }

    /// Writes nothing if the value does not fit.
    fn branch(&mut self, branches: &[NodeId], at: usize, json: Json<'_>, depth: usize) -> Result<()> {
        let start = self.out.len();
        put_zigzag(at as i64, self.out);
        self.value(branches[at], json, depth).inspect_err(|_| self.out.truncate(start))
    }
}
