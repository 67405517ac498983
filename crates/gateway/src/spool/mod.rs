//! Audit events on their way to Flightdeck. A write survives the process; nothing is ever dropped.
//!
//! Lines are staged, then flushed, so that the calls of a busy moment share one write.

mod segment;

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
pub use segment::Segment;
use tokio::sync::Notify;
use uuid::Uuid;

const MAX_SEGMENT_BYTES: u64 = 8 << 20;
const MAX_BATCH_BYTES: u64 = 1 << 20;
const KEPT_STAGING_BYTES: usize = 256 << 10;

pub struct Spool {
    pub boot: Uuid,
    directory: PathBuf,
    pub capacity: u64,
    queue: Mutex<Queue>,
    pub written: Notify,
}

struct Queue {
    /// Finished segments, oldest first.
    closed: VecDeque<Arc<Segment>>,
    closed_bytes: u64,
    open: Arc<Segment>,
    file: File,
    /// Lines that the next flush writes to `open`.
    staged: Vec<u8>,
    /// The last flush failed. No call is admitted until one succeeds.
    is_stuck: bool,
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

/// The next stretch to ship.
pub struct Batch {
    pub boot: Uuid,
    pub offset: u64,
    pub lines: Bytes,
    /// Whether it ends a run that is over.
    pub last: bool,
    pub more_waiting: bool,
    ends_segment: bool,
}

impl Spool {
    pub fn open(directory: &Path, capacity: u64) -> io::Result<Self> {
        std::fs::create_dir_all(directory)?;
        let closed: VecDeque<_> = Segment::list(directory)?.into_iter().map(Arc::new).collect();
        let closed_bytes = closed.iter().map(|segment| segment.length()).sum();
        let boot = Uuid::now_v7();
        let (open, file) = Segment::create(directory, boot, 0)?;
        let (open, staged) = (Arc::new(open), Vec::new());
        let queue = Queue { closed, closed_bytes, open, file, staged, is_stuck: false, shipped: 0 };
        Ok(Self {
            boot,
            directory: directory.to_owned(),
            capacity,
            queue: Mutex::new(queue),
            written: Notify::new(),
        })
    }

    pub fn unshipped_bytes(&self) -> u64 {
        let queue = self.queue.lock();
        queue.bytes() - queue.shipped
    }

    /// The last tenth is kept for the results of calls that were already admitted.
    pub fn has_room(&self) -> bool {
        self.queue.lock().has_room(self.capacity)
    }

    /// Stages the line on which a call's admission depends, and returns the segment that will hold it.
    pub fn admit(&self, line: &[u8]) -> Result<Arc<Segment>, SpoolError> {
        let mut queue = self.queue.lock();
        if queue.is_stuck {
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
        queue.open.start + queue.open.length() + queue.staged.len() as u64
    }

    /// As `stage`, and writes it now if the disk lets it.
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
            && !queue.is_stuck
        {
            tracing::error!("cannot write the audit spool, so no new call is admitted: {error}");
        }
        queue.is_stuck = written.is_err();
        written
    }

    fn write_staged(&self, queue: &mut Queue) -> io::Result<()> {
        if !queue.staged.is_empty() {
            queue.open.append(&queue.file, &queue.staged)?;
            queue.staged.clear();
            queue.staged.shrink_to(KEPT_STAGING_BYTES);
            self.written.notify_one();
        }
        // Only with nothing staged, so that each line goes to the segment that `admit` named.
        let length = queue.open.length();
        if length > MAX_SEGMENT_BYTES.min(self.capacity / 16) {
            let (next, file) = Segment::create(&self.directory, self.boot, queue.open.start + length)?;
            queue.closed.push_back(std::mem::replace(&mut queue.open, Arc::new(next)));
            queue.closed_bytes += length;
            queue.file = file;
        }
        Ok(())
    }

    /// The oldest lines that Flightdeck has not stored. `ending` says that this run writes no more.
    pub fn next_batch(&self, ending: bool) -> io::Result<Option<Batch>> {
        let mut queue = self.queue.lock();
        // Shipping frees the space that a stuck spool waits for, so it goes on either way.
        let ending = self.flush_locked(&mut queue).is_ok() && ending;
        let segment = queue.closed.front().unwrap_or(&queue.open).clone();
        let is_closed = ending || !queue.closed.is_empty();
        let successor =
            queue.closed.get(1).or(queue.closed.front().map(|_| &queue.open)).map(|next| next.boot);
        let (from, length) = (queue.shipped, segment.length());
        drop(queue);
        if from == length && !is_closed {
            return Ok(None);
        }
        let mut lines = segment.read(from, MAX_BATCH_BYTES)?;
        let reaches_end = from + lines.len() as u64 >= length;
        // At the end, half a line is a write that a crash cut short; its call was never sent.
        let uncut = if reaches_end { 0 } else { lines.len() };
        lines.truncate(memchr::memrchr(b'\n', &lines).map_or(uncut, |end| end + 1));
        let ends_segment = is_closed && reaches_end;
        Ok(Some(Batch {
            boot: segment.boot,
            offset: segment.start + from,
            lines: lines.into(),
            last: ends_segment && successor != Some(segment.boot),
            more_waiting: successor.is_some() || !reaches_end,
            ends_segment,
        }))
    }

