//! Finds a page of sessions in a time that does not grow with the history.
//!
//! The live sessions are all read. Of the idle ones, `session_index` yields only those that can be
//! on the page.

use arrestor_rules::call::Plane;

use super::Store;
use super::listing::{Direction, List, Listing, Paging, Route, search_pattern};
use super::sessions::{Filter, Session, State, described};
use crate::error::Result;

/// Up to this many idle sessions that have a filter's terms are all read. If there are more, the
/// page fills sooner by going through the index in order.
const FEW_SESSIONS: i64 = 2000;

/// Queries for the `session_id` and the `workspace_id` of some sessions.
const LIVE: &str = "SELECT session_id, workspace_id FROM session_index WHERE last_seen IS NULL";
const KILLED: &str = "SELECT session_id, workspace_id FROM kills WHERE ends_at > now()";
const WAITING: &str =
    "SELECT DISTINCT session_id, workspace_id FROM approvals WHERE status = 'pending'";
const WITH_RUNNING_CALLS: &str =
    "SELECT DISTINCT session_id, workspace_id FROM calls WHERE outcome IS NULL";
/// The idle sessions that were seen since `$since`.
macro_rules! idle_since {
    ($since:literal) => {
        concat!(
            "SELECT recent.* FROM (SELECT DISTINCT workspace_id FROM audit_chains) known, LATERAL (
                 SELECT session_id, workspace_id FROM session_index
                 WHERE workspace_id = known.workspace_id AND last_seen > now() - interval '",
            $since,
            "' OFFSET 0) recent"
        )
    };
}

/// A query for the names of all sessions that were seen in the last day, and of a few more.
pub fn sessions_of_last_day() -> String {
    format!("{LIVE} UNION ALL {}", idle_since!("1 day"))
}

/// A subquery of the sessions that `names` names, each looked up by itself.
pub fn sessions_named(names: &str) -> String {
    format!(
        "(SELECT own.* FROM ({names}) named, LATERAL (SELECT * FROM sessions
             WHERE (session_id, workspace_id) = (named.session_id, named.workspace_id) OFFSET 0) own)"
    )
}

fn among(names: &str) -> Route {
    Route::whole(described(&sessions_named(names)))
}

/// The route through each workspace's idle sessions, in the order of an index.
fn idle_in_order(workspaces: String, condition: &str) -> Route {
    let sessions = described("sessions");
    let source = format!(
        "(SELECT idle.*, key_names, planes, active, state FROM (
              SELECT session_id, workspace_id, last_seen, call_count, error_count, cost FROM session_index
              WHERE workspace_id = part.value AND last_seen IS NOT NULL AND {condition}
          ) idle, LATERAL (SELECT * FROM {sessions} own
              WHERE (session_id, workspace_id) = (idle.session_id, idle.workspace_id) OFFSET 0) own)"
    );
    Route {
        source,
        parts: Some(workspaces),
    }
}

impl Store {
    pub async fn sessions(&self, filter: Filter, paging: &Paging) -> Result<List<Session>> {
        let sort = filter.sort.unwrap_or_default();
        let mut listing = Listing::new(described("sessions"), sort.key(), Direction::Descending)
            .filter("workspace_id = ?", filter.workspace_id.as_ref())
            .filter("session_id ~ ?", search_pattern(filter.search.as_deref())?)
            .filter("? = ANY (key_names)", filter.key_name.as_ref())
            .filter("active = ?", filter.active)
            .filter("? = ANY (planes)", filter.plane.map(Plane::name))
            .filter("last_seen >= ?", filter.since)
            .filter("state = ?", filter.state);

        if self.has_indexed_all_sessions().await? {
            let routes = self.routes_to_sessions(&filter, &mut listing).await?;
            listing = listing.along(routes);
        }
        listing.page(&self.database.searches, paging).await
    }

    /// It has not, for a while after an upgrade from the first release.
    pub(super) async fn has_indexed_all_sessions(&self) -> Result<bool> {
        let query =
            sqlx::query_scalar("SELECT sessions_unindexed_after IS NULL FROM storage_state");
        Ok(query.fetch_one(&self.database.searches).await?)
    }

    async fn routes_to_sessions(
        &self,
        filter: &Filter,
        listing: &mut Listing,
    ) -> Result<Vec<Route>> {
        let routes = match (filter.state, filter.active) {
            (Some(State::Killed), _) | (_, Some(false)) => vec![among(KILLED)],
            (Some(State::Waiting), _) => vec![among(WAITING)],
            (Some(State::Running), _) => vec![among(LIVE), among(WITH_RUNNING_CALLS)],
            (Some(State::Looping), _) => vec![among(LIVE), among(idle_since!("5 minutes"))],
            (Some(State::Idle) | None, _) => {
                vec![
                    among(LIVE),
                    self.route_to_idle_sessions(filter, listing).await?,
                ]
            }
        };
        Ok(routes)
    }

    async fn route_to_idle_sessions(
        &self,
        filter: &Filter,
        listing: &mut Listing,
    ) -> Result<Route> {
        let query = sqlx::query_as(
            "SELECT wanted, cardinality(wanted) > 0 AND (
                 SELECT count(*) < $4 FROM (SELECT FROM session_index
                     WHERE last_seen IS NOT NULL AND terms @> session_terms($1, $2, $3) LIMIT $4) some_of)
             FROM session_terms($1, $2, $3) wanted",
        );
        let (terms, are_few): (Vec<i32>, bool) = query
            .persistent(false)
            .bind(filter.search.as_deref().map(str::trim))
            .bind(filter.key_name.as_slice())
            .bind(filter.plane.map(Plane::name).as_slice())
            .bind(FEW_SESSIONS)
            .fetch_one(&self.database.searches)
            .await?;

        let terms = listing.bind(terms);
        if are_few {
            return Ok(among(&format!(
                "SELECT session_id, workspace_id FROM session_index
                 WHERE last_seen IS NOT NULL AND terms @> {terms} OFFSET 0"
            )));
        }
        let only = listing.bind(&filter.workspace_id);
        let workspaces = format!(
            "SELECT DISTINCT workspace_id FROM audit_chains WHERE {only} IS NULL OR workspace_id = {only}"
        );
        // `IS TRUE` keeps Postgres from the index of terms, which would yield all that match.
        Ok(idle_in_order(
            workspaces,
            &format!("(terms @> {terms}) IS TRUE"),
        ))
    }
}
