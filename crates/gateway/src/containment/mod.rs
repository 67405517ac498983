//! Tracks which sessions, keys and workspaces are stopped.
//!
//! Every call reads this state. The poll and auto-kills change it. A pause is kept as a kill is.

mod journal;
mod state;
mod summary;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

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
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::auth::Principal;
use crate::clock::Clock;
use crate::data_dir::DataDir;

/// How long a refusal waits for its auto-kill to reach the disk.
const WRITE_PATIENCE: Duration = Duration::from_secs(5);

/// This gateway's copy of the revocation list, with its own auto-kills, in memory and on the disk.
pub struct Containment {
    state: RwLock<State>,
    /// The changes that the journal lacks. This lock is taken before `state`, so that they are in
    /// the order in which they were applied.
    unwritten: Mutex<Vec<Change>>,
    /// This lock is held while the disk works, so no worker takes it. It is taken before the others.
    journal: Mutex<Journal>,
    /// Taken for a write on another thread, so that a disk that hangs ties up only one.
    turn_to_write: Arc<tokio::sync::Mutex<()>>,
    changed: watch::Sender<()>,
    heard_at_ms: AtomicI64,
    /// The fleet's clock. It is saved and restored with the list, because it decides when kills end.
    pub clock: Arc<Clock>,
}

