//! The revocation list: session kills and revivals, revoked keys and disabled workspaces.
//!
//! A caller's pause is on it too, as the kill of the id that [`SessionId::for_pause`] makes.

mod list;

use std::sync::Arc;

pub use list::RevocationList;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Time;
use crate::call::SessionId;
use crate::digest::Digest;
use crate::signing::{Document, Signed, Untrusted, VerifyKeys};

pub const DEFAULT_KILL_TTL: chrono::TimeDelta = chrono::TimeDelta::hours(24);
/// The expiry of an automatic pause, which lasts until a person resumes the caller. It is the last
/// second of the year 9999.
const NEVER: Time = Time::from_timestamp(253_402_300_799, 0).expect("it is a valid time");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KillSource {
    Operator,
    Auto,
}

impl KillSource {
    pub fn name(self) -> &'static str {
        match self {
            Self::Operator => "operator",
            Self::Auto => "auto",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Kill {
    pub source: KillSource,
    /// Without one, the kill lasts until the session is revived.
    pub expires_at: Option<Time>,
    /// Whether it ends the session's running calls too. The first release ignores this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interrupts: bool,
    /// What the caller is told. The first release ignores this too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<Arc<str>>,
}

impl Kill {
    pub fn is_live(&self, now: Time) -> bool {
        self.expires_at.is_none_or(|end| now < end)
    }

    /// This kill, lengthened to end no sooner than `other`. It interrupts if either does, and
    /// keeps the other's message if it has none.
    pub fn outlasting(self, other: Self) -> Self {
        let expires_at = match (self.expires_at, other.expires_at) {
            (Some(own_end), Some(other_end)) => Some(own_end.max(other_end)),
            _ => None,
        };
        Self {
            expires_at,
            interrupts: self.interrupts || other.interrupts,
            message: self.message.or(other.message),
            ..self
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionState {
    /// A number that each revival raises. Kills and loop history of an older generation no longer
    /// count.
    pub generation: u32,
    pub kill: Option<Kill>,
    /// Orders two states whose versions cannot be compared, as after a database restore.
    #[serde(default)]
    pub changed_at: Time,
}

impl SessionState {
    /// The state after a revival, or after a caller's resumption.
    pub fn lifted(&self) -> Self {
        Self {
            generation: self.generation + 1,
            kill: None,
            ..*self
        }
    }

    /// Merges the states from two histories. The later one holds, but a kill is not shortened and a
    /// generation never falls.
    fn merge(&self, other: &Self) -> Self {
        let order = |state: &Self| (state.changed_at, state.generation, state.kill.is_some());
        let (earlier, later) = if order(other) > order(self) {
            (self, other)
        } else {
            (other, self)
        };
        let generation = earlier.generation.max(later.generation);
        match (&earlier.kill, &later.kill) {
            // An auto-kill from before a revival is stale, however late it was stored.
            (_, Some(kill)) if kill.source == KillSource::Auto && later.generation < generation => {
                earlier.clone()
            }
            (Some(first), Some(second)) if earlier.generation == generation => Self {
                generation,
                kill: Some(second.clone().outlasting(first.clone())),
                ..*later
            },
            // A revival must pass the generation of the kill that it lifts.
            (Some(_), None) => Self {
                generation: generation.max(earlier.generation + 1),
                ..later.clone()
            },
            _ => Self {
                generation,
                ..later.clone()
            },
        }
    }

    /// Whether it can be forgotten. A raised generation is kept, so that a late report stays
    /// ignored.
    pub fn has_lapsed(&self, now: Time) -> bool {
        self.generation == 0 && !self.kill.as_ref().is_some_and(|kill| kill.is_live(now))
    }

    /// Whether an auto-kill adds nothing to this state: it was revived since, or is killed for as
    /// long.
    pub fn settles(&self, auto: &AutoKill) -> bool {
        let outlasts = |kill: &Kill| kill.expires_at.is_none_or(|end| end >= auto.expires_at);
        self.generation > auto.generation || self.kill.as_ref().is_some_and(outlasts)
    }
}

/// The latest state of one session, key or workspace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    tag = "kind",
    rename_all = "lowercase",
    rename_all_fields = "camelCase"
)]
pub enum Entry {
    Session {
        workspace_id: String,
        session_id: SessionId,
        #[serde(flatten)]
        state: SessionState,
    },
    Key {
        workspace_id: String,
        digest: Digest,
    },
    Workspace {
        workspace_id: String,
        disabled: bool,
        changed_at: Time,
    },
}

impl Entry {
    pub fn workspace_id(&self) -> &str {
        let (Self::Session { workspace_id, .. }
        | Self::Key { workspace_id, .. }
        | Self::Workspace { workspace_id, .. }) = self;
        workspace_id
    }

    /// This entry, with its time of change moved back to `latest` if it is after that.
    pub fn dated_no_later_than(mut self, latest: Time) -> Self {
        match &mut self {
            Self::Session { state, .. } => state.changed_at = latest.min(state.changed_at),
            Self::Workspace { changed_at, .. } => *changed_at = latest.min(*changed_at),
            Self::Key { .. } => {}
        }
        self
    }

    /// Merges the entries for one thing from two histories that have diverged. In a tie, a stop
    /// wins.
    pub fn merge(&self, mut other: Self) -> Self {
        match (self, &mut other) {
            (Self::Session { state: own, .. }, Self::Session { state, .. }) => {
                *state = own.merge(state);
                other
            }
            (
                Self::Workspace {
                    changed_at: own_changed_at,
                    disabled: own_disabled,
                    ..
                },
                Self::Workspace {
                    changed_at,
                    disabled,
                    ..
                },
            ) if (*changed_at, *disabled) > (*own_changed_at, *own_disabled) => other,
            _ => self.clone(),
        }
    }
}

/// How far a copy of the list reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub deployment: Uuid,
    pub epoch: i64,
    pub version: i64,
    /// An id drawn at random for each version. A restored database reuses version numbers, but
    /// never a stamp.
    #[serde(default)]
    pub stamp: Option<Uuid>,
}

/// The entries that changed after version `since`, up to `position`.
///
/// Flightdeck leaves the entries unread, since a replica of a later release may have written them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page<E = Entry> {
    #[serde(flatten)]
    pub position: Position,
    pub since: i64,
    /// The stamp that Flightdeck has for version `since`.
    pub since_stamp: Option<Uuid>,
    /// Whether later changes wait in a further page.
    pub more: bool,
    pub issued_at: Time,
    pub nonce: String,
    pub entries: Vec<E>,
}

impl<E: Serialize + DeserializeOwned> Document for Page<E> {
    const PURPOSE: &'static str = "arrestor.revocations.v1";
}

/// Why a gateway did not accept a page of the list.
#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error(transparent)]
    Untrusted(#[from] Untrusted),
    #[error(
        "it belongs to another deployment; to move this gateway there, empty its data directory"
    )]
    Foreign,
    #[error("it answers another poll")]
    Replayed,
    #[error(
        "it is older than the list that this gateway holds; \
         if the database was restored, run `arrestor restored`"
    )]
    Older,
}

