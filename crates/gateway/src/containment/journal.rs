//! Saves containment state as sealed lines, one change each, so that a kill costs one small write.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use arrestor_net::seal::KeyRing;
use arrestor_rules::Time;
use arrestor_rules::digest::Digest;
use chrono::TimeDelta;

use super::state::{Change, State};
use super::summary::{Extent, Summary, SummaryFile, own_kinds_of_stop};
use crate::clock::Reading;
use crate::data_dir::{self, DataDir};

const CONTEXT: &[u8] = b"revocations";
/// How far the file may outgrow twice its compact size before it is written anew.
const SLACK_BYTES: usize = 1 << 20;
/// The first release went by its machine's clock, which may have been fast by this much.
const FIRST_RELEASE_SKEW: TimeDelta = TimeDelta::hours(1);

/// The file of changes to the containment state, together with its summary file.
pub struct Journal {
    path: PathBuf,
    keys: KeyRing,
    /// The open file. It is `None` while the file lacks changes: before the first rewrite, and
    /// after a failed write.
    file: Option<File>,
    extent: Extent,
    /// The file's length just after the last rewrite.
    compact_length: usize,
    /// How much of the file is known to be on the disk.
    synced_length: usize,
    summary: SummaryFile,
}

/// The state that the last run left on the disk.
#[derive(Default)]
pub struct Saved {
    pub state: State,
    /// When Flightdeck last confirmed the list.
    pub heard_at: Time,
    pub clock: Reading,
}

impl Journal {
    pub fn new(data_dir: &DataDir) -> Self {
        Self {
            path: data_dir.revocations(),
            keys: data_dir.keys.clone(),
            file: None,
            extent: Extent::default(),
            compact_length: 0,
            synced_length: 0,
            summary: SummaryFile::new(data_dir),
        }
    }

    /// Reads what the last run saved. A damaged journal still gives what can be read of it, but
    /// never as a complete list.
    pub fn read(&self) -> Saved {
        let mut saved = Saved::default();
        if let Err(damage) = self.read_into(&mut saved) {
            tracing::warn!(
                "the saved revocation list is unusable, so nothing is served until it has come from \
                 Flightdeck: {}: {damage:#}",
                self.path.display()
            );
            saved.state.complete = false;
        }
        saved
    }

    /// Fills `saved` as far as possible, and fails if the journal is damaged.
    fn read_into(&self, saved: &mut Saved) -> anyhow::Result<()> {
        let summary = self.summary.read().context("its summary cannot be read");
        let has_no_summary = matches!(summary, Ok(None));
        let bytes = match std::fs::read(&self.path) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == io::ErrorKind::NotFound && has_no_summary => {
                return Ok(());
            }
            Err(error) => return Err(error.into()),
        };

        let replayed = self.replay(&bytes, &mut saved.state);
        let Some(summary) = summary? else {
            // The first release saved the time of the last confirmation as the file's modified time.
            saved.heard_at = self.path.metadata()?.modified()?.into();
            saved.clock.reached = saved.heard_at - FIRST_RELEASE_SKEW;
            return replayed.and(check_ending(&bytes));
        };
        saved.heard_at = summary.heard_at;
        saved.clock = summary.clock;
        replayed?;

        let replayed_version = saved
            .state
            .position
            .map(|position| (position.epoch, position.version));
        ensure!(
            replayed_version >= Some(summary.reaches),
            "it ends before the list's last version"
        );

        if summary.kinds_of_stop != own_kinds_of_stop()
            && let Some(position) = &mut saved.state.position
        {
            // The release that saved the list was sent other entries, so the list is fetched again
            // from its start, on top of this copy.
            position.version = 0;
            position.stamp = None;
        }

        if first_line_digest(&bytes) != summary.extent.first_line {
            // Without a summary of this very file, a crash cannot be told from damage.
            return check_ending(&bytes);
        }
        // Half a line beyond this length was cut off by a crash, and was never confirmed.
        check_ending(bytes.get(..summary.extent.length).unwrap_or_default())
    }

    /// Applies the whole lines. After a damaged one, the list has a hole, so only auto-kills are taken.
    fn replay(&self, bytes: &[u8], state: &mut State) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        let whole_lines = bytes
            .split_inclusive(|byte| *byte == b'\n')
            .filter_map(|line| line.strip_suffix(b"\n"));
        for line in whole_lines {
            match self.open_line(line) {
                Ok(change) => {
                    if outcome.is_ok()
                        || matches!(change, Change::AutoKill(_) | Change::AutoPause(_))
                    {
                        state.apply(change);
                    }
                }
                Err(damage) => {
                    if outcome.is_ok() {
                        outcome = Err(damage);
                    }
                }
            }
        }
        outcome
    }

    fn open_line(&self, line: &[u8]) -> anyhow::Result<Change> {
        let json = self.keys.open_text(CONTEXT, line)?;
        Ok(serde_json::from_slice(&json)?)
    }

    fn seal_line(&self, change: &Change) -> io::Result<String> {
        let json = serde_json::to_vec(change)?;
        Ok(self.keys.seal_text(CONTEXT, &json) + "\n")
    }

    /// Adds a change to the file. If it cannot be written, the next rewrite includes it, and until
    /// then a restart will not trust the file.
    pub fn append(&mut self, change: &Change) -> io::Result<()> {
        let written = self.write_line(change);
        if self.file.is_none() && !matches!(change, Change::Enforced(..)) {
            self.summary.void()?;
        }
        written
    }

    fn write_line(&mut self, change: &Change) -> io::Result<()> {
        let Some(mut file) = self.file.take() else {
            return Ok(());
        };
        let line = self.seal_line(change)?;
        file.write_all(line.as_bytes())?;
        self.extent.length += line.len();
        self.file = Some(file);
        Ok(())
    }

    pub fn needs_rewrite(&self) -> bool {
        self.file.is_none() || self.extent.length > 2 * self.compact_length + SLACK_BYTES
    }

    /// Replaces the file with one that holds only these changes.
    pub fn rewrite(&mut self, changes: &[Change]) -> io::Result<()> {
        self.file = None;
        let lines = changes
            .iter()
            .map(|change| self.seal_line(change))
            .collect::<io::Result<String>>()?;
        self.file = Some(data_dir::replace(&self.path, lines.as_bytes())?);
        self.extent = Extent {
            first_line: first_line_digest(lines.as_bytes()),
            length: lines.len(),
        };
        self.compact_length = lines.len();
        self.synced_length = lines.len();
        Ok(())
    }

    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Returns a second handle to the file if there is something to sync, so that the caller can
    /// wait for the disk outside the journal's lock.
    pub fn unsynced_file(&self) -> io::Result<Option<File>> {
        match &self.file {
            Some(file) if self.synced_length < self.extent.length => file.try_clone().map(Some),
            _ => Ok(None),
        }
    }

    /// Records that the journal is on the disk as far as the summary says, unless a write has failed since.
    pub fn summarise(&mut self, summary: &Summary) -> io::Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        self.synced_length = summary.extent.length;
        // The first release looks for that time here, should this gateway be rolled back.
        file.set_modified(summary.heard_at.into())?;
        self.summary.write(summary)
    }
}

fn first_line_digest(bytes: &[u8]) -> Digest {
    let mut lines = bytes.split(|byte| *byte == b'\n');
    Digest::of(lines.next().unwrap_or_default())
}

/// Fails unless the bytes end with a whole line.
fn check_ending(bytes: &[u8]) -> anyhow::Result<()> {
    if !bytes.ends_with(b"\n") {
        bail!("it was cut short");
    }
    Ok(())
}
