//! Spells references to types as people write them: without the scope that they share with the place of use.

use std::collections::HashSet;

use prost_reflect::DescriptorPool;

use super::join;

/// Words that would not be read as the start of a type's name.
const KEYWORDS: &str = "bool bytes double enum extend extensions fixed32 fixed64 float group int32 int64 map message \
    oneof option optional repeated required reserved sfixed32 sfixed64 sint32 sint64 stream string uint32 uint64";

/// The full name of everything that could hide a type. With none, every reference stays as it is.
#[derive(Default)]
pub(super) struct Symbols(HashSet<String>);

impl Symbols {
    pub fn of(pool: &DescriptorPool) -> Self {
        let mut names = HashSet::new();
        for file in pool.files() {
            names.extend(enclosing_scopes(file.package_name()).map(str::to_owned));
        }
        for message in pool.all_messages() {
            names.insert(message.full_name().to_owned());
            names.extend(message.fields().map(|field| field.full_name().to_owned()));
            names.extend(message.oneofs().map(|oneof| oneof.full_name().to_owned()));
        }
        for enumeration in pool.all_enums() {
            names.insert(enumeration.full_name().to_owned());
            names.extend(enumeration.values().map(|value| value.full_name().to_owned()));
        }
        for service in pool.services() {
            names.insert(service.full_name().to_owned());
            names.extend(service.methods().map(|method| method.full_name().to_owned()));
        }
        names.extend(pool.all_extensions().map(|extension| extension.full_name().to_owned()));
        Self(names)
    }

    /// Shortens `reference`, which begins with a dot if it is a full name, as far as it keeps its meaning in `scope`.
    pub fn shorten<'a>(&self, reference: &'a str, scope: &str) -> &'a str {
        let Some(full) = reference.strip_prefix('.') else { return reference };
        let relative = enclosing_scopes(scope).find_map(|shared| full.strip_prefix(shared)?.strip_prefix('.'));
        relative.into_iter().chain([full]).find(|name| self.means(name, scope, full)).unwrap_or(reference)
    }

    /// A name is looked up in the innermost scope that has its first part.
    fn means(&self, name: &str, scope: &str, full: &str) -> bool {
        let first = name.split('.').next().unwrap_or(name);
        let found = enclosing_scopes(scope).find(|scope| self.0.contains(&join(scope, first)));
        !KEYWORDS.split(' ').any(|keyword| keyword == first) && found.is_some_and(|scope| join(scope, name) == full)
    }
}

/// The scope itself and those around it, ending with the empty one.
fn enclosing_scopes(scope: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(scope), |scope| {
        (!scope.is_empty()).then(|| scope.rsplit_once('.').map_or("", |(outer, _)| outer))
    })
}
