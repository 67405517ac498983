//! Which sessions, keys and workspaces are stopped. Every call asks; the poll and auto-kills write.

mod journal;
mod state;
mod summary;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrestor_rules::Time;
use arrestor_rules::call::{Plane, SessionId};
use arrestor_rules::refusal::Refusal;
use arrestor_rules::revocations::{AutoKill, Entry, Kill, Page, Position};
use chrono::Utc;
use journal::Journal;
use parking_lot::{Mutex, RwLock};
use state::{Change, Enforcement, State};
use summary::Summary;
use tokio::sync::watch;

use crate::clock::Clock;
use crate::data_dir::DataDir;
use crate::snapshot::Caller;

pub struct Containment {
    state: RwLock<State>,
    /// Taken before `state`, so that the file sees changes in the order in which they were applied.
    journal: Mutex<Journal>,
    changed: watch::Sender<()>,
    heard_at_ms: AtomicI64,
    /// It is saved and restored with the list, whose kills end by it.
    pub clock: Arc<Clock>,
}

impl Containment {
    pub fn restore(data_dir: &DataDir) -> Self {
        let journal = Journal::new(data_dir);
        let saved = journal.read();
        let containment = Self {
            heard_at_ms: saved.heard_at.timestamp_millis().into(),
            state: RwLock::new(saved.state),
            journal: Mutex::new(journal),
            changed: watch::Sender::new(()),
            clock: Arc::new(Clock::resume(saved.clock, Utc::now())),
        };
        // A full disk must not keep the gateway from starting, since it frees the disk by shipping its spool.
        if let Err(error) = containment.save() {
            tracing::warn!("cannot save the revocation list; the next poll tries again: {error}");
        }
        containment
    }

    pub fn position(&self) -> Option<Position> {
        self.state.read().position
    }

    pub fn is_complete(&self) -> bool {
        self.state.read().complete
    }

    /// When Flightdeck last confirmed that the list is current.
    pub fn heard_at(&self) -> Time {
        Time::from_timestamp_millis(self.heard_at_ms.load(Ordering::Relaxed)).unwrap_or_default()
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Refuses a stopped caller or session. Otherwise calls `then` with the session's generation.
    ///
    /// No change can be applied, and so none confirmed, while `then` runs.
    pub fn unless_stopped<T>(
        &self,
        caller: &Caller,
        session: Option<&SessionId>,
        then: impl FnOnce(u32) -> T,
    ) -> Result<T, Refusal> {
        let (state, workspace_id) = (self.state.read(), &caller.workspace.id);
        match state.list.workspace(workspace_id) {
            Some(listed) if listed.is_revoked(&caller.key) => return Err(Refusal::invalid_key()),
            Some(listed) if listed.is_disabled() => {
                return Err(Refusal::workspace_disabled(workspace_id));
            }
            _ => {}
        }
        match session.map(|session| {
            (
                session,
                state.session(workspace_id, session, self.clock.earliest()),
            )
        }) {
            Some((session, known)) if known.kill.is_some() => Err(Refusal::session_killed(session)),
            known => Ok(then(known.map_or(0, |(_, known)| known.generation))),
        }
    }

    /// The session's kill, and whether this is the first call that it has stopped here on this plane.
    pub fn enforce(
        &self,
        caller: &Caller,
        session: &SessionId,
        plane: Plane,
    ) -> Option<(Kill, bool)> {
        let (now, workspace_id) = (self.clock.earliest(), caller.workspace.id.clone());
        let known = self.state.read().session(&workspace_id, session, now);
        let kill = known.kill?;
        let mark = Enforcement {
            workspace_id,
            session_id: session.clone(),
            plane,
            generation: known.generation,
        };
        let is_new = || {
            self.state
                .read()
                .enforced
                .get(&mark)
                .is_none_or(|until| until.is_some_and(|end| end <= now))
        };
        if !is_new() {
            return Some((kill, false));
        }
        // Asked again under the lock, since two refusals may both have come this far.
        let mut journal = self.journal.lock();
        let first = is_new();
        if first {
            self.commit(&mut journal, Change::Enforced(mark, kill.expires_at));
        }
        Some((kill, first))
    }

    /// Returns false if the session was killed already.
    pub fn auto_kill(&self, kill: AutoKill) -> bool {
        let mut journal = self.journal.lock();
        let known = self.state.read().session(
            &kill.workspace_id.as_str().into(),
            &kill.session_id,
            self.clock.earliest(),
        );
        let is_news = known.kill.is_none()
            && !known.settles(&kill)
            && self.clock.earliest() < kill.expires_at;
        if is_news {
            self.commit(&mut journal, Change::AutoKill(kill));
            self.changed.send_replace(());
        }
        is_news
    }

    pub fn unreported(&self, limit: usize) -> Vec<AutoKill> {
        let (state, now) = (self.state.read(), self.clock.earliest());
        state
            .unreported
            .values()
            .filter(|kill| now < kill.expires_at)
            .take(limit)
            .cloned()
            .collect()
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.state.read().list.entries().collect()
    }

    /// Puts a verified page in force.
    pub fn apply(&self, page: Page) {
        let Page {
            position,
            more,
            entries,
            ..
        } = page;
        let is_news = self.position() != Some(position) || !self.is_complete();
        if is_news {
            self.commit(
                &mut self.journal.lock(),
                Change::Entries {
                    position,
                    complete: !more,
                    entries,
                },
            );
            self.changed.send_replace(());
        }
        if !more {
            self.heard_at_ms
                .store(self.clock.now().timestamp_millis(), Ordering::Relaxed);
        }
    }

    fn commit(&self, journal: &mut Journal, change: Change) {
        self.state.write().apply(change.clone());
        if self.position().is_some()
            && let Err(error) = journal.append(&change)
        {
            tracing::error!("cannot save the revocation list; the next poll tries again: {error}");
        }
    }

    /// Waits until all that is in force is on the disk. Only one caller may run it at a time.
    pub fn save(&self) -> io::Result<()> {
        let mut journal = self.journal.lock();
        // A file of which nothing could be read stays as it is: it may open once the fleet token is right.
        let Some(position) = self.position() else {
            return Ok(());
        };
        if journal.needs_rewrite() {
            // No poll brings back what is forgotten, so this waits until the time is certain.
            if self.clock.is_set() {
                self.state.write().prune(self.clock.earliest());
            }
            let changes: Vec<_> = self.state.read().changes().collect();
            journal.rewrite(&changes)?;
        }
        let summary = Summary {
            extent: journal.extent(),
            reaches: (position.epoch, position.version),
            heard_at: self.heard_at(),
            clock: self.clock.reading(),
            kinds_of_stop: summary::own_kinds_of_stop(),
        };
        let unsynced = journal.unsynced_file()?;
        drop(journal);
        if let Some(file) = unsynced {
            file.sync_data()?;
        }
        self.journal.lock().summarise(&summary)
    }
}
