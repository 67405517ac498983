//! Which sessions, keys and workspaces are stopped. Every call asks; the poll and auto-kills write.

mod journal;
mod state;

use std::io;
use std::sync::atomic::{AtomicI64, Ordering};

use arrestor_rules::Time;
use arrestor_rules::call::{Plane, SessionId};
use arrestor_rules::refusal::Refusal;
use arrestor_rules::revocations::{AutoKill, Entry, Kill, Page, Position};
use chrono::Utc;
use journal::Journal;
use parking_lot::{Mutex, RwLock};
use state::{Change, Enforcement, State};
use tokio::sync::watch;

use crate::data_dir::DataDir;
use crate::snapshot::Caller;

pub struct Containment {
    state: RwLock<State>,
    /// Taken before `state`, so that the file sees changes in the order in which they were applied.
    journal: Mutex<Journal>,
    changed: watch::Sender<()>,
    heard_at_ms: AtomicI64,
}

impl Containment {
    pub fn restore(data_dir: &DataDir) -> io::Result<Self> {
        let journal = Journal::new(data_dir);
        let (state, heard_at) = journal.read().unwrap_or_else(|error| {
            tracing::warn!(
                "the saved revocation list is unusable, so it must come from Flightdeck: {error:#}"
            );
            (State::default(), std::time::UNIX_EPOCH)
        });
        let containment = Self {
            heard_at_ms: Time::from(heard_at).timestamp_millis().into(),
            state: RwLock::new(state),
            journal: Mutex::new(journal),
            changed: watch::Sender::new(()),
        };
        // An unusable file stays as it is: it may open again once the fleet token is right.
        if containment.position().is_some() {
            containment.save(false)?;
        }
        Ok(containment)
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
        now: Time,
        then: impl FnOnce(u32) -> T,
    ) -> Result<T, Refusal> {
        let (state, workspace_id) = (self.state.read(), &caller.workspace.id);
        match state.list.workspace(workspace_id) {
            Some(listed) if listed.is_revoked(&caller.key) => return Err(Refusal::invalid_key()),
            Some(listed) if listed.is_disabled() => return Err(Refusal::workspace_disabled(workspace_id)),
            _ => {}
        }
        match session.map(|session| (session, state.session(workspace_id, session, now))) {
            Some((session, known)) if known.kill.is_some() => Err(Refusal::session_killed(session)),
            known => Ok(then(known.map_or(0, |(_, known)| known.generation))),
        }
    }

    /// The session's kill, and whether this is the first call that it has stopped here on this plane.
    pub fn enforce(&self, caller: &Caller, session: &SessionId, plane: Plane) -> Option<(Kill, bool)> {
        let (now, workspace_id) = (Utc::now(), caller.workspace.id.clone());
        let known = self.state.read().session(&workspace_id, session, now);
        let kill = known.kill?;
        let mark =
            Enforcement { workspace_id, session_id: session.clone(), plane, generation: known.generation };
        let is_new =
            || self.state.read().enforced.get(&mark).is_none_or(|until| until.is_some_and(|end| end <= now));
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
        let known =
            self.state.read().session(&kill.workspace_id.as_str().into(), &kill.session_id, Utc::now());
        let is_news = known.kill.is_none() && !known.settles(&kill) && Utc::now() < kill.expires_at;
        if is_news {
            self.commit(&mut journal, Change::AutoKill(kill));
            self.changed.send_replace(());
        }
        is_news
    }

    pub fn unreported(&self, limit: usize) -> Vec<AutoKill> {
        let (state, now) = (self.state.read(), Utc::now());
        state.unreported.values().filter(|kill| now < kill.expires_at).take(limit).cloned().collect()
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.state.read().list.entries().collect()
    }

    /// Puts a verified page in force at once, then waits for the disk.
    pub fn apply(&self, page: Page) -> io::Result<()> {
        let Page { position, more, entries, .. } = page;
        let is_news = self.position() != Some(position) || !self.is_complete();
        if is_news {
            self.commit(&mut self.journal.lock(), Change::Entries { position, complete: !more, entries });
            self.changed.send_replace(());
        }
        if !more {
            self.heard_at_ms.store(Utc::now().timestamp_millis(), Ordering::Relaxed);
        }
        self.save(is_news)
    }

    fn commit(&self, journal: &mut Journal, change: Change) {
        self.state.write().apply(change.clone());
        if let Err(error) = journal.append(&change).and_then(|()| journal.stamp(self.heard_at().into())) {
            tracing::error!("cannot save the revocation list; the next poll tries again: {error}");
        }
    }

    fn save(&self, sync: bool) -> io::Result<()> {
        let mut journal = self.journal.lock();
        if journal.needs_rewrite() {
            self.state.write().prune(Utc::now());
            let changes: Vec<_> = self.state.read().changes().collect();
            journal.rewrite(&changes)?;
        }
        journal.stamp(self.heard_at().into())?;
        let file = journal.handle()?.filter(|_| sync);
        drop(journal);
        file.map_or(Ok(()), |file| file.sync_data())
    }
}