impl Rejection {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Untrusted(_) => "untrusted",
            Self::Foreign => "foreign",
            Self::Replayed => "replayed",
            Self::Older => "older",
        }
    }
}

impl Page {
    /// Accepts only a signed answer to this very poll that continues the list at `held`.
    pub fn accept(
        signed: &Signed,
        keys: &VerifyKeys,
        held: Option<Position>,
        nonce: &str,
    ) -> Result<Self, Rejection> {
        let page: Self = keys.open(signed)?;
        let offered = page.position;
        if page.nonce != nonce || page.since != held.map_or(0, |held| held.version) {
            return Err(Rejection::Replayed);
        }

        let Some(held) = held else {
            return Ok(page);
        };
        if offered.deployment != held.deployment {
            return Err(Rejection::Foreign);
        }
        if (offered.epoch, offered.version) < (held.epoch, held.version) {
            return Err(Rejection::Older);
        }
        if offered.epoch == held.epoch && page.since_stamp != held.stamp {
            return Err(Rejection::Older);
        }
        Ok(page)
    }
}

/// A kill or a pause that a gateway decided on, as it reports it to Flightdeck.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AutoKill {
    pub workspace_id: String,
    pub session_id: SessionId,
    pub generation: u32,
    pub expires_at: Time,
    pub reason: String,
    pub gateway: String,
}

impl AutoKill {
    /// The pause of a caller, which has no end.
    pub fn pausing(
        workspace_id: String,
        key_name: &str,
        generation: u32,
        reason: String,
        gateway: String,
    ) -> Self {
        Self {
            workspace_id,
            session_id: SessionId::for_pause(key_name),
            generation,
            expires_at: NEVER,
            reason,
            gateway,
        }
    }

    pub fn is_pause(&self) -> bool {
        self.session_id.paused_key().is_some()
    }

