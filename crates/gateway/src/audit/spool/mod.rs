//! Audit events on their way to Flightdeck. A write survives the process; nothing is ever dropped.
//!
//! Calls stage their lines in memory, so that the calls of a busy moment share one write. Their
//! worker writes the lines in a break. While the disk is slow, a thread of the spool's own does.

mod batch;
mod checksum;
mod files;
mod segment;
#[cfg(test)]
mod tests;
mod writer;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use files::Files;
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use uuid::Uuid;
use writer::DISK_TIMEOUT;
pub use writer::run_writer;

use crate::worker;

/// The queue of audit lines on the disk. It is a series of files, called segments.
pub struct Spool {
    /// Names this run of the gateway.
    pub boot: Uuid,
    directory: PathBuf,
    /// The spool's stated size in bytes.
    pub capacity: u64,
    /// This lock is held while the disk works. It is taken before `staging`.
    files: Mutex<Files>,
    staging: Mutex<Staging>,
    /// Wakes the writer's thread.
    flush_wanted: Condvar,
    /// Wakes those who wait for a line, after each flush.
    flushed: Notify,
    /// Wakes the task that ships.
    pub has_new_lines: Notify,
    /// Whether Flightdeck can store captured content, as far as the last poll has said.
    pub takes_content: AtomicBool,
    /// The offset that the marker file of this run names, once there is one.
    marked_end: Mutex<Option<u64>>,
}

/// The callers' side of the spool. Offsets count the bytes of this run.
#[derive(Default)]
struct Staging {
    /// The lines that the next flush takes.
    lines: Vec<u8>,
    staged_end: u64,
    written_end: u64,
    /// The size of all segments, and how much of that Flightdeck has.
    stored_bytes: u64,
    shipped_bytes: u64,
    /// Why the last flush failed. No call is admitted until one succeeds.
    failure: Option<String>,
    /// Whether the flush that is running has taken too long to wait for.
    is_hanging: bool,
    /// Whether the last flush took too long for a worker's break.
    is_slow: bool,
    flushes_begun: u64,
    flushes_done: u64,
    is_flush_wanted: bool,
    is_writer_stopping: bool,
}

/// Where a line ends among the bytes of this run.
#[derive(Clone, Copy)]
pub struct StagedLine {
    pub end: u64,
    /// The number of the flush that is the first to try it.
    flush_number: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum SpoolError {
    #[error("the audit spool is full")]
    Full,
    #[error("the audit spool cannot be written: {0}")]
    Io(String),
}

impl Spool {
    /// Opens the spool for a new run. This works on a full disk too, so that what earlier runs left
    /// can be shipped.
    pub fn open(directory: &Path, capacity: u64) -> io::Result<Self> {
        std::fs::create_dir_all(directory)?;
        let boot = Uuid::now_v7();
        let spool = Self {
            boot,
            directory: directory.to_owned(),
            capacity,
            files: Mutex::new(Files::find(directory, boot)?),
            staging: Mutex::default(),
            flush_wanted: Condvar::new(),
            flushed: Notify::new(),
            has_new_lines: Notify::new(),
            takes_content: true.into(),
            marked_end: Mutex::default(),
        };
        spool.flush().ok();
        Ok(spool)
    }

    pub fn unshipped_bytes(&self) -> u64 {
        let staging = self.staging.lock();
        staging.bytes() - staging.shipped_bytes
    }

    /// Whether a new call can be admitted.
    pub fn has_room(&self) -> bool {
        self.staging.lock().check_room(self.capacity).is_ok()
    }

    pub fn is_half_empty(&self) -> bool {
        self.staging.lock().bytes() < self.capacity / 2
    }

    /// Whether the disk has refused the last write.
    pub fn is_stuck(&self) -> bool {
        self.staging.lock().failure.is_some()
    }

    /// Stages the line on which a call's admission depends.
    pub fn admit(&self, line: &[u8]) -> Result<StagedLine, SpoolError> {
        let mut staging = self.staging.lock();
        staging.check_room(self.capacity)?;
        Ok(staging.add(line))
    }

