//! The gRPC service that gateways call.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use arrestor_net::channel::RequireToken;
use arrestor_rules::abilities::Abilities;
use arrestor_rules::revocations::AutoKill;
use arrestor_wire::flightdeck_server::{Flightdeck, FlightdeckServer};
use arrestor_wire::{
    self as wire, CancelRequest, ContinueRequest, ContinueResponse, DatabaseState, Empty,
    HandBackRequest, Hold, Holds, JoinRequest, JoinResponse, MAX_MESSAGE_BYTES, OpenRequest,
    PollRequest, PollResponse, RefusedToken, Shipment, Signed, Spend, SpendRequest,
};
use futures_util::stream::BoxStream;
use tokio::time::timeout;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status};

use crate::Shared;
use crate::error::Error;

/// The most entries of the revocation list that one poll returns.
const PAGE_ENTRIES: i64 = 2000;
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long joining an approval may take. Together with `JOIN_PROBE_TIMEOUT` it stays under the 3 s
/// after which a gateway of the first release assumes an outage.
const JOIN_TIMEOUT: Duration = Duration::from_secs(2);
const JOIN_PROBE_TIMEOUT: Duration = Duration::from_millis(500);

type RpcResult<T> = Result<Response<T>, Status>;

pub struct Rpc(Arc<Shared>);

