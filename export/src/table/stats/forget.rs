//! Takes erased records out of the statistics, which may have no name, position or hash that comes from them.
//!
//! The counts stay as they are. A row does not say exactly how its record was counted, and a wrong subtraction could
//! give a column another type.

use super::{FieldPosition, FieldStats, ObjectStats, ValueStats};

impl FieldStats {
    /// Forgets the fields whose values have all been erased, and returns their paths. `erased` has the statistics of
    /// the records that have been erased since the last call.
    pub fn forget(&mut self, erased: &Self) -> Vec<String> {
        let mut forgotten = Vec::new();
        self.root.forget(&erased.root, "", &mut forgotten);
        self.node_count = self.root.prune(&|_| 0);
        forgotten
    }
}

impl ObjectStats {
    fn forget(&mut self, erased: &Self, prefix: &str, forgotten: &mut Vec<String>) {
        if erased.members.is_empty() {
            return;
        }
        let mut positions = Vec::from_iter(self.members.iter().map(|(first, _)| *first));
        positions.sort_unstable();
        let (names, members) = (std::mem::take(&mut self.names), std::mem::take(&mut self.members));
        for (index, (first, mut stats)) in members.into_iter().enumerate() {
            let name = names.name(index);
            if let Some(erased) = erased.member(name) {
                let path = format!("{prefix}{name}");
                stats.forget(erased, &path, forgotten);
                if stats.erased >= stats.value_count() {
                    forgotten.push(path);
                    continue;
                }
            }
            // Only the order of the positions matters, and these come before any record's.
            let rank = positions.partition_point(|other| *other < first);
            self.names.add(name);
            self.members.push((FieldPosition(-1, 0, rank as u32), stats));
        }
    }
}

impl ValueStats {
    fn forget(&mut self, erased: &Self, path: &str, forgotten: &mut Vec<String>) {
        self.erased += erased.value_count();
        let strings = &mut self.strings;
        strings.texts = if strings.has_few_texts() { strings.texts & !erased.strings.texts } else { u64::MAX };
        if let Some((elements, erased)) = self.elements.as_mut().zip(erased.elements.as_ref()) {
            elements.forget(erased, path, forgotten);
        }
        if let Some((object, erased)) = self.object.as_mut().zip(erased.object.as_ref()) {
            object.forget(erased, &format!("{path}."), forgotten);
        }
    }
}
