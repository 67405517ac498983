//! What gateways ask, over gRPC.

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::channel::RequireToken;
use arrestor_rules::abilities::Abilities;
use arrestor_rules::revocations::AutoKill;
use arrestor_wire::flightdeck_server::{Flightdeck, FlightdeckServer};
use arrestor_wire::{
    self as wire, CancelRequest, ContinueRequest, ContinueResponse, DatabaseState, Empty,
    HandBackRequest, Hold, Holds, JoinRequest, JoinResponse, MAX_MESSAGE_BYTES, OpenRequest,
    PollRequest, PollResponse, Shipment, Signed, Spend, SpendRequest,
};
use futures_util::stream::BoxStream;
use tokio::time::timeout;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status};

use crate::Shared;
use crate::error::Error;

const PAGE_ENTRIES: i64 = 2000;
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// Together these two stay under the 3 s after which a gateway of the first release assumes an outage.
const JOIN_TIMEOUT: Duration = Duration::from_secs(2);
const JOIN_PROBE_TIMEOUT: Duration = Duration::from_millis(500);

type Answer<T> = Result<Response<T>, Status>;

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
            Error::Conflict(_) => tonic::Code::FailedPrecondition,
            Error::Unavailable(_) => tonic::Code::Unavailable,
            Error::Internal(_) => tonic::Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

#[tonic::async_trait]
impl Flightdeck for Rpc {
    async fn poll(&self, request: Request<PollRequest>) -> Answer<PollResponse> {
        let (
            Shared {
                store,
                signing_keys,
                ..
            },
            request,
        ) = (&*self.0, request.into_inner());
        let mut gateway = request.gateway.unwrap_or_default();
        let abilities = Abilities::stated(&gateway.abilities);
        let (page, versions) = store
            .revocations(
                gateway.list_version,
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
        let has_parted = gateway.epoch != page.position.epoch
            || stamp != request.stamp
            || gateway.list_version > versions.list;
        let is_ahead = has_parted && gateway.epoch >= page.position.epoch;
        if has_parted {
            (gateway.list_version, gateway.configuration_version) = (0, 0);
        } else if gateway.configuration_version > versions.configuration {
            gateway.configuration_version = 0;
        }
        // A gateway of another deployment will refuse this list, so nothing that it reports counts here.
        if request.deployment.is_empty()
            || request.deployment == page.position.deployment.to_string()
        {
            let reports = request.auto_kills.into_iter().map(AutoKill::try_from);
            let reports = reports.collect::<Result<Vec<_>, _>>()?;
            let app = self.0.clone();
            let noting = tokio::spawn(timeout(REPORT_TIMEOUT, async move {
                let noted = [
                    app.store.note_gateway(&gateway, is_ahead).await,
                    app.store.store_auto_kills(&reports).await,
                ];
                for error in noted.into_iter().filter_map(Result::err) {
                    tracing::warn!(
                        gateway = gateway.name,
                        "cannot store a gateway's report: {error}"
                    );
                }
            }));
            // The list matters more than the reports, which come again with the next poll.
            timeout(Duration::from_millis(500), noting).await.ok();
        }
        Ok(Response::new(PollResponse {
            revocations: Some(signing_keys.sign(&page).into()),
            configuration_version: versions.configuration,
        }))
    }

    type WatchStream = BoxStream<'static, Result<Empty, Status>>;

    async fn watch(&self, _: Request<Empty>) -> Answer<Self::WatchStream> {
        let (mut news, stopping) = (self.0.news.subscribe(), self.0.stopping.clone());
        // Something may have changed while the gateway was not watching.
        news.mark_changed();
        Ok(Response::new(Box::pin(async_stream::stream! {
            while let Some(Ok(())) = stopping.run_until_cancelled(news.changed()).await {
                yield Ok(Empty {});
            }
        })))
    }

    async fn hand_back(&self, request: Request<HandBackRequest>) -> Answer<Empty> {
        let HandBackRequest { gateway, entries } = request.into_inner();
        let entries = serde_json::from_slice(&entries)
            .map_err(|why| Status::invalid_argument(why.to_string()))?;
        self.0.store.take_back(&gateway, entries).await?;
        Ok(Response::new(Empty {}))
    }

    async fn get_configuration(&self, _: Request<Empty>) -> Answer<Signed> {
        self.get_configuration_for(Request::new(wire::Abilities::default()))
            .await
    }

    async fn get_configuration_for(&self, request: Request<wire::Abilities>) -> Answer<Signed> {
        let configuration = self
            .0
            .store
            .configuration_for(Abilities::stated(&request.get_ref().names))
            .await?;
        Ok(Response::new(
            self.0.signing_keys.sign(&configuration).into(),
        ))
    }

    async fn ship(&self, request: Request<Shipment>) -> Answer<Empty> {
        let changed_bytes = request.metadata().get(arrestor_wire::CHANGED_BYTES);
        let changed_bytes = changed_bytes.and_then(|bytes| bytes.to_str().ok()?.parse().ok());
        self.0.events_stored.inc_by(
            self.0
                .store
                .ingest(request.get_ref(), changed_bytes)
                .await?,
        );
        Ok(Response::new(Empty {}))
    }

    async fn get_spend(&self, request: Request<SpendRequest>) -> Answer<Spend> {
        Ok(Response::new(self.0.store.spend(request.get_ref()).await?))
    }

    async fn join_approval(&self, request: Request<JoinRequest>) -> Answer<JoinResponse> {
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
        if timeout(JOIN_PROBE_TIMEOUT, self.0.reaches_database()).await == Ok(false) {
            return Err(Error::Unavailable("it cannot be reached".into()).into());
        }
        Ok(Response::new(JoinResponse {
            hold: None,
            is_busy: true,
        }))
    }

    async fn check_database(&self, _: Request<Empty>) -> Answer<DatabaseState> {
        Ok(Response::new(DatabaseState {
            is_reachable: self.0.reaches_database().await,
        }))
    }

    async fn open_approval(&self, request: Request<OpenRequest>) -> Answer<Hold> {
        Ok(Response::new(
            self.0.store.open_approval(request.get_ref()).await?,
        ))
    }

    async fn check_holds(&self, request: Request<Holds>) -> Answer<Holds> {
        Ok(Response::new(Holds {
            holds: self.0.store.ended_holds(&request.get_ref().holds).await?,
        }))
    }

    async fn cancel_hold(&self, request: Request<CancelRequest>) -> Answer<Empty> {
        self.0
            .store
            .cancel_hold(&request.get_ref().cancel_handle)
            .await?;
        Ok(Response::new(Empty {}))
    }

    async fn continue_claim(&self, request: Request<ContinueRequest>) -> Answer<ContinueResponse> {
        Ok(Response::new(ContinueResponse {
            continued: self.0.store.continue_claim(request.get_ref()).await?,
        }))
    }

    async fn claim(&self, request: Request<Hold>) -> Answer<Hold> {
        Ok(Response::new(self.0.store.claim(request.get_ref()).await?))
    }
}
