//! Checks a backup's points as a restore would, without writing anything.

use std::collections::BTreeMap;

use futures_util::StreamExt;
use serde::Serialize;
use siltlog_manifest::chain::keys::Object;

use crate::copy::{Copier, for_each_object};
use crate::references::referenced_objects;
use crate::{Backup, BackupError, CopyOptions, Point};

/// What a check has read and found. The field names are part of the product's interface.
#[derive(Debug, Default, Clone, Serialize)]
pub struct CheckReport {
    pub points: u64,
    pub objects: u64,
    pub checked_bytes: u64,
    pub damage: Vec<DamagedCopy>,
}

/// One damaged or missing object of a backup.
#[derive(Debug, Clone, Serialize)]
pub struct DamagedCopy {
    pub key: String,
    pub problem: String,
    /// The numbers of the points that cannot be restored because of it.
    pub points: Vec<u64>,
}

/// The keys that have been read, each with what is wrong with it.
type Checked = BTreeMap<String, Option<String>>;

impl Backup {
    /// Reads every byte that these points need, once, and compares it with the checksums in their indexes.
    pub async fn check(&self, points: &[Point], options: &CopyOptions) -> Result<CheckReport, BackupError> {
        let (mut report, mut checked, mut found) = (CheckReport::default(), Checked::new(), Vec::new());
        // The oldest point goes first, since a later one uses no block of a shared object that it does not.
        for point in points {
            let damage = match self.check_point(point, options, &mut checked, &mut report).await {
                Err(BackupError::Damaged { key, why, .. }) => vec![(key, why)],
                damage => damage?,
            };
            found.push((point, damage));
        }
        // A run may have dropped a point meanwhile, and deleted its copies.
        let kept = self.catalog().await?.points;
        let mut damage = BTreeMap::<String, DamagedCopy>::new();
        for (point, found) in found.into_iter().filter(|(point, found)| found.is_empty() || kept.contains(point)) {
            report.points += 1;
            for (key, problem) in found {
                let new = DamagedCopy { key: key.clone(), problem, points: Vec::new() };
                damage.entry(key).or_insert(new).points.push(point.number);
            }
        }
        if report.points == 0 {
            return Err(BackupError::Conflict);
        }
        Ok(CheckReport { damage: damage.into_values().collect(), ..report })
    }

    /// Returns the key of each damaged copy that the point needs, and what is wrong with it.
    async fn check_point(
        &self,
        point: &Point,
        options: &CopyOptions,
        checked: &mut Checked,
        report: &mut CheckReport,
    ) -> Result<Vec<(String, String)>, BackupError> {
        let contents = self.read_point(point).await?;
        let manifest = self.manifest(&contents);
        let mut objects = referenced_objects(&manifest, &contents.state, options).await?;
        let key_of = |object: Object| manifest.store().stored_key(&object.key()).into_owned();
        let keys = Vec::from_iter(objects.iter().map(|referenced| key_of(referenced.object)));
        objects.retain(|referenced| !checked.contains_key(&key_of(referenced.object)));
        options.begin("checking", Some(objects.iter().map(|referenced| referenced.least_bytes()).sum()));
        let copier = Copier::new(manifest.store(), options);
        let mut outcomes = for_each_object(objects.len(), |at| copier.check(&objects[at]));
        while let Some((at, outcome)) = outcomes.next().await {
            let problem = match outcome {
                Err(BackupError::Damaged { why, .. }) => Some(why),
                outcome => {
                    report.checked_bytes += outcome?;
                    None
                }
            };
            report.objects += 1;
            checked.insert(key_of(objects[at].object), problem);
        }
        Ok(keys.into_iter().filter_map(|key| checked[&key].clone().map(|why| (key, why))).collect())
    }
}