    /// Stages a line about something that has already happened, whatever the spool's size.
    pub fn stage(&self, line: &[u8]) -> StagedLine {
        self.staging.lock().add(line)
    }

    /// As `stage`, for a line that nobody will wait for.
    pub fn append(&self, line: &[u8]) {
        self.stage(line);
        self.wake_writer();
    }

    pub fn wake_writer(&self) {
        self.staging.lock().is_flush_wanted = true;
        self.flush_wanted.notify_one();
    }

    /// Waits until the line would survive a crash of this process, or the disk has refused it.
    pub async fn written(&self, line: StagedLine) -> Result<(), SpoolError> {
        // The other calls that are ready get a turn first, so that their lines share the write.
        worker::give_a_break().await;
        loop {
            let flushed = self.flushed.notified();
            if let Some(outcome) = self.outcome_or_ask(line) {
                return outcome;
            }
            flushed.await;
        }
    }

    /// What became of the line, if it has been tried. Otherwise makes sure that it will be.
    fn outcome_or_ask(&self, line: StagedLine) -> Option<Result<(), SpoolError>> {
        let mut staging = self.staging.lock();
        if staging.flushes_done >= line.flush_number || staging.is_hanging {
            return Some(match &staging.failure {
                Some(failure) if staging.written_end < line.end => {
                    Err(SpoolError::Io(failure.clone()))
                }
                _ => Ok(()),
            });
        }
        if staging.flushes_begun < line.flush_number && !staging.is_flush_wanted {
            staging.is_flush_wanted = true;
            drop(staging);
            self.flush_wanted.notify_one();
        }
        None
    }

    /// Waits until a line that is written would survive a power cut too.
    pub async fn synced(self: &Arc<Self>, line: StagedLine) -> Result<(), SpoolError> {
        let spool = self.clone();
        let Ok(synced) = timeout(DISK_TIMEOUT, spawn_blocking(move || spool.sync(line))).await
        else {
            return Err(SpoolError::Io(format!(
                "the disk has not synced it in {DISK_TIMEOUT:?}"
            )));
        };
        synced
            .map_err(io::Error::from)
            .flatten()
            .map_err(|error| SpoolError::Io(error.to_string()))
    }

    /// Waits until all that is staged has been tried, if anything is, or if the spool is stuck.
    pub async fn catch_up(&self) {
        let next_flush = {
            let mut staging = self.staging.lock();
            if staging.written_end == staging.staged_end && staging.failure.is_none() {
                return;
            }
            staging.add(&[])
        };
        self.written(next_flush).await.ok();
    }
}

impl Staging {
    fn add(&mut self, line: &[u8]) -> StagedLine {
        self.lines.extend_from_slice(line);
        self.staged_end += line.len() as u64;
        StagedLine {
            end: self.staged_end,
            flush_number: self.flushes_begun + 1,
        }
    }

    /// Moves the staged lines to the end of `unwritten`, and returns the number of this flush.
    fn begin_flush(&mut self, unwritten: &mut Vec<u8>) -> u64 {
        if unwritten.is_empty() {
            std::mem::swap(unwritten, &mut self.lines);
        } else {
            unwritten.append(&mut self.lines);
        }
        self.is_flush_wanted = false;
        self.flushes_begun += 1;
        self.flushes_begun
    }

    /// The size of all segments, and of the lines that are not in one yet.
    fn bytes(&self) -> u64 {
        self.stored_bytes + (self.staged_end - self.written_end)
    }

    /// The last tenth of the spool is kept for the results of calls that were already admitted.
    fn check_room(&self, capacity: u64) -> Result<(), SpoolError> {
        if let Some(failure) = &self.failure {
            return Err(SpoolError::Io(failure.clone()));
        }
        if self.bytes() >= capacity / 10 * 9 {
            return Err(SpoolError::Full);
        }
        Ok(())
    }
}
