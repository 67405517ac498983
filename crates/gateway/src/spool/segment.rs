//! One file of the spool: JSON lines, named after the run that wrote it and its offset in that run.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use uuid::Uuid;

const SUFFIX: &str = ".v1.jsonl";

pub struct Segment {
    pub boot: Uuid,
    pub start: u64,
    pub path: PathBuf,
    length: AtomicU64,
    name_is_durable: AtomicBool,
}

impl Segment {
    fn at(path: PathBuf, boot: Uuid, start: u64, length: u64) -> Self {
        Self { boot, start, path, length: length.into(), name_is_durable: false.into() }
    }

    pub fn create(directory: &Path, boot: Uuid, start: u64) -> io::Result<(Self, File)> {
        let path = directory.join(format!("{boot}_{start:020}{SUFFIX}"));
        let file = File::create(&path)?;
        Ok((Self::at(path, boot, start, 0), file))
    }

    /// What earlier runs left, oldest first.
    pub fn list(directory: &Path) -> io::Result<Vec<Self>> {
        let parse = |name: &str| {
            let (boot, start) = name.strip_suffix(SUFFIX)?.split_once('_')?;
            Some((boot.parse().ok()?, start.parse().ok()?))
        };
        let mut segments = Vec::new();
        for entry in std::fs::read_dir(directory)? {
            let entry = entry?;
            if let Some((boot, start)) = entry.file_name().to_str().and_then(parse) {
                segments.push(Self::at(entry.path(), boot, start, entry.metadata()?.len()));
            }
        }
        segments.sort_by_key(|segment| (segment.boot, segment.start));
        Ok(segments)
    }

    pub fn length(&self) -> u64 {
        self.length.load(Ordering::Acquire)
    }

    /// Writes at the known end, so that whatever a failed write left behind is overwritten.
    pub fn append(&self, file: &File, lines: &[u8]) -> io::Result<()> {
        let end = self.length();
        if let Err(error) = file.write_all_at(lines, end) {
            // Shrinking needs no space. Should it fail too, the write's error is the one to report.
            file.set_len(end).ok();
            return Err(error);
        }
        self.length.store(end + lines.len() as u64, Ordering::Release);
        Ok(())
    }

    pub fn read(&self, from: u64, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (self.length() - from).min(most) as usize];
        File::open(&self.path)?.read_exact_at(&mut bytes, from)?;
        Ok(bytes)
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
