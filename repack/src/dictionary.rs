//! Stores each distinct item of a column once, and a reference for each occurrence.

use std::borrow::Borrow;
use std::hash::Hash;

use foldhash::HashMap;

use crate::UnpackError;

/// The reference for an item's first occurrence. Any other reference is the item's position among the distinct ones,
/// counted from 1. A column in which nothing repeats thus has only zeros for references, which take no room.
const NEW: i64 = 0;

#[derive(Default)]
pub struct Dictionary<T> {
    /// The items in order of their first occurrence.
    pub distinct: Vec<T>,
    pub references: Vec<i64>,
    positions: HashMap<T, i64>,
}

impl<T: Hash + Eq + Clone> Dictionary<T> {
    #[inline]
    pub fn push<Item>(&mut self, item: &Item)
    where
        Item: Hash + Eq + ToOwned<Owned = T> + ?Sized,
        T: Borrow<Item>,
    {
        let reference = self.positions.get(item).copied().unwrap_or(NEW);
        self.references.push(reference);
        if reference == NEW {
            self.distinct.push(item.to_owned());
            self.positions.insert(item.to_owned(), self.distinct.len() as i64);
        }
    }
}

/// Replaces each reference with the item that it stands for.
pub fn resolve<T: Copy>(references: &[i64], distinct: &[T]) -> Result<Vec<T>, UnpackError> {
    let (mut items, mut seen) = (Vec::with_capacity(references.len()), 0);
    for &reference in references {
        seen += usize::from(reference == NEW);
        let position = if reference == NEW { seen } else { reference as usize };
        items.push(*distinct.get(position - 1).ok_or(UnpackError::Damaged("it refers to an item that it lacks"))?);
    }
    Ok(items)
}
