//! A wall clock for one process, which a test can set wrong.

use tempfile::NamedTempFile;

use super::tool;

pub struct MachineClock {
    offset: NamedTempFile,
    library: String,
}

impl MachineClock {
    pub fn ahead_by(seconds: i64) -> Self {
        let library = tool("faketime/libfaketime.so").to_str().unwrap().into();
        let clock = Self {
            offset: NamedTempFile::new().unwrap(),
            library,
        };
        clock.set(seconds);
        clock
    }

    /// A running process sees it within a second.
    pub fn set(&self, seconds_ahead: i64) {
        let draft = NamedTempFile::new().unwrap();
        std::fs::write(&draft, format!("{seconds_ahead:+}\n")).unwrap();
        draft.persist(self.offset.path()).unwrap();
    }

    /// The environment that puts a process on this clock. Its uptime stays true, as on a real machine.
    pub fn variables(&self) -> Vec<(&str, &str)> {
        vec![
            ("LD_PRELOAD", &self.library),
            (
                "FAKETIME_TIMESTAMP_FILE",
                self.offset.path().to_str().unwrap(),
            ),
            ("FAKETIME_CACHE_DURATION", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ("FAKETIME_DISABLE_SHM", "1"),
            ("NO_FAKE_STAT", "1"),
        ]
    }
}
