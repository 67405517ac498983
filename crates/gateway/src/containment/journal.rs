//! Saves containment state as sealed lines, one change each, so that a kill costs one small write.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use arrestor_net::seal::KeyRing;

use super::state::{Change, State};
use crate::data_dir::{self, DataDir};

const CONTEXT: &[u8] = b"revocations";
/// How far the file may outgrow twice its compact size before it is written anew.
const SLACK_BYTES: usize = 1 << 20;

pub struct Journal {
    path: PathBuf,
    keys: KeyRing,
    /// `None` until the file is whole: before the first rewrite, and after a failed write.
    file: Option<File>,
    length: usize,
    compact_length: usize,
}

impl Journal {
    pub fn new(data_dir: &DataDir) -> Self {
        Self {
            path: data_dir.revocations(),
            keys: data_dir.keys.clone(),
            file: None,
            length: 0,
            compact_length: 0,
        }
    }

    /// The saved state, and when Flightdeck last confirmed it.
    pub fn read(&self) -> anyhow::Result<(State, SystemTime)> {
        let mut state = State::default();
        let bytes = match std::fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok((state, SystemTime::UNIX_EPOCH));
            }
            bytes => bytes?,
        };
        // A last line without its end was cut off by a crash, and was never confirmed.
        for line in bytes.split_inclusive(|byte| *byte == b'\n').filter_map(|line| line.strip_suffix(b"\n")) {
            state.apply(serde_json::from_slice(&self.keys.open_text(CONTEXT, line)?)?);
        }
        Ok((state, self.path.metadata()?.modified()?))
    }

    fn line(&self, change: &Change) -> io::Result<String> {
        Ok(self.keys.seal_text(CONTEXT, &serde_json::to_vec(change)?) + "\n")
    }

    pub fn append(&mut self, change: &Change) -> io::Result<()> {
        let Some(mut file) = self.file.take() else { return Ok(()) };
        let line = self.line(change)?;
        file.write_all(line.as_bytes())?;
        self.length += line.len();
        self.file = Some(file);
        Ok(())
    }

    pub fn needs_rewrite(&self) -> bool {
        self.file.is_none() || self.length > 2 * self.compact_length + SLACK_BYTES
    }

    pub fn rewrite(&mut self, changes: &[Change]) -> io::Result<()> {
        self.file = None;
        let lines = changes.iter().map(|change| self.line(change)).collect::<io::Result<String>>()?;
        self.file = Some(data_dir::replace(&self.path, lines.as_bytes())?);
        (self.length, self.compact_length) = (lines.len(), lines.len());
        Ok(())
    }

    /// The file's time says when the list was last known to be current.
    pub fn stamp(&self, heard_at: SystemTime) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| file.set_modified(heard_at))
    }

    /// A second handle, so that the wait for the disk can happen outside the journal's lock.
    pub fn handle(&self) -> io::Result<Option<File>> {
        self.file.as_ref().map(File::try_clone).transpose()
    }
}
