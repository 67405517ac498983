//! One file of the spool: JSON lines, named after the run that wrote it and its offset in that run.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use uuid::Uuid;

use super::checksum::{SavedSum, Sum};
use crate::data_dir::remove_if_present;

const SUFFIX: &str = ".v1.jsonl";
/// The suffix of an end marker: an empty file whose name says how much the run has written at least.
const END_SUFFIX: &str = ".v1.end";

/// The path of the marker which says that a run has written `end` bytes.
pub fn end_marker(directory: &Path, boot: Uuid, end: u64) -> PathBuf {
    directory.join(format!("{boot}_{end:020}{END_SUFFIX}"))
}

/// Reads the run and the offset from the name of a segment or of an end marker.
fn parse_file_name(name: &str) -> Option<(Uuid, u64)> {
    let stem = name
        .strip_suffix(SUFFIX)
        .or(name.strip_suffix(END_SUFFIX))?;
    let (boot, start) = stem.split_once('_')?;
    Some((boot.parse().ok()?, start.parse().ok()?))
}

/// One file of the spool.
pub struct Segment {
    /// The id of the run that wrote it.
    pub boot: Uuid,
    /// Where it starts among the bytes of its run.
    pub start: u64,
    pub path: PathBuf,
    length: AtomicU64,
    /// Whether the file's directory entry has been synced to the disk.
    name_is_durable: AtomicBool,
    /// The checksum of all that this run has written to the file, or the one that an earlier run saved.
    sum: Mutex<Sum>,
    saved_sum: Mutex<SavedSum>,
}

impl Segment {
    fn at(path: PathBuf, boot: Uuid, start: u64, length: u64) -> Self {
        Self {
            boot,
            start,
            path,
            length: length.into(),
            name_is_durable: false.into(),
            sum: Mutex::default(),
            saved_sum: Mutex::default(),
        }
    }

    /// Names an empty segment. Its file is made by `open_for_writing`.
    pub fn new(directory: &Path, boot: Uuid, start: u64) -> Self {
        let path = directory.join(format!("{boot}_{start:020}{SUFFIX}"));
        Self::at(path, boot, start, 0)
    }

    pub fn open_for_writing(&self) -> io::Result<File> {
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&self.path)
    }

    /// Lists the segments that earlier runs left, oldest first.
    ///
    /// Each run ends in an empty segment at the furthest offset that it is known to have reached. If files
    /// were cut short or deleted, Flightdeck sees from that offset that bytes are missing, and records a gap.
    pub fn list(directory: &Path) -> io::Result<Vec<Self>> {
        let mut segments = Vec::new();
        let mut sums = Vec::new();
        for entry in std::fs::read_dir(directory)? {
            let entry = entry?;
            if let Some((boot, start)) = entry.file_name().to_str().and_then(parse_file_name) {
                segments.push(Self::at(entry.path(), boot, start, entry.metadata()?.len()));
            }
            if let Some(sum) = Sum::parse(&entry.path()) {
                sums.push(sum);
            }
        }

        // Give each segment its saved checksum, and delete the checksums whose files are gone.
        for (segment_path, sum) in sums {
            let mut saved = SavedSum::Some(sum);
            match segments
                .iter_mut()
                .find(|segment| segment.path == segment_path)
            {
                Some(segment) => {
                    segment.sum = sum.into();
                    segment.saved_sum = saved.into();
                }
                None => saved.delete(&segment_path)?,
            }
        }

        // End each run with an empty segment at its furthest offset.
        let mut ends = HashMap::new();
        for segment in &segments {
            let end = ends.entry(segment.boot).or_insert(0);
            *end = segment.end().max(*end);
        }
        for (boot, end) in ends {
            let marker = end_marker(directory, boot, end);
            // The run's other files are deleted first, so only this one can tell a later start that its
            // end is still unreported. If the disk refuses it, Flightdeck ends the run once it is silent.
            File::create(&marker).ok();
            segments.retain(|segment| segment.path != marker);
            segments.push(Self::at(marker, boot, end, 0));
        }

        segments.sort_by_key(|segment| (segment.boot, segment.start));
        Ok(segments)
    }

    pub fn length(&self) -> u64 {
        self.length.load(Ordering::Acquire)
    }

    /// Where it ends among the bytes of its run.
    pub fn end(&self) -> u64 {
        self.start + self.length()
    }

    /// Finds out whether the disk takes more, and leaves the file as it was.
    pub fn try_writing(&self, file: &File) -> io::Result<()> {
        file.write_all_at(b"\n", self.length())?;
        file.set_len(self.length())
    }

    /// Writes at the known end, so that whatever a failed write left behind is overwritten.
    pub fn append(&self, file: &File, lines: &[u8]) -> io::Result<()> {
        let end = self.length();
        if let Err(error) = file.write_all_at(lines, end) {
            // Shrinking needs no space. Should it fail too, the write's error is the one to report.
            file.set_len(end).ok();
            return Err(error);
        }
        let mut sum = self.sum.lock();
        *sum = sum.extended_by(lines);
        self.length
            .store(end + lines.len() as u64, Ordering::Release);
        Ok(())
    }

    pub fn save_sum(&self) -> io::Result<()> {
        let sum = *self.sum.lock();
        self.saved_sum.lock().replace(&self.path, sum)
    }

    /// Whether the file holds other bytes than were written. A file that is only short does not
    /// count, because it shows as a gap anyway.
    pub fn has_changed(&self) -> io::Result<bool> {
        let written = *self.sum.lock();
        let found = Sum::default().extended_by(&self.read(0, written.length)?);
        Ok(found.length == written.length && found != written)
    }

    pub fn delete(&self) -> io::Result<()> {
        remove_if_present(&self.path)?;
        self.saved_sum.lock().delete(&self.path)
    }

    /// Returns fewer bytes than it is asked for only if the file was cut short or deleted.
    pub fn read(&self, from: u64, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count as usize);
        if count == 0 || self.was_deleted() {
            return Ok(bytes);
        }
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(from))?;
        file.take(count).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Whether the file is gone while its directory is there. A whole directory that is gone, such
    /// as a volume that is not mounted, may come back with the file.
    fn was_deleted(&self) -> bool {
        let is_missing = || self.path.try_exists().is_ok_and(|exists| !exists);
        is_missing() && self.path.parent().is_some_and(Path::is_dir) && is_missing()
    }

    /// Waits until what was written is on the disk itself.
    pub fn sync(&self) -> io::Result<()> {
        match File::open(&self.path) {
            // It was shipped and deleted meanwhile, so Postgres has it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => file?.sync_data()?,
        }
        if !self.name_is_durable.load(Ordering::Acquire) {
            crate::data_dir::sync_parent(&self.path)?;
            self.name_is_durable.store(true, Ordering::Release);
        }
        Ok(())
    }
}
