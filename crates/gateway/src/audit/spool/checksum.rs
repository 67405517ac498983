//! The checksum of one spool file, so that a byte which has changed on the disk is noticed.
//!
//! It is saved as the name of an empty file beside that one. A rename is atomic, and needs no free
//! space.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use crate::data_dir::remove_if_present;

const SUFFIX: &str = ".sum";

/// The CRC-32 of a file's first `length` bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Sum {
    pub length: u64,
    crc: u32,
}

impl Sum {
    /// The checksum of the same file after these bytes are appended.
    pub fn extended_by(self, bytes: &[u8]) -> Self {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc);
        hasher.update(bytes);
        Self {
            length: self.length + bytes.len() as u64,
            crc: hasher.finalize(),
        }
    }

    /// Reads the name of a saved sum, and returns it with the spool file that it is about.
    pub fn parse(path: &Path) -> Option<(PathBuf, Self)> {
        let name = path.file_name()?.to_str()?;
        let (segment_name, sum) = name.strip_suffix(SUFFIX)?.rsplit_once('.')?;
        let (length, crc) = sum.split_once('_')?;
        let sum = Self {
            length: length.parse().ok()?,
            crc: crc.parse().ok()?,
        };
        Some((path.with_file_name(segment_name), sum))
    }

    /// The path of the empty file whose name holds this sum.
    fn path(self, segment_path: &Path) -> PathBuf {
        segment_path.with_added_extension(format!("{}_{}{SUFFIX}", self.length, self.crc))
    }
}

/// The checksum that is saved on the disk for one spool file.
#[derive(Default)]
pub enum SavedSum {
    #[default]
    None,
    Some(Sum),
    /// The spool file has been shipped, so its sum is not saved again.
    Deleted,
}

impl SavedSum {
    /// Saves `sum` in place of the one that is on the disk.
    pub fn replace(&mut self, segment_path: &Path, sum: Sum) -> io::Result<()> {
        match *self {
            Self::Deleted => return Ok(()),
            Self::None if sum.length == 0 => return Ok(()),
            Self::Some(saved) if saved == sum => return Ok(()),
            Self::None => {
                File::create(sum.path(segment_path))?;
            }
            Self::Some(saved) => {
                // Should the rename fail, the next try makes a new file.
                *self = Self::None;
                std::fs::rename(saved.path(segment_path), sum.path(segment_path))?;
            }
        }
        *self = Self::Some(sum);
        Ok(())
    }

    pub fn delete(&mut self, segment_path: &Path) -> io::Result<()> {
        match std::mem::replace(self, Self::Deleted) {
            Self::Some(saved) => remove_if_present(&saved.path(segment_path)),
            Self::None | Self::Deleted => Ok(()),
        }
    }
}