impl Containment {
    /// Loads the state that the last run saved.
    pub fn restore(data_dir: &DataDir) -> Self {
        let journal = Journal::new(data_dir);
        let saved = journal.read();
        let containment = Self {
            heard_at_ms: saved.heard_at.timestamp_millis().into(),
            state: RwLock::new(saved.state),
            unwritten: Mutex::default(),
            journal: Mutex::new(journal),
            turn_to_write: Arc::default(),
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

    /// Whether the list has been read to its last page.
    pub fn is_complete(&self) -> bool {
        self.state.read().complete
    }

    /// When Flightdeck last confirmed that the list is current.
    pub fn heard_at(&self) -> Time {
        Time::from_timestamp_millis(self.heard_at_ms.load(Ordering::Relaxed)).unwrap_or_default()
    }

    /// Returns a receiver that is woken by each new version of the list and by each auto-kill.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Refuses a stopped caller or session. Otherwise calls `then` with the session's generation.
    ///
    /// No change can be applied, and so none confirmed, while `then` runs.
    pub fn unless_stopped<T>(
        &self,
        principal: &Principal,
        session: Option<&SessionId>,
        then: impl FnOnce(u32) -> T,
    ) -> Result<T, Refusal> {
        let state = self.state.read();
        let workspace_id = &principal.workspace.id;
        if let Some(listed) = state.list.workspace(workspace_id) {
            if listed.is_revoked(principal.id.digest()) {
                return Err(Refusal::invalid_key());
            }
            if listed.is_disabled() {
                return Err(Refusal::workspace_disabled(workspace_id));
            }
        }

        if let Err(pause) = state.generation_or_kill(workspace_id, &principal.pause_id, &self.clock)
        {
            return Err(Refusal::key_paused(&principal.name).explained_by(&pause));
        }

        let Some(session) = session else {
            return Ok(then(0));
        };
        match state.generation_or_kill(workspace_id, session, &self.clock) {
            Ok(generation) => Ok(then(generation)),
            Err(kill) => Err(Refusal::session_killed(session).explained_by(&kill)),
        }
    }

    /// How often the caller has been resumed.
    pub fn generation_of(&self, principal: &Principal) -> u32 {
        let list = &self.state.read().list;
        list.session(&principal.workspace.id, &principal.pause_id)
            .generation
    }

    /// Returns the session's kill, if it has one, and whether this is the first call that the kill
    /// has stopped on this gateway and plane.
    pub fn enforce(
        &self,
        principal: &Principal,
        session: &SessionId,
        plane: Plane,
    ) -> Option<(Kill, bool)> {
        let now = self.clock.earliest();
        let workspace_id = principal.workspace.id.clone();
        let session_state = self.state.read().session(&workspace_id, session, now);
        let kill = session_state.kill?;

        let enforcement = Enforcement {
            workspace_id,
            session_id: session.clone(),
            // A local call is part of a model's answer. And after a rollback, the first release must
            // be able to read the journal.
            plane: if plane == Plane::Local {
                Plane::Llm
            } else {
                plane
            },
            generation: session_state.generation,
        };
        let is_new = || match self.state.read().enforced.get(&enforcement) {
            Some(expires_at) => expires_at.is_some_and(|end| end <= now),
            None => true,
        };
        if !is_new() {
            return Some((kill, false));
        }

        // Check again under the lock, since two refusals may both have come this far.
        let mut unwritten = self.unwritten.lock();
        let is_first = is_new();
        if is_first {
            self.commit(
                &mut unwritten,
                Change::Enforced(enforcement, kill.expires_at),
            );
        }
        Some((kill, is_first))
    }

    /// The kill of a session, or the pause that has this id, if one is in force.
    pub fn kill_of(&self, principal: &Principal, session: &SessionId) -> Option<Kill> {
        let state = self.state.read();
        state
            .session(&principal.workspace.id, session, self.clock.earliest())
            .kill
    }

    /// Puts an auto-kill, or an automatic pause, in force. Returns false if the session was killed already, or if the
    /// auto-kill is out of date.
    pub fn auto_kill(&self, kill: AutoKill) -> bool {
        let mut unwritten = self.unwritten.lock();
        let now = self.clock.earliest();
        let workspace_id = kill.workspace_id.as_str().into();
        let session_state = self
            .state
            .read()
            .session(&workspace_id, &kill.session_id, now);
        let is_new =
            session_state.kill.is_none() && !session_state.settles(&kill) && now < kill.expires_at;
        if is_new {
            self.commit(&mut unwritten, Change::decided(kill));
            self.changed.send_replace(());
        }
        is_new
    }

    /// Returns up to `limit` live auto-kills that the list does not show yet.
    pub fn unreported(&self, limit: usize) -> Vec<AutoKill> {
        let state = self.state.read();
        let now = self.clock.earliest();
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

    /// Puts a verified page in force. It touches no disk; `save` does that.
    pub fn apply(&self, page: Page) {
        let Page {
            position,
            more,
            entries,
            ..
        } = page;
        let is_new = self.position() != Some(position) || !self.is_complete();
        if is_new {
            let change = Change::Entries {
                position,
                complete: !more,
                entries,
            };
            self.commit(&mut self.unwritten.lock(), change);
            self.changed.send_replace(());
        }
        if !more {
            let now_ms = self.clock.now().timestamp_millis();
            self.heard_at_ms.store(now_ms, Ordering::Relaxed);
        }
    }

    /// Applies a change in memory. It touches no disk, so a worker may call it.
    fn commit(&self, unwritten: &mut Vec<Change>, change: Change) {
        self.state.write().apply(change.clone());
        unwritten.push(change);
    }

    /// Appends the changes so far to the journal, where they survive a crash of this process.
    pub fn write_changes(&self) {
        self.append_changes(&mut self.journal.lock());
    }

    /// As `write_changes`, on another thread. It gives up waiting for a disk that hangs.
    pub async fn write_changes_aside(self: &Arc<Self>) {
        if self.unwritten.lock().is_empty() {
            return;
        }
        let write = async {
            let turn = self.turn_to_write.clone().lock_owned().await;
            let containment = self.clone();
            spawn_blocking(move || {
                containment.write_changes();
                drop(turn);
            })
            .await
        };
        timeout(WRITE_PATIENCE, write).await.ok();
    }

    fn append_changes(&self, journal: &mut Journal) {
        let changes = std::mem::take(&mut *self.unwritten.lock());
        // Without a list there is no journal yet. Its first version will hold these changes too.
        if self.position().is_none() {
            return;
        }
        for change in &changes {
            if let Err(error) = journal.append(change) {
                tracing::error!(
                    "cannot save the revocation list; the next poll tries again: {error}"
                );
            }
        }
    }

    /// Waits until all that is in force is on the disk. Only one caller may run it at a time.
    pub fn save(&self) -> io::Result<()> {
        let mut journal = self.journal.lock();
        // Read first, since a page that is applied meanwhile may not be saved this time.
        let heard_at = self.heard_at();
        // If nothing could be read from the file, it stays as it is, because it may open once the
        // fleet token is right.
        let Some(position) = self.position() else {
            return Ok(());
        };
        self.append_changes(&mut journal);

        if journal.needs_rewrite() {
            // No poll brings back a pruned entry, so pruning waits until the time is certain.
            if self.clock.is_set() {
                self.state.write().prune(self.clock.earliest());
            }
            let changes: Vec<_> = self.state.read().changes().collect();
            journal.rewrite(&changes)?;
        }

        let summary = Summary {
            extent: journal.extent(),
            reaches: (position.epoch, position.version),
            heard_at,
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
