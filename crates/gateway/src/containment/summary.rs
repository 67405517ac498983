//! A small file that says how far the journal reaches, so that a journal which was cut short is noticed.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::ensure;
use arrestor_net::seal::KeyRing;
use arrestor_rules::Time;
use arrestor_rules::abilities::Abilities;
use arrestor_rules::digest::Digest;
use serde::{Deserialize, Serialize};

use crate::clock::Reading;
use crate::data_dir::{self, DataDir};

const CONTEXT: &[u8] = b"revocations summary";
/// The summary is padded to a fixed size within one disk sector. It can then be overwritten in
/// place, which is atomic and works on a full disk too.
const PADDED_BYTES: usize = 448;

/// One version of the journal's file, and how much of it is on the disk.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Extent {
    /// The digest of the first line. Each rewrite seals that line anew, so this names the version.
    pub first_line: Digest,
    pub length: usize,
}

/// What the journal held when it was last synced to the disk.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub extent: Extent,
    /// The epoch and the version of the list.
    pub reaches: (i64, i64),
    /// When Flightdeck last confirmed the list.
    pub heard_at: Time,
    pub clock: Reading,
    /// A digest of the kinds of stop that the list was fetched with. The list has no entry of any
    /// other kind.
    pub kinds_of_stop: u64,
}

/// A digest of the kinds of stop that this release understands.
pub fn own_kinds_of_stop() -> u64 {
    Digest::of(Abilities::own().kinds_of_stop().join(" ")).short()
}

/// The sealed file that holds the [`Summary`].
pub struct SummaryFile {
    path: PathBuf,
    keys: KeyRing,
    /// The open file. It is `None` until the file has its full size.
    file: Option<File>,
}

impl SummaryFile {
    pub fn new(data_dir: &DataDir) -> Self {
        Self {
            path: data_dir.revocations_summary(),
            keys: data_dir.keys.clone(),
            file: None,
        }
    }

    /// Returns `None` if there is no such file, as in a directory of the first release.
    pub fn read(&self) -> anyhow::Result<Option<Summary>> {
        let sealed = match std::fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            sealed => sealed?,
        };
        ensure!(
            !sealed.is_empty(),
            "the last run could not save all of the list"
        );
        let json = self.keys.open(CONTEXT, &sealed)?;
        Ok(Some(serde_json::from_slice(&json)?))
    }

    /// Saves the summary. Call it only once the journal is on the disk as far as the summary says.
    /// The summary itself may lag behind after a power cut.
    pub fn write(&mut self, summary: &Summary) -> io::Result<()> {
        let padded = format!("{:PADDED_BYTES$}", serde_json::to_string(summary)?);
        let sealed = self.keys.seal(CONTEXT, padded.as_bytes());
        match &self.file {
            Some(file) => file.write_all_at(&sealed, 0)?,
            None => self.file = Some(data_dir::replace(&self.path, &sealed)?),
        }
        Ok(())
    }

    /// Tells the next run that the journal lacks something. Emptying a file needs no free space.
    pub fn void(&mut self) -> io::Result<()> {
        self.file = None;
        File::create(&self.path)?.sync_all()
    }
}