    pub fn acknowledge(&self, batch: &Batch) -> io::Result<()> {
        let mut queue = self.queue.lock();
        if !batch.ends_segment {
            queue.shipped += batch.lines.len() as u64;
            return Ok(());
        }
        let done = match queue.closed.pop_front() {
            Some(done) => {
                queue.closed_bytes -= done.length();
                queue.shipped = 0;
                done
            }
            None => {
                queue.shipped = queue.open.length();
                queue.open.clone()
            }
        };
        drop(queue);
        std::fs::remove_file(&done.path)
    }
}

impl Queue {
    fn bytes(&self) -> u64 {
        self.closed_bytes + self.open.length() + self.staged.len() as u64
    }

    fn has_room(&self, capacity: u64) -> bool {
        !self.is_stuck && self.bytes() < capacity / 10 * 9
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// Ships everything, and returns the lines and how many runs were reported as over.
    fn drain(spool: &Spool) -> (Vec<u8>, usize) {
        let (mut lines, mut ended) = (Vec::new(), 0);
        while let Some(batch) = spool.next_batch(false).unwrap() {
            lines.extend_from_slice(&batch.lines);
            ended += usize::from(batch.last);
            spool.acknowledge(&batch).unwrap();
        }
        (lines, ended)
    }

    #[test]
    fn at_nine_tenths_only_results_are_taken_until_it_is_shipped() {
        let directory = tempfile::tempdir().unwrap();
        let spool = Spool::open(directory.path(), 1000).unwrap();
        assert_eq!(std::iter::from_fn(|| spool.admit(b"123456789\n").ok()).count(), 90);
        spool.append(b"result\n");
        assert_eq!(drain(&spool), ([b"123456789\n".repeat(90), b"result\n".to_vec()].concat(), 0));
        assert!(spool.admit(b"again\n").is_ok());
    }

    #[test]
    fn a_line_lands_in_the_segment_that_was_named_whoever_flushes_it() {
        let directory = tempfile::tempdir().unwrap();
        let spool = Spool::open(directory.path(), 1000).unwrap();
        for number in 0..20 {
            let intent = format!("intent {number:02}\n");
            let segment = spool.admit(intent.as_bytes()).unwrap();
            spool.append(b"another call's result\n");
            assert!(std::fs::read_to_string(&segment.path).unwrap().contains(&intent));
        }
        assert!(directory.path().read_dir().unwrap().count() > 5);
    }

    #[test]
    fn what_the_disk_refuses_is_kept_and_stops_admission_until_it_is_written() {
        let directory = tempfile::tempdir().unwrap();
        let spool = Spool::open(directory.path(), 1000).unwrap();
        let read_only = File::open(&spool.admit(b"intent\n").unwrap().path).unwrap();
        let writable = std::mem::replace(&mut spool.queue.lock().file, read_only);
        assert!(spool.flush().is_err());
        spool.append(b"not sent\n");
        assert!(matches!(spool.admit(b"refused\n"), Err(SpoolError::Io(_))));

        spool.queue.lock().file = writable;
        spool.admit(b"again\n").unwrap();
        assert_eq!(drain(&spool).0, b"intent\nnot sent\nagain\n");
    }

    #[test]
    fn a_crashed_run_is_shipped_without_its_torn_line_and_reported_as_over() {
        let directory = tempfile::tempdir().unwrap();
        let crashed = Spool::open(directory.path(), 160).unwrap();
        crashed.append(b"first event\n");
        let segment = crashed.admit(b"second\n").unwrap();
        crashed.flush().unwrap();
        File::options().append(true).open(&segment.path).unwrap().write_all(b"third ev").unwrap();

        let spool = Spool::open(directory.path(), 160).unwrap();
        spool.append(b"new run\n");
        assert_eq!(drain(&spool), (b"first event\nsecond\nnew run\n".to_vec(), 1));
        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    }
}
