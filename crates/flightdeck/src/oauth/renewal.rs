//! The task that renews upstreams' tokens ahead of their expiry.

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::trouble::Trouble;
use arrestor_rules::upstream_auth::{AuthSpec, AuthType};
use oauth2::TokenUrl;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::token_endpoint::{Client, TokenGrant};
use super::{Failure, OAuthHttp, Tokens};
use crate::Shared;
use crate::store::renewals::Renewal;
use crate::store::upstream_auth::without_query;
use crate::tasks::with_timeout;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_RUNNING: usize = 16;
const DATABASE_TIMEOUT: Duration = Duration::from_secs(10);
/// After an outage, a replica that holds new tokens has this long to store them, before another
/// takes its lapsed lease and shows the old refresh token again.
const TIME_TO_STORE: Duration = Duration::from_secs(20);

/// Runs until Flightdeck is stopping, and then until the renewals that are under way are stored.
pub async fn renew_tokens(shared: Arc<Shared>) {
    let mut renewals = JoinSet::new();
    let mut leases: Vec<Uuid> = Vec::new();
    let mut changes = shared.changes.subscribe();
    let mut trouble = Trouble::default();
    while !shared.stopping.is_cancelled() {
        while let Some(ended) = renewals.try_join_next() {
            let ended: Uuid = ended.expect("a renewal does not panic");
            leases.retain(|lease| *lease != ended);
        }
        let up_since = *shared.database_up_since.borrow();
        let takes_over = up_since.is_some_and(|since| since.elapsed() > TIME_TO_STORE);
        let leasing = shared
            .store
            .lease_renewals(&leases, MAX_RUNNING - leases.len(), takes_over);
        let due = with_timeout(DATABASE_TIMEOUT, leasing).await;
        for renewal in trouble.note("renew access tokens", due).unwrap_or_default() {
            leases.push(renewal.lease);
            renewals.spawn(renew_and_store(shared.clone(), renewal));
        }
        tokio::select! {
            _ = changes.changed() => {}
            () = shared.store.token_refused.notified() => {}
            () = shared.stopping.cancelled() => {}
            () = sleep(POLL_INTERVAL) => {}
        }
    }
    renewals.join_all().await;
}

/// Returns the renewal's lease.
async fn renew_and_store(shared: Arc<Shared>, renewal: Renewal) -> Uuid {
    let outcome = renew(&shared, &renewal).await;
    // The old refresh token may have ended, so the new one is kept here until Postgres takes it.
    let mut trouble = Trouble::default();
    let first_try = Instant::now();
    loop {
        let storing = shared.store.end_renewal(&renewal, &outcome);
        let stored = with_timeout(DATABASE_TIMEOUT, storing).await;
        let is_stored = trouble.note("store a renewed token", stored).is_some();
        let must_stop = shared.stopping.is_cancelled() && first_try.elapsed() > DATABASE_TIMEOUT;
        if is_stored || must_stop {
            return renewal.lease;
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn renew(shared: &Arc<Shared>, renewal: &Renewal) -> Result<Tokens, Failure> {
    let opened = shared.store.open_renewal(renewal);
    let stored = opened.map_err(|why| Failure::Passing(why.to_string()))?;
    let http = OAuthHttp {
        shared: shared.clone(),
        reach: stored.reach,
    };
    let url = without_query(&stored.url);
    match (stored.auth, stored.tokens) {
        (None, _) => Err(Failure::Refused(
            "an older Flightdeck has saved it without its `auth`, so save that again".into(),
        )),
        (Some(auth), earlier) if auth.kind == AuthType::ClientCredentials => {
            let client = match earlier {
                Some(tokens) => tokens.client,
                None => client_of(&auth)?,
            };
            client
                .request(&http, url, TokenGrant::ClientCredentials(&auth))
                .await
        }
        (
            _,
            Some(Tokens {
                client,
                refresh_token: Some(token),
                ..
            }),
        ) => {
            client
                .request(&http, url, TokenGrant::Refresh(&token))
                .await
        }
        _ => Err(Failure::Refused(
            "its access token has expired or was refused, and its server gave no refresh token"
                .into(),
        )),
    }
}

fn client_of(auth: &AuthSpec) -> Result<Client, Failure> {
    let token_url = TokenUrl::new(auth.token_url.clone().unwrap_or_default());
    Ok(Client {
        token_url: token_url.map_err(|why| Failure::Refused(format!("`token-url`: {why}")))?,
        id: auth.client_id.clone().unwrap_or_default(),
        secret: auth.client_secret.clone(),
        posts_secret: false,
        resource: auth.resource.clone(),
    })
}
