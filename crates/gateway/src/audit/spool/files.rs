//! Writes the spool's files. All of this blocks, so none of it runs in a task.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use uuid::Uuid;

use super::segment::{Segment, end_marker};
use super::{Spool, StagedLine};

const MAX_SEGMENT_BYTES: u64 = 8 << 20;
/// After a write that took this long, the next is left to the spool's own thread.
const SLOW_WRITE: Duration = Duration::from_millis(1);
/// A buffer that has grown past this in a burst is shrunk again.
const KEPT_BUFFER_BYTES: usize = 256 << 10;

/// The spool's segments, and how far writing and shipping have come.
pub(super) struct Files {
    /// Finished segments, oldest first.
    pub closed: VecDeque<Arc<Segment>>,
    pub closed_bytes: u64,
    /// The segment that new lines go to.
    pub open: Arc<Segment>,
    /// The file of `open`. It is `None` until the file can be made.
    pub file: Option<File>,
    /// The lines that were taken from staging, until the disk has them.
    pub unwritten: Vec<u8>,
    /// Why the last flush failed.
    pub failure: Option<io::ErrorKind>,
    /// How much of the oldest segment Flightdeck has stored.
    pub shipped: u64,
}

impl Files {
    /// Finds what earlier runs left. The run `boot` has no file yet.
    pub fn find(directory: &Path, boot: Uuid) -> io::Result<Self> {
        let closed: VecDeque<_> = Segment::list(directory)?
            .into_iter()
            .map(Arc::new)
            .collect();
        Ok(Self {
            closed_bytes: closed.iter().map(|segment| segment.length()).sum(),
            closed,
            open: Arc::new(Segment::new(directory, boot, 0)),
            file: None,
            unwritten: Vec::new(),
            failure: None,
            shipped: 0,
        })
    }

    /// All segments, oldest first. The last is the open one.
    pub fn segments(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.closed.iter().chain([&self.open])
    }

    pub fn start_next_segment(&mut self, directory: &Path) {
        let next = Arc::new(Segment::new(directory, self.open.boot, self.open.end()));
        self.closed_bytes += self.open.length();
        let finished = std::mem::replace(&mut self.open, next);
        self.closed.push_back(finished);
        self.file = None;
    }

    /// Writes the unwritten lines, and starts a new segment if the open one has grown too long.
    fn write(&mut self, directory: &Path, max_segment_bytes: u64) -> io::Result<()> {
        let is_untested = self.file.is_none() || self.failure.is_some();
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(self.open.open_for_writing()?),
        };

        if !self.unwritten.is_empty() {
            self.open.append(file, &self.unwritten)?;
            self.unwritten.clear();
            self.unwritten.shrink_to(KEPT_BUFFER_BYTES);
        } else if is_untested {
            self.open.try_writing(file)?;
        }

        if self.open.length() > max_segment_bytes {
            self.start_next_segment(directory);
            self.file = Some(self.open.open_for_writing()?);
        }
        Ok(())
    }
}

impl Spool {
    /// Writes all that is staged. What the disk does not take is kept for the next flush.
    pub fn flush(&self) -> io::Result<()> {
        self.flush_files(&mut self.files.lock())
    }

    /// The work of a worker's break. What it leaves unwritten goes to the spool's own thread.
    pub fn flush_if_disk_is_quick(&self) {
        let staging = self.staging.lock();
        let has_lines = staging.written_end < staging.staged_end;
        let is_quick = !staging.is_slow && staging.failure.is_none();
        drop(staging);
        if !has_lines || !is_quick {
            return;
        }
        let Some(mut files) = self.files.try_lock_for(SLOW_WRITE) else {
            // Another thread's write is slow, and may never return to say so.
            self.staging.lock().is_slow = true;
            return;
        };
        // A failure is logged, and reaches those who wait.
        self.flush_files(&mut files).ok();
    }

    pub(super) fn flush_files(&self, files: &mut Files) -> io::Result<()> {
        let flush_number = self.staging.lock().begin_flush(&mut files.unwritten);
        let has_lines = !files.unwritten.is_empty();
        let began_at = Instant::now();
        let written = files.write(&self.directory, MAX_SEGMENT_BYTES.min(self.capacity / 16));
        if let Err(error) = &written
            && files.failure.is_none()
        {
            tracing::error!("cannot write the audit spool, so no new call is admitted: {error}");
        }
        files.failure = written.as_ref().err().map(io::Error::kind);

        let mut staging = self.staging.lock();
        let was_hanging = staging.is_hanging;
        staging.flushes_done = flush_number;
        staging.is_hanging = false;
        if has_lines {
            staging.is_slow = began_at.elapsed() >= SLOW_WRITE;
        }
        staging.failure = written.as_ref().err().map(ToString::to_string);
        staging.written_end = files.open.end();
        staging.stored_bytes = files.closed_bytes + files.open.length();
        drop(staging);
        self.flushed.notify_waiters();
        // Those who gave up on a hanging write have not asked for the next.
        if was_hanging {
            self.wake_writer();
        }
        if has_lines && written.is_ok() {
            self.has_new_lines.notify_one();
        }
        written
    }

    /// Tells the callers' side what shipping has freed.
    pub(super) fn report_size(&self, files: &Files) {
        let mut staging = self.staging.lock();
        staging.stored_bytes = files.closed_bytes + files.open.length();
        staging.shipped_bytes = files.shipped;
    }

    /// Waits until a line that was written is on the disk itself.
    pub(super) fn sync(&self, line: StagedLine) -> io::Result<()> {
        let files = self.files.lock();
        let holds_line = |segment: &&Arc<Segment>| {
            segment.boot == self.boot && segment.start < line.end && line.end <= segment.end()
        };
        // If no segment has it, Flightdeck has stored it already.
        let segment = files.segments().find(holds_line).cloned();
        drop(files);
        match segment {
            Some(segment) => segment.sync(),
            None => Ok(()),
        }
    }

    /// Notes on the disk how much this run has written, so that the next one notices if less is there,
    /// or something else.
    pub fn mark_end(&self) -> io::Result<()> {
        let mut marked_end = self.marked_end.lock();
        let files = self.files.lock();
        let end = files.open.end();
        let segments: Vec<_> = files.segments().cloned().collect();
        drop(files);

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
}
