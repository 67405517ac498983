//! Audit events on their way to Flightdeck. A write survives the process; nothing is ever dropped.
//!
//! Lines are staged, then flushed, so that the calls of a busy moment share one write.

mod checksum;
mod segment;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
pub use segment::Segment;
use segment::end_marker;
use tokio::sync::Notify;
use uuid::Uuid;

use crate::data_dir::remove_if_present;

const MAX_SEGMENT_BYTES: u64 = 8 << 20;
const MAX_BATCH_BYTES: u64 = 1 << 20;
const KEPT_STAGING_BYTES: usize = 256 << 10;

/// The queue of audit lines on the disk. It is a series of files, called segments.
pub struct Spool {
    pub boot: Uuid,
    directory: PathBuf,
    /// The spool's stated size in bytes.
    pub capacity: u64,
    queue: Mutex<Queue>,
    /// The offset that the marker file of this run names, once there is one.
    marked_end: Mutex<Option<u64>>,
    /// This is notified whenever lines have been written.
    pub written: Notify,
}

/// The spool's segments, and how far writing and shipping have come.
struct Queue {
    /// Finished segments, oldest first.
    closed: VecDeque<Arc<Segment>>,
    closed_bytes: u64,
    /// The segment that new lines go to.
    open: Arc<Segment>,
    /// The file of `open`. It is `None` until the file can be made.
    file: Option<File>,
    /// Lines that the next flush writes to `open`.
    staged: Vec<u8>,
    /// Why the last flush failed. No call is admitted until one succeeds.
    failure: Option<io::ErrorKind>,
    /// How much of the oldest segment Flightdeck has stored.
    shipped: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum SpoolError {
    #[error("the audit spool is full")]
    Full,
    #[error("the audit spool cannot be written: {0}")]
    Io(#[from] io::Error),
}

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
    /// Opens the spool for a new run. This works on a full disk too, so that what earlier runs left
    /// can be shipped.
    pub fn open(directory: &Path, capacity: u64) -> io::Result<Self> {
        std::fs::create_dir_all(directory)?;
        let closed: VecDeque<_> = Segment::list(directory)?
            .into_iter()
            .map(Arc::new)
            .collect();
        let closed_bytes = closed.iter().map(|segment| segment.length()).sum();
        let boot = Uuid::now_v7();
        let open = Arc::new(Segment::new(directory, boot, 0));
        let queue = Queue {
            closed,
            closed_bytes,
            open,
            file: None,
            staged: Vec::new(),
            failure: None,
            shipped: 0,
        };
        let spool = Self {
            boot,
            directory: directory.to_owned(),
            capacity,
            queue: Mutex::new(queue),
            marked_end: Mutex::default(),
            written: Notify::new(),
        };
        spool.flush().ok();
        Ok(spool)
    }

    pub fn unshipped_bytes(&self) -> u64 {
        let queue = self.queue.lock();
        queue.bytes() - queue.shipped
    }

    /// Whether a new call can be admitted. The last tenth of the spool is kept for the results of
    /// calls that were already admitted.
    pub fn has_room(&self) -> bool {
        self.queue.lock().has_room(self.capacity)
    }

    /// Whether the disk has refused the last write.
    pub fn is_stuck(&self) -> bool {
        self.queue.lock().failure.is_some()
    }

    /// Stages the line on which a call's admission depends, and returns the segment that will hold it.
    pub fn admit(&self, line: &[u8]) -> Result<Arc<Segment>, SpoolError> {
        let mut queue = self.queue.lock();
        if queue.failure.is_some() {
            self.flush_locked(&mut queue)?;
        }
        if !queue.has_room(self.capacity) {
            return Err(SpoolError::Full);
        }
        queue.staged.extend_from_slice(line);
        Ok(queue.open.clone())
    }

    /// Stages a line about something that has already happened, whatever the spool's size.
    ///
    /// Returns where it ends among the bytes of this run.
    pub fn stage(&self, line: &[u8]) -> u64 {
        let mut queue = self.queue.lock();
        queue.staged.extend_from_slice(line);
        queue.open.end() + queue.staged.len() as u64
    }

    /// Stages a line as `stage` does, and writes it now if the disk takes it.
    pub fn append(&self, line: &[u8]) {
        self.stage(line);
        self.flush().ok();
    }

    /// Writes all that is staged. What the disk does not take stays staged.
    pub fn flush(&self) -> io::Result<()> {
        self.flush_locked(&mut self.queue.lock())
    }

    fn flush_locked(&self, queue: &mut Queue) -> io::Result<()> {
        let written = self.write_staged(queue);
        if let Err(error) = &written
            && queue.failure.is_none()
        {
            tracing::error!("cannot write the audit spool, so no new call is admitted: {error}");
        }
        queue.failure = written.as_ref().err().map(io::Error::kind);
        written
    }

    /// Writes the staged lines, and starts a new segment if the open one has grown too long.
    fn write_staged(&self, queue: &mut Queue) -> io::Result<()> {
        let is_untested = queue.file.is_none() || queue.failure.is_some();
        let file = match &mut queue.file {
            Some(file) => file,
            none => none.insert(queue.open.open_for_writing()?),
        };

        if !queue.staged.is_empty() {
            queue.open.append(file, &queue.staged)?;
            queue.staged.clear();
            queue.staged.shrink_to(KEPT_STAGING_BYTES);
            self.written.notify_one();
        } else if is_untested {
            queue.open.try_writing(file)?;
        }

        let max_length = MAX_SEGMENT_BYTES.min(self.capacity / 16);
        if queue.open.length() > max_length {
            self.start_next_segment(queue);
            queue.file = Some(queue.open.open_for_writing()?);
        }
        Ok(())
    }

    fn start_next_segment(&self, queue: &mut Queue) {
        let next = Arc::new(Segment::new(&self.directory, self.boot, queue.open.end()));
        queue.closed_bytes += queue.open.length();
        let finished = std::mem::replace(&mut queue.open, next);
        queue.closed.push_back(finished);
        queue.file = None;
    }

    /// Waits until a line that was flushed is on the disk itself. `named` is what `admit` returned for it.
    pub fn sync(&self, named: &Segment) -> io::Result<()> {
        let queue = self.queue.lock();
        // After a full disk, the line may have gone to a later segment.
        let may_hold_it = |segment: &&Arc<Segment>| {
            segment.boot == named.boot && segment.start >= named.start && segment.length() > 0
        };
        let segments: Vec<_> = queue.segments().filter(may_hold_it).cloned().collect();
        drop(queue);

        for segment in &segments {
            segment.sync()?;
        }
        Ok(())
    }

    /// Notes on the disk how much this run has written, so that the next one notices if less is there,
    /// or something else.
    pub fn mark_end(&self) -> io::Result<()> {
        let mut marked_end = self.marked_end.lock();
        let queue = self.queue.lock();
        let end = queue.open.end();
        let segments: Vec<_> = queue.segments().cloned().collect();
        drop(queue);

        let marker = |end| end_marker(&self.directory, self.boot, end);
        match marked_end.take() {
            None if end == 0 => return Ok(()),
            None => {
                File::create(marker(end))?;
            }
            Some(marked) if marked == end => {}
            Some(marked) => std::fs::rename(marker(marked), marker(end))?,
        }
        *marked_end = Some(end);

        for segment in &segments {
            segment.save_sum()?;
        }
        Ok(())
    }

    /// The oldest lines that Flightdeck has not stored. `ending` says that this run writes no more.
    pub fn next_batch(&self, ending: bool) -> io::Result<Option<Batch>> {
        let mut queue = self.queue.lock();
        // Shipping frees the space that a stuck spool waits for, so it goes on either way.
        let is_flushed = self.flush_locked(&mut queue).is_ok();
        let ending = is_flushed && ending;
        // Only a closed segment is deleted once it is shipped, and the open one may be what fills the disk.
        let is_disk_full = matches!(queue.failure, Some(StorageFull | QuotaExceeded));
        if is_disk_full && queue.open.length() > 0 {
            self.start_next_segment(&mut queue);
        }

        let segment = queue.closed.front().unwrap_or(&queue.open).clone();
        let is_closed = ending || !queue.closed.is_empty();
        let next_boot = queue.segments().nth(1).map(|next| next.boot);
        let from = queue.shipped;
        let length = segment.length();
        drop(queue);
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
            self.queue.lock().file = None;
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
        let mut queue = self.queue.lock();
        queue.shipped = batch.end_in_segment;
        if !batch.ends_segment {
            return Ok(());
        }
        let Some(done) = queue.closed.pop_front() else {
            // This run is over, and all of it is stored.
            let last = queue.open.clone();
            drop(queue);
            if let Some(end) = self.marked_end.lock().take() {
                remove_if_present(&end_marker(&self.directory, self.boot, end))?;
            }
            return last.delete();
        };
        queue.closed_bytes -= done.length();
        queue.shipped = 0;
        drop(queue);
        done.delete()
    }
}

impl Queue {
    /// All segments, oldest first. The last is the open one.
    fn segments(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.closed.iter().chain([&self.open])
    }

    /// The size of all segments and of the staged lines.
    fn bytes(&self) -> u64 {
        self.closed_bytes + self.open.length() + self.staged.len() as u64
    }

    fn has_room(&self, capacity: u64) -> bool {
        self.failure.is_none() && self.bytes() < capacity / 10 * 9
    }
}
