//! Reads the clock that a directory's file system uses for modification times, and keeps the clock's baseline there.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, XattrFlags};

use crate::clock::{ClockBaseline, ClockStep, SavedBaseline, StoreClock};

/// The [`StoreClock`] of a directory.
pub(crate) struct DirectoryClock {
    root: File,
    /// Distinguishes a baseline of this boot from one saved before a restart, or by another machine.
    boot_id: String,
}

/// The extended attribute of the store's folder that holds the baseline. It is not an object, so it needs no free
/// space, and a copy of the store does not need it.
const BASELINE_ATTRIBUTE: &str = "user.siltlog.clock";

impl DirectoryClock {
    pub fn open(root: &Path) -> std::io::Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned();
        Ok(Self { root: File::open(root)?, boot_id })
    }
}

impl StoreClock for DirectoryClock {
    fn now_ms(&self) -> Option<i64> {
        // The file system fills in the time, so on a network file system this reads the file server's clock.
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        rustix::fs::futimens(&self.root, &Timestamps { last_access: now, last_modification: now }).ok()?;
        let touched = self.root.metadata().ok()?;
        Some(touched.mtime().saturating_mul(1000) + touched.mtime_nsec() / 1_000_000)
    }

    fn load_baseline(&self) -> Option<SavedBaseline> {
        let mut value = [0; 128];
        let length = rustix::fs::fgetxattr(&self.root, BASELINE_ATTRIBUTE, &mut value).ok()?;
        let mut words = str::from_utf8(&value[..length]).ok()?.split(' ');
        let is_of_this_boot = words.next()? == self.boot_id && !self.boot_id.is_empty();
        let mut number = || words.next()?.parse().ok();
        let (at_ms, offset_ms) = (number()?, number()?);
        let step = number().zip(number()).map(|(offset_ms, seen_at_ms)| ClockStep { offset_ms, seen_at_ms });
        Some(SavedBaseline { baseline: ClockBaseline { offset_ms, step }, at_ms, is_of_this_boot })
    }

    fn save_baseline(&self, ClockBaseline { offset_ms, step }: ClockBaseline, at_ms: i64) {
        let step = step.map(|step| format!(" {} {}", step.offset_ms, step.seen_at_ms)).unwrap_or_default();
        let value = format!("{} {at_ms} {offset_ms}{step}", self.boot_id);
        if let Err(error) = rustix::fs::fsetxattr(&self.root, BASELINE_ATTRIBUTE, value.as_bytes(), XattrFlags::empty())
        {
            tracing::debug!("later processes will not know where the clock stood: {error}");
        }
    }
}