pub fn service(
    shared: &Arc<Shared>,
    guard: RequireToken,
) -> InterceptedService<FlightdeckServer<Rpc>, RequireToken> {
    let server =
        FlightdeckServer::new(Rpc(shared.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    InterceptedService::new(server, guard)
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) => tonic::Code::InvalidArgument,
            Error::Forbidden(_) => tonic::Code::PermissionDenied,
            Error::NotFound(_) => tonic::Code::NotFound,
            Error::Conflict(_) | Error::Stale(_) => tonic::Code::FailedPrecondition,
            Error::Unavailable(_) => tonic::Code::Unavailable,
            Error::Internal(_) => tonic::Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

#[tonic::async_trait]
impl Flightdeck for Rpc {
    async fn poll(&self, request: Request<PollRequest>) -> RpcResult<PollResponse> {
        let store = &self.0.store;
        let request = request.into_inner();
        let mut gateway = request.gateway.unwrap_or_default();
        let abilities = Abilities::stated(&gateway.abilities);
        let (page, versions) = store
            .revocations(
                gateway.list_version,
                request.stamp.parse().ok(),
                PAGE_ENTRIES,
                request.nonce,
                &abilities,
            )
            .await?;

        // After a restore, a gateway's version numbers say nothing about this database's changes.
        let stamp = page
            .since_stamp
            .map(|stamp| stamp.to_string())
            .unwrap_or_default();
        let has_diverged = gateway.epoch != page.position.epoch
            || stamp != request.stamp
            || gateway.list_version > versions.list;
        let is_ahead = has_diverged && gateway.epoch >= page.position.epoch;
        if has_diverged {
            gateway.list_version = 0;
            gateway.configuration_version = 0;
        } else if gateway.configuration_version > versions.configuration {
            gateway.configuration_version = 0;
        }

        // A gateway of another deployment will refuse this list, so its reports are ignored.
        let is_own_gateway = request.deployment.is_empty()
            || request.deployment == page.position.deployment.to_string();
        if is_own_gateway {
            let kills = request.auto_kills.into_iter().map(AutoKill::try_from);
            let pauses = request.auto_pauses.into_iter().map(AutoKill::try_from);
            let reports = kills.chain(pauses).collect::<Result<Vec<_>, _>>()?;
            let app = self.0.clone();
            let storing = tokio::spawn(timeout(REPORT_TIMEOUT, async move {
                let results = [
                    app.store.note_gateway(&gateway, is_ahead).await,
                    app.store.store_auto_kills(&reports).await,
                    app.store.note_listed_tools(&request.tool_listings).await,
                ];
                for error in results.into_iter().filter_map(Result::err) {
                    tracing::warn!(
                        gateway = gateway.name,
                        "cannot store a gateway's report: {error}"
                    );
                }
            }));
            // The list matters more than the reports, which come again with the next poll.
            timeout(Duration::from_millis(500), storing).await.ok();
        }

        Ok(Response::new(PollResponse {
            revocations: Some(self.0.signing_keys.sign(&page).into()),
            configuration_version: versions.configuration,
            knows_local_plane: true,
            stores_content: self.0.stores_content.load(Ordering::Relaxed),
        }))
    }

    type WatchStream = BoxStream<'static, Result<Empty, Status>>;

    async fn watch(&self, _: Request<Empty>) -> RpcResult<Self::WatchStream> {
        let mut changes = self.0.changes.subscribe();
        let stopping = self.0.stopping.clone();
        // Something may have changed while the gateway was not watching.
        changes.mark_changed();
        Ok(Response::new(Box::pin(async_stream::stream! {
            while let Some(Ok(())) = stopping.run_until_cancelled(changes.changed()).await {
                yield Ok(Empty {});
            }
        })))
    }

    async fn hand_back(&self, request: Request<HandBackRequest>) -> RpcResult<Empty> {
        let HandBackRequest { gateway, entries } = request.into_inner();
        let entries = serde_json::from_slice(&entries)
            .map_err(|why| Status::invalid_argument(why.to_string()))?;
        self.0.store.take_back(&gateway, entries).await?;
        Ok(Response::new(Empty {}))
    }

    async fn get_configuration(&self, _: Request<Empty>) -> RpcResult<Signed> {
        self.get_configuration_for(Request::new(wire::Abilities::default()))
            .await
    }

    async fn get_configuration_for(&self, request: Request<wire::Abilities>) -> RpcResult<Signed> {
        let abilities = Abilities::stated(&request.get_ref().names);
        let configuration = self.0.store.configuration_for(abilities).await?;
        let signed = self.0.signing_keys.sign(&configuration);
        Ok(Response::new(signed.into()))
    }

    async fn ship(&self, request: Request<Shipment>) -> RpcResult<Empty> {
        let changed_bytes = request.metadata().get(arrestor_wire::CHANGED_BYTES);
        let changed_bytes = changed_bytes.and_then(|bytes| bytes.to_str().ok()?.parse().ok());
        let stored = self
            .0
            .store
            .ingest(request.get_ref(), changed_bytes)
            .await?;
        self.0.events_stored.inc_by(stored);
        Ok(Response::new(Empty {}))
    }

    async fn get_spend(&self, request: Request<SpendRequest>) -> RpcResult<Spend> {
        Ok(Response::new(self.0.store.spend(request.get_ref()).await?))
    }

    async fn report_refused_token(&self, request: Request<RefusedToken>) -> RpcResult<Empty> {
        self.0.store.note_refused_token(request.get_ref()).await?;
        Ok(Response::new(Empty {}))
    }

    async fn join_approval(&self, request: Request<JoinRequest>) -> RpcResult<JoinResponse> {
        let store = &self.0.store;
        match timeout(JOIN_TIMEOUT, store.join_approval(request.get_ref())).await {
            Ok(Ok(hold)) => {
                return Ok(Response::new(JoinResponse {
                    hold,
                    is_busy: false,
                }));
            }
            Ok(Err(Error::Unavailable(_))) | Err(_) => {}
            Ok(Err(other)) => return Err(other.into()),
        }

        // The database gave no answer. It counts as busy, unless a probe finds it unreachable.
        let is_reachable = timeout(JOIN_PROBE_TIMEOUT, self.0.reaches_database()).await;
        if is_reachable == Ok(false) {
            return Err(Error::Unavailable("it cannot be reached".into()).into());
        }
        Ok(Response::new(JoinResponse {
            hold: None,
            is_busy: true,
        }))
    }

    async fn check_database(&self, _: Request<Empty>) -> RpcResult<DatabaseState> {
        Ok(Response::new(DatabaseState {
            is_reachable: self.0.reaches_database().await,
        }))
    }

    async fn open_approval(&self, request: Request<OpenRequest>) -> RpcResult<Hold> {
        let hold = self.0.store.open_approval(request.get_ref()).await?;
        Ok(Response::new(hold))
    }

    async fn open_approval_for_votes(&self, request: Request<OpenRequest>) -> RpcResult<Hold> {
        self.open_approval(request).await
    }

    async fn check_holds(&self, request: Request<Holds>) -> RpcResult<Holds> {
        let holds = self.0.store.ended_holds(&request.get_ref().holds).await?;
        Ok(Response::new(Holds { holds }))
    }

    async fn cancel_hold(&self, request: Request<CancelRequest>) -> RpcResult<Empty> {
        let cancel_handle = &request.get_ref().cancel_handle;
        self.0.store.cancel_hold(cancel_handle).await?;
        Ok(Response::new(Empty {}))
    }

    async fn continue_claim(
        &self,
        request: Request<ContinueRequest>,
    ) -> RpcResult<ContinueResponse> {
        let continued = self.0.store.continue_claim(request.get_ref()).await?;
        Ok(Response::new(ContinueResponse {
            continued,
            knows_requirements: true,
        }))
    }

    async fn claim(&self, request: Request<Hold>) -> RpcResult<Hold> {
        Ok(Response::new(self.0.store.claim(request.get_ref()).await?))
    }
}
