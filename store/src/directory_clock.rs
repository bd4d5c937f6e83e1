//! A directory's clock, which is the one that its file system dates files by.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, XattrFlags};

use crate::clock::{Baseline, ClockStep, SavedBaseline, StoreClock};

pub(crate) struct DirectoryClock {
    root: File,
    /// Tells a baseline from before a restart of the machine, or from another machine.
    boot_id: String,
}

/// An extended attribute of the store's folder. It is no object, so it needs no free space and no copy of the store needs it.
const BASELINE_ATTRIBUTE: &str = "user.siltlog.clock";

impl DirectoryClock {
    pub fn open(root: &Path) -> std::io::Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned();
        Ok(Self { root: File::open(root)?, boot_id })
    }
}

impl StoreClock for DirectoryClock {
    fn now_ms(&self) -> Option<i64> {
        // The file system fills the time in, and so over a network it is the server's.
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
        Some(SavedBaseline { baseline: Baseline { offset_ms, step }, at_ms, is_of_this_boot })
    }

    fn save_baseline(&self, Baseline { offset_ms, step }: Baseline, at_ms: i64) {
        let step = step.map(|step| format!(" {} {}", step.offset_ms, step.seen_at_ms)).unwrap_or_default();
        let value = format!("{} {at_ms} {offset_ms}{step}", self.boot_id);
        if let Err(error) = rustix::fs::fsetxattr(&self.root, BASELINE_ATTRIBUTE, value.as_bytes(), XattrFlags::empty())
        {
            tracing::debug!("later processes will not know where the clock stood: {error}");
        }
    }
}
