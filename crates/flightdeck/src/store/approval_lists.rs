//! Finds and reads approvals.

use std::collections::HashMap;

use arrestor_rules::text::excerpt;
use schemars::JsonSchema;
use serde::Deserialize;
use uuid::Uuid;

use super::Store;
use super::approvals::{Approval, Status};
use super::database::ConnectionPool;
use super::listing::{Direction, List, Listing, Paging, search_pattern};
use crate::error::{Error, Result};
use crate::parameters::{Choice, optional};

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Filter {
    pub workspace_id: Option<String>,
    pub session_id: Option<String>,
    pub key_name: Option<String>,
    #[serde(deserialize_with = "optional")]
    pub status: Option<Status>,
    /// Any part of the tool, the server, the session, the key or who decided or voted, in any letter case.
    pub search: Option<String>,
    #[serde(deserialize_with = "optional")]
    pub sort: Option<Sort>,
    /// The workspaces of a reader without a platform role, who sees none of their predecessors'.
    #[serde(skip)]
    pub within: Option<Vec<String>>,
}

/// The newest first, which is the default, or the soonest to expire.
#[derive(Clone, Copy, JsonSchema)]
#[schemars(rename = "ApprovalSort", rename_all = "camelCase")]
pub enum Sort {
    RequestedAt,
    ExpiresAt,
}

impl Choice for Sort {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![
            ("requestedAt", Self::RequestedAt),
            ("expiresAt", Self::ExpiresAt),
        ]
    }
}

/// Builds a subquery of approvals, with these SQL expressions for their arguments and extras.
macro_rules! approvals_with {
    ($arguments:literal, $extras:literal) => {
        concat!(
            "(SELECT id, workspace_id, session_id, key_name, plane, server_id, tool, \
                 arguments_digest, rule, trace_id,
                 expires_at, default_action, status, requested_at, decided_at, decided_by, \
                 reason,
                 coalesce((SELECT cause FROM approval_voidings WHERE approval_id = id), voided_by) \
                 AS voided_by,
                 channel, waited_ms, claimed_at,
                 EXISTS (SELECT FROM workspace_starts start
                     WHERE start.workspace_id = approvals.workspace_id
                         AND started_at > requested_at) AS is_of_predecessor,
                 CASE WHEN arguments = 'null' THEN 0 ELSE octet_length(arguments) END AS arguments_bytes,
                 arguments = 'null' AS arguments_erased, ",
            $arguments,
            " AS arguments, coalesce((SELECT ",
            $extras,
            " FROM approval_extras WHERE approval_id = id), 'null') AS extras,
                 (SELECT jsonb_build_object('by', v.actor, 'reason', v.reason, 'at', v.voided_at)
                  FROM approval_voidings v WHERE approval_id = id) AS voiding,
                 coalesce((SELECT progress FROM approval_quorums WHERE approval_id = id), '[]')
                     AS requirements,
                 (SELECT coalesce(jsonb_agg(jsonb_build_object('by', v.name, 'at', v.voted_at,
                      'channel', v.channel, 'reason', v.reason) ORDER BY v.voted_at), '[]')
                  FROM approval_votes v WHERE approval_id = id) AS votes,
                 CASE WHEN claimable_until > now() THEN claimable_until END AS claimable_until,
                 (SELECT id FROM calls WHERE id = waiter AND claimed_at IS NOT NULL) AS call_id,
                 (SELECT coalesce(outcome, 'running') FROM calls
                  WHERE id = waiter AND claimed_at IS NOT NULL) AS outcome
             FROM approvals)"
        )
    };
}
pub(super) const IN_FULL: &str = approvals_with!("arguments", "extras");
/// The approvals for a page. It leaves out long arguments and extras, or a page could run to
/// gigabytes.
pub(super) const IN_BRIEF: &str = approvals_with!(
    "CASE WHEN octet_length(arguments) <= 65536 THEN arguments ELSE 'null' END",
    "CASE WHEN octet_length(extras) <= 65536 THEN extras ELSE jsonb_build_object('omittedBytes', \
     octet_length(extras))::text END"
);

pub(super) fn listing(source: &'static str) -> Listing {
    Listing::new(
        source,
        &[("requested_at", "timestamptz"), ("id", "uuid")],
        Direction::Descending,
    )
}

impl Store {
    pub async fn approvals(&self, filter: Filter, paging: &Paging) -> Result<List<Approval>> {
        // Reviewers must find what waits for them, however many searches are under way.
        let is_queue = filter.status == Some(Status::Pending);
        let pool = if is_queue {
            &self.database.lookups
        } else {
            &self.database.searches
        };
        let sorted = match filter.sort {
            None | Some(Sort::RequestedAt) => listing(IN_BRIEF),
            Some(Sort::ExpiresAt) => Listing::new(
                IN_BRIEF,
                &[("expires_at", "timestamptz"), ("id", "uuid")],
                Direction::Ascending,
            ),
        };
        sorted
            .filter(
                "concat_ws(E'\\n', tool, server_id, session_id, key_name, decided_by,
                     (SELECT string_agg(vote ->> 'by', E'\\n') FROM jsonb_array_elements(votes) vote)) ~ ?",
                search_pattern(filter.search.as_deref())?,
            )
            .filter("key_name = ?", filter.key_name)
            .filter("workspace_id = ?", filter.workspace_id)
            .filter(
                "workspace_id = ANY (?) AND NOT is_of_predecessor",
                filter.within,
            )
            .filter("session_id = ?", filter.session_id)
            .filter("status = ?", filter.status)
            .page(pool, paging)
            .await
    }

    pub async fn approval(&self, workspace_id: Option<&str>, id: &str) -> Result<Approval> {
        Self::read_approval(&self.database.lookups, IN_FULL, workspace_id, id).await
    }

    /// Reads an approval as a list has it, without long arguments.
    pub async fn approval_in_brief(
        &self,
        workspace_id: Option<&str>,
        id: &str,
    ) -> Result<Approval> {
        Self::read_approval(&self.database.lookups, IN_BRIEF, workspace_id, id).await
    }

    pub(super) async fn read_approval(
        pool: &ConnectionPool,
        source: &'static str,
        workspace_id: Option<&str>,
        id: &str,
    ) -> Result<Approval> {
        let missing = || Error::NotFound(format!("there is no approval `{}`", excerpt(id)));
        let id: Uuid = id.parse().map_err(|_| missing())?;
        let approval = listing(source)
            .filter("id = ?", Some(id))
            .filter("workspace_id = ?", workspace_id);
        approval.first(pool).await?.ok_or_else(missing)
    }

    /// Counts the pending approvals of each workspace that has any: of these, or of all.
    pub async fn count_pending_approvals(
        &self,
        within: Option<Vec<String>>,
    ) -> Result<HashMap<String, i64>> {
        let query = sqlx::query_as(
            "SELECT workspace_id, count(*) FROM approvals \
             WHERE status = 'pending' AND ($1::text[] IS NULL OR workspace_id = ANY ($1)) GROUP BY 1",
        );
        let counts = query.bind(within).fetch_all(&self.database.lookups).await?;
        Ok(HashMap::from_iter(counts))
    }

    /// Finds the workspace of the approval or the call with this id.
    pub async fn workspace_with_id(&self, id: Uuid) -> Result<Option<String>> {
        let query = sqlx::query_scalar(
            "SELECT workspace_id FROM approvals WHERE id = $1
             UNION ALL SELECT workspace_id FROM calls WHERE id = $1 LIMIT 1",
        );
        Ok(query.bind(id).fetch_optional(&self.database.urgent).await?)
    }
}
