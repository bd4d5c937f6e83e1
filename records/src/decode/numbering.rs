//! Turns the types of a schema, which may refer to each other in any way, into a list whose items refer to each other
//! by index. It does not recurse, so a long chain of types cannot overflow the stack.

use std::collections::HashMap;
use std::hash::Hash;

/// Gives each type an index when it is first mentioned.
pub(super) struct Numbering<K> {
    indexes: HashMap<K, usize>,
    keys: Vec<K>,
}

impl<K: Clone + Eq + Hash> Numbering<K> {
    /// Compiles the `roots`, which come first in the result, and then every type that `compile` has mentioned.
    pub fn compile_from<T>(roots: impl IntoIterator<Item = K>, mut compile: impl FnMut(&K, &mut Self) -> T) -> Vec<T> {
        let (mut numbering, mut compiled) = (Self { indexes: HashMap::new(), keys: Vec::new() }, Vec::new());
        for root in roots {
            numbering.of(root);
        }
        while let Some(key) = numbering.keys.get(compiled.len()).cloned() {
            compiled.push(compile(&key, &mut numbering));
        }
        compiled
    }

    pub fn of(&mut self, key: K) -> usize {
        *self.indexes.entry(key).or_insert_with_key(|key| {
            self.keys.push(key.clone());
            self.keys.len() - 1
        })
    }
}