    pub fn kill(&self) -> Kill {
        Kill {
            source: KillSource::Auto,
            expires_at: (self.expires_at != NEVER).then_some(self.expires_at),
            interrupts: false,
            message: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signing::test_keys;

    const HELD: Position = Position {
        deployment: Uuid::from_u128(1),
        epoch: 2,
        version: 7,
        stamp: Some(Uuid::max()),
    };

    fn page(position: Position) -> Page {
        let entries = vec![Entry::Key {
            workspace_id: "acme".into(),
            digest: Digest::of("key"),
        }];
        Page {
            position,
            since: 7,
            since_stamp: HELD.stamp,
            more: false,
            issued_at: Time::UNIX_EPOCH,
            nonce: "n1".into(),
            entries,
        }
    }

    fn verdict(signed: &Signed) -> &'static str {
        let accepted = Page::accept(signed, &test_keys(1).verify_keys(), Some(HELD), "n1");
        match accepted {
            Ok(_) => "accepted",
            Err(rejection) => rejection.reason(),
        }
    }

    #[test]
    fn only_a_signed_continuation_of_the_held_list_is_accepted() {
        let sign = |page: Page| test_keys(1).sign(&page);
        let next = page(Position { version: 8, ..HELD });
        let good = sign(next.clone());
        assert_eq!(verdict(&good), "accepted");

        assert_eq!(
            verdict(&Signed {
                signature: Vec::new(),
                ..good.clone()
            }),
            "untrusted"
        );
        assert_eq!(
            verdict(&Signed {
                payload: good.payload.replace("acme", "acmf"),
                ..good
            }),
            "untrusted"
        );
        assert_eq!(verdict(&test_keys(2).sign(&next)), "untrusted");
        assert_eq!(
            verdict(&sign(Page {
                nonce: "n0".into(),
                ..next.clone()
            })),
            "replayed"
        );
        assert_eq!(
            verdict(&sign(Page {
                since_stamp: Some(Uuid::nil()),
                ..next.clone()
            })),
            "older"
        );
        assert_eq!(verdict(&sign(Page { since: 8, ..next })), "replayed");
        assert_eq!(
            verdict(&sign(page(Position {
                deployment: Uuid::from_u128(2),
                ..HELD
            }))),
            "foreign"
        );
        assert_eq!(
            verdict(&sign(page(Position { version: 6, ..HELD }))),
            "older"
        );
        assert_eq!(
            verdict(&sign(page(Position {
                epoch: 1,
                version: 9,
                ..HELD
            }))),
            "older"
        );
    }

    #[test]
    fn of_two_histories_the_later_word_holds_and_no_kill_is_shortened() {
        let time = |seconds| Time::from_timestamp(seconds, 0).unwrap();
        let state = |generation, ends: Option<i64>, changed| {
            let kill = ends.map(|ends| Kill {
                source: KillSource::Operator,
                expires_at: Some(time(ends)),
                interrupts: false,
                message: None,
            });
            SessionState {
                generation,
                kill,
                changed_at: time(changed),
            }
        };
        let stale = Kill {
            source: KillSource::Auto,
            expires_at: Some(time(90)),
            interrupts: false,
            message: None,
        };
        for (earlier, later, merged) in [
            (
                state(1, None, 1),
                SessionState {
                    kill: Some(stale),
                    ..state(0, None, 2)
                },
                state(1, None, 1),
            ),
            (state(1, Some(90), 1), state(1, None, 2), state(2, None, 2)),
            (state(0, Some(90), 1), state(1, None, 2), state(1, None, 2)),
            (
                state(3, None, 1),
                state(0, Some(90), 2),
                state(3, Some(90), 2),
            ),
            (
                state(0, Some(90), 1),
                state(0, Some(50), 2),
                state(0, Some(90), 2),
            ),
            (
                state(0, Some(90), 1),
                state(1, Some(50), 2),
                state(1, Some(50), 2),
            ),
        ] {
            assert_eq!(earlier.merge(&later), merged);
            assert_eq!(later.merge(&earlier), merged);
            assert_eq!(merged.merge(&earlier), merged);
            assert_eq!(merged.merge(&later), merged);
        }
    }

    #[test]
    fn a_document_signed_for_another_purpose_is_no_list() {
        #[derive(Serialize, Deserialize)]
        struct Other(Page);
        impl Document for Other {
            const PURPOSE: &'static str = "other";
        }
        assert_eq!(verdict(&test_keys(1).sign(&Other(page(HELD)))), "untrusted");
    }
}
