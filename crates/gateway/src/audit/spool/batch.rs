//! Reads the spool in batches for shipping, and frees what has been shipped.

use std::io;
use std::io::ErrorKind::{QuotaExceeded, StorageFull};

use bytes::Bytes;
use uuid::Uuid;

use super::Spool;
use super::segment::end_marker;
use crate::data_dir::remove_if_present;

const MAX_BATCH_BYTES: u64 = 1 << 20;

/// The next lines to ship, all from one segment.
pub struct Batch {
    pub boot: Uuid,
    /// Where the lines start among the bytes of their run.
    pub offset: u64,
    pub lines: Bytes,
    /// Whether it ends a run that is over.
    pub last: bool,
    pub more_waiting: bool,
    /// The size of the file that it ends, if that has changed on the disk.
    pub changed_bytes: Option<u64>,
    /// How far into its segment it reaches.
    end_in_segment: u64,
    ends_segment: bool,
}

impl Spool {
    /// The oldest lines that Flightdeck has not stored. `ending` says that this run writes no more.
    pub fn next_batch(&self, ending: bool) -> io::Result<Option<Batch>> {
        let mut files = self.files.lock();
        // Shipping frees the space that a stuck spool waits for, so it goes on either way.
        let is_flushed = self.flush_files(&mut files).is_ok();
        let ending = is_flushed && ending;
        // Only a closed segment is deleted once it is shipped, and the open one may be what fills the disk.
        let is_disk_full = matches!(files.failure, Some(StorageFull | QuotaExceeded));
        if is_disk_full && files.open.length() > 0 {
            files.start_next_segment(&self.directory);
        }

        let segment = files.closed.front().unwrap_or(&files.open).clone();
        let is_closed = ending || !files.closed.is_empty();
        let next_boot = files.segments().nth(1).map(|next| next.boot);
        let from = files.shipped;
        let length = segment.length();
        drop(files);
        if from == length && !is_closed {
            return Ok(None);
        }

        let wanted = (length - from).min(MAX_BATCH_BYTES);
        let mut lines = segment.read(from, wanted)?;
        let is_damaged = (lines.len() as u64) < wanted;
        if is_damaged {
            tracing::error!(
                "{} was cut short or deleted, so the audit will show a gap",
                segment.path.display()
            );
            // The handle may be that of a file which no longer has a name.
            self.files.lock().file = None;
        }

        let reaches_end = is_damaged || from + wanted == length;
        // Half a line at the end is left out. Flightdeck sees from the next offset that it is missing.
        let kept_length = match memchr::memrchr(b'\n', &lines) {
            Some(last_newline) => last_newline + 1,
            None if reaches_end => 0,
            None => lines.len(),
        };
        lines.truncate(kept_length);

        let ends_segment = is_closed && reaches_end;
        let has_changed = ends_segment && wanted > 0 && segment.has_changed()?;
        Ok(Some(Batch {
            changed_bytes: has_changed.then_some(length),
            boot: segment.boot,
            offset: segment.start + from,
            end_in_segment: if reaches_end {
                length
            } else {
                from + lines.len() as u64
            },
            lines: lines.into(),
            last: ends_segment && next_boot != Some(segment.boot),
            more_waiting: next_boot.is_some() || !reaches_end,
            ends_segment,
        }))
    }

    /// Records that Flightdeck has stored the batch, and deletes its segment if the batch ended it.
    pub fn acknowledge(&self, batch: &Batch) -> io::Result<()> {
        let mut files = self.files.lock();
        files.shipped = batch.end_in_segment;
        if !batch.ends_segment {
            self.report_size(&files);
            return Ok(());
        }
        let Some(done) = files.closed.pop_front() else {
            // This run is over, and all of it is stored.
            let last = files.open.clone();
            self.report_size(&files);
            drop(files);
            if let Some(end) = self.marked_end.lock().take() {
                remove_if_present(&end_marker(&self.directory, self.boot, end))?;
            }
            return last.delete();
        };
        files.closed_bytes -= done.length();
        files.shipped = 0;
        self.report_size(&files);
        drop(files);
        done.delete()
    }
}
