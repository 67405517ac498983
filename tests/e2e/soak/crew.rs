//! Who makes a call. Each crew has a session of its own, and is stopped once, so its history is simple to judge.

use crate::harness::{ACME_KEY, GLOBEX_KEY};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Killed,
    KeyRevoked,
    RunsAway,
    KilledAndRevived,
    WorkspaceDisabled,
    KilledBriefly,
    RunsAwayAndRevived,
    Paused,
    PausedAndResumed,
    /// Its workspace pauses a caller at its first loop.
    RunsAwayAndPaused,
}

impl Fate {
    pub const ALL: [Self; 10] = [
        Self::Killed,
        Self::KeyRevoked,
        Self::RunsAway,
        Self::KilledAndRevived,
        Self::WorkspaceDisabled,
        Self::KilledBriefly,
        Self::RunsAwayAndRevived,
        Self::Paused,
        Self::PausedAndResumed,
        Self::RunsAwayAndPaused,
    ];

    /// A gateway stops it, and Flightdeck hears of that later.
    pub fn is_automatic(self) -> bool {
        matches!(
            self,
            Self::RunsAway | Self::RunsAwayAndRevived | Self::RunsAwayAndPaused
        )
    }

    pub fn is_ordered_kill(self) -> bool {
        matches!(
            self,
            Self::Killed | Self::KilledAndRevived | Self::KilledBriefly
        )
    }

    pub fn is_pause(self) -> bool {
        matches!(
            self,
            Self::Paused | Self::PausedAndResumed | Self::RunsAwayAndPaused
        )
    }

    pub fn refusal(self) -> &'static str {
        match self {
            Self::KeyRevoked => "invalid_api_key",
            Self::WorkspaceDisabled => "workspace_disabled",
            _ if self.is_pause() => "key_paused",
            _ => "session_killed",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Crew {
    pub number: usize,
    /// It uses the same session id in `globex`, where nothing is stopped and outages release calls.
    pub is_bystander: bool,
}

impl Crew {
    pub fn target(number: usize) -> Self {
        Self {
            number,
            is_bystander: false,
        }
    }

    pub fn fate(self) -> Option<Fate> {
        (!self.is_bystander).then(|| Fate::ALL[self.number % Fate::ALL.len()])
    }

    pub fn session(self) -> String {
        format!("run-{}", self.number)
    }

    pub fn workspace(self) -> String {
        match self.fate() {
            None => "globex".into(),
            Some(Fate::WorkspaceDisabled | Fate::RunsAwayAndPaused) => {
                format!("team-{}", self.number)
            }
            _ => "acme".into(),
        }
    }

    pub fn has_own_key(self) -> bool {
        self.fate().is_some_and(|fate| {
            fate.is_pause() || matches!(fate, Fate::KeyRevoked | Fate::WorkspaceDisabled)
        })
    }

    pub fn key_name(self) -> String {
        if self.has_own_key() {
            format!("key-{}", self.number)
        } else {
            "agent".into()
        }
    }

    pub fn key(self) -> String {
        match self.fate() {
            None => GLOBEX_KEY.into(),
            _ if self.has_own_key() => format!("{ACME_KEY}-{}", self.number),
            _ => ACME_KEY.into(),
        }
    }
}
