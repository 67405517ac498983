//! Finds a page of calls in a time that does not grow with the history.
//!
//! The newest calls are read in order, which fills the page if many match. Otherwise the rest is
//! found through the groups, sessions and ids that can match.

use arrestor_rules::Time;
use arrestor_rules::call::Plane;
use uuid::Uuid;

use super::calls::{Call, DETAILS, Filter, HELD_CALLS, described, listing};
use super::listing::{Direction, List, Listing, Paging, Route, decode_cursor, search_pattern};
use super::{Store, indexable};
use crate::error::Result;
use crate::parameters::check_period;

/// How many calls are read in order. Only among these is a call found by a middle part of its ids.
const NEWEST_CALLS: usize = 10_000;
/// The fewest digits by which the beginning of an id is looked up.
const SHORTEST_ID_PREFIX: usize = 8;

/// The groups of finished calls, with the columns that the filters of calls name.
const GROUPS: &str = "(SELECT *, ARRAY[outcome, CASE WHEN blocked THEN 'blocked' END] AS outcomes
    FROM call_groups)";

/// Picks from `finished_calls` the group whose number is `part.value`, as its index spells that.
pub const IS_IN_GROUP: &str =
    "hashtextextended(call_group(workspace_id, key_name, plane, server_id,
    tool_name, outcome, code, outcome = 'success' AND status = 403), 0) = part.value";

/// A route through the finished calls for which a condition holds.
fn finished(started_at: &str, condition: &str, parts: Option<String>) -> Route {
    let calls = format!(
        "SELECT id, {started_at} AS started_at, {DETAILS} FROM finished_calls WHERE {condition}"
    );
    Route {
        source: described(&calls),
        parts,
    }
}

/// The lowest and the highest id that begin with a text, if that could be the beginning of one.
fn ids_beginning_with(text: &str) -> Option<(Uuid, Uuid)> {
    let digits = text.trim().replace('-', "");
    if digits.len() < SHORTEST_ID_PREFIX {
        return None;
    }
    let lowest = format!("{digits:0<32}").parse().ok()?;
    let highest = format!("{digits:f<32}").parse().ok()?;
    Some((lowest, highest))
}

/// The routes to the calls that a search matches by their session, their id or their trace.
fn routes_by_ids(listing: &mut Listing, search: &str, pattern: &str) -> Vec<Route> {
    let text = listing.bind(search.trim());
    let sessions = format!(
        "SELECT session_id FROM session_index WHERE last_seen IS NULL AND session_id ~ {pattern}
         UNION SELECT session_id FROM session_index WHERE last_seen IS NOT NULL
             AND session_id ~ {pattern} AND (session_terms({text}, NULL, NULL) = '{{}}'
                 OR terms @> session_terms({text}, NULL, NULL))"
    );
    let mut routes = vec![finished(
        "started_at",
        "session_id = part.value",
        Some(sessions),
    )];
    if let Some((lowest, highest)) = ids_beginning_with(search) {
        let range = format!(
            "BETWEEN {} AND {}",
            listing.bind(lowest),
            listing.bind(highest)
        );
        let condition = format!("id {range} OR trace_id {range} OFFSET 0");
        routes.push(finished("started_at", &condition, None));
    }
    routes
}

impl Store {
    /// Lists calls. A local call that an MCP call has carried out is listed only as that MCP call.
    pub async fn calls(
        &self,
        filter: Filter,
        direction: Direction,
        paging: &Paging,
    ) -> Result<List<Call>> {
        check_period(filter.from, filter.to)?;
        let pool = &self.database.searches;
        let pattern = search_pattern(filter.search.as_deref())?;

        let by_group = listing(direction)
            .filter("workspace_id = ?", filter.workspace_id)
            .filter("key_name = ?", filter.key_name)
            .filter("plane = ?", filter.plane.map(Plane::name))
            .filter("server_id = ?", filter.server_id)
            .filter("tool_name = ?", filter.tool_name.as_deref().map(indexable))
            .filter("outcomes && ?", filter.outcome)
            .filter("lower(code) = lower(?)", filter.code);
        let mut group_conditions = by_group.conditions();
        let mut listing = by_group
            .filter("is_carried_out = ?", Some(false))
            .filter("decision <> ?", filter.without_held.then_some("HOLD"))
            .filter("session_id = ?", filter.session_id.as_ref())
            .filter("started_at >= ?", filter.from)
            .filter("started_at <= ?", filter.to)
            .filter(
                "concat_ws(E'\\n', tool_name, server_id, session_id, key_name, code, id, trace) ~ ?",
                pattern.as_ref(),
            );

        // 1. A list of one session, or by time alone, has an index of its own.
        let is_by_time = group_conditions.is_empty() && pattern.is_none();
        if is_by_time || filter.session_id.is_some() || direction == Direction::Ascending {
            return listing.page(pool, paging).await;
        }

        // 2. The newest calls.
        let Some(newest_from) = self.start_of_newest_calls(filter.to, paging).await? else {
            return listing.page(pool, paging).await;
        };
        let among_newest = listing.clone().filter("started_at >= ?", Some(newest_from));
        let newest: List<Call> = among_newest.page(pool, paging).await?;
        if newest.next_cursor.is_some() || filter.from >= Some(newest_from) {
            return Ok(newest);
        }
        if pattern.is_some() && !self.has_indexed_all_sessions().await? {
            return listing.page(pool, paging).await;
        }

        // 3. All calls. Those that are not in `finished_calls` are few, or are about to move there.
        let others = format!(
            "SELECT id, started_at, {DETAILS} FROM ONLY calls
             UNION ALL SELECT id, started_at, {DETAILS} FROM running_calls UNION ALL {HELD_CALLS}"
        );
        let found = listing.bind(Vec::from_iter(newest.items.iter().map(|call| call.id)));
        let mut routes = vec![
            Route::whole(described(&others)),
            finished("started_at", &format!("id = ANY ({found}) OFFSET 0"), None),
        ];
        if let Some((search, pattern)) = filter.search.zip(pattern) {
            let pattern = listing.bind(pattern);
            routes.extend(routes_by_ids(&mut listing, &search, &pattern));
            group_conditions += &format!(
                " AND concat_ws(E'\\n', tool_name, server_id, key_name, code) ~ {pattern}"
            );
        }
        let groups =
            format!("SELECT DISTINCT number FROM {GROUPS} groups WHERE true {group_conditions}");
        routes.push(finished("greatest(started_at)", IS_IN_GROUP, Some(groups)));
        listing.along(routes).page(pool, paging).await
    }

    /// The time at which the newest calls of a page begin, or `None` if there are no others.
    async fn start_of_newest_calls(
        &self,
        to: Option<Time>,
        paging: &Paging,
    ) -> Result<Option<Time>> {
        let last_listed = paging.cursor().and_then(decode_cursor).unwrap_or_default();
        let query = sqlx::query_scalar(
            "SELECT started_at FROM finished_calls
             WHERE started_at <= least($1, $2::timestamptz, 'infinity')
             ORDER BY started_at DESC OFFSET $3 LIMIT 1",
        );
        Ok(query
            .persistent(false)
            .bind(to)
            .bind(last_listed.first())
            .bind(NEWEST_CALLS.max(paging.limit * 10) as i64)
            .fetch_optional(&self.database.searches)
            .await?)
    }
}
