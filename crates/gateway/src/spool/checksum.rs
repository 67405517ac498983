//! The checksum of one spool file, so that a byte which has changed on the disk is noticed.
//!
//! It is saved as the name of an empty file beside that one. A rename is whole, and needs no free space.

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
        let (about, sum) = path
            .file_name()?
            .to_str()?
            .strip_suffix(SUFFIX)?
            .rsplit_once('.')?;
        let (length, crc) = sum.split_once('_')?;
        Some((
            path.with_file_name(about),
            Self {
                length: length.parse().ok()?,
                crc: crc.parse().ok()?,
            },
        ))
    }

    fn path(self, about: &Path) -> PathBuf {
        about.with_added_extension(format!("{}_{}{SUFFIX}", self.length, self.crc))
    }
}

/// What the disk has of one file's sum.
#[derive(Default)]
pub enum SavedSum {
    #[default]
    None,
    Some(Sum),
    /// The spool file has been shipped, so its sum is not saved again.
    Deleted,
}

impl SavedSum {
    pub fn replace(&mut self, about: &Path, sum: Sum) -> io::Result<()> {
        match *self {
            Self::Deleted => return Ok(()),
            Self::None if sum.length == 0 => return Ok(()),
            Self::Some(saved) if saved == sum => return Ok(()),
            Self::None => drop(File::create(sum.path(about))?),
            Self::Some(saved) => {
                // Should the rename fail, the next try makes a new file.
                *self = Self::None;
                std::fs::rename(saved.path(about), sum.path(about))?;
            }
        }
        *self = Self::Some(sum);
        Ok(())
    }

    pub fn delete(&mut self, about: &Path) -> io::Result<()> {
        match std::mem::replace(self, Self::Deleted) {
            Self::Some(saved) => remove_if_present(&saved.path(about)),
            Self::None | Self::Deleted => Ok(()),
        }
    }
}
