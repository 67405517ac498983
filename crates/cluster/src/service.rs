//! The RPCs between gateways, and their envelope.

use std::sync::Arc;

use arrestor_net::channel::{FleetChannel, RequireToken};
use arrestor_net::secret::Tokens;
use arrestor_wire::MAX_MESSAGE_BYTES;
use arrestor_wire::cluster::Envelope;
use arrestor_wire::cluster::peer_client::PeerClient;
use arrestor_wire::cluster::peer_server::{Peer, PeerServer};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status};

use crate::peers::Hint;
use crate::raft::Node;
use crate::{FORMAT, Member};

pub type Client = PeerClient<FleetChannel>;
type Answer = Result<Response<Envelope>, Status>;

pub fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_stdvec(value)
        .expect("every collection that is sent knows its length")
        .into()
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Status> {
    postcard::from_bytes(body).map_err(|why| Status::invalid_argument(why.to_string()))
}

pub async fn exchange<T: DeserializeOwned, F: Future<Output = Answer>>(
    target: u64,
    body: Bytes,
    rpc: impl FnOnce(Envelope) -> F,
) -> Result<T, Status> {
    decode(
        &rpc(Envelope {
            format: FORMAT,
            target,
            body,
        })
        .await?
        .into_inner()
        .body,
    )
}

fn answer(value: &impl Serialize) -> Answer {
    Ok(Response::new(Envelope {
        format: FORMAT,
        target: 0,
        body: encode(value),
    }))
}

fn open(request: Request<Envelope>) -> Result<Envelope, Status> {
    match request.into_inner() {
        envelope if envelope.format == FORMAT => Ok(envelope),
        _ => Err(Status::failed_precondition(
            "it runs a release with another state format",
        )),
    }
}

pub struct Service(Arc<Member>);

pub fn new(
    member: &Arc<Member>,
    tokens: &Tokens,
) -> InterceptedService<PeerServer<Service>, RequireToken> {
    let server =
        PeerServer::new(Service(member.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    InterceptedService::new(server, RequireToken(tokens.clone()))
}

impl Service {
    /// A node must never answer for an earlier one at its address: it has forgotten that one's promises.
    fn addressed(&self, request: Request<Envelope>) -> Result<(Arc<Node>, Bytes), Status> {
        let Envelope { target, body, .. } = open(request)?;
        let node = self.0.node.load_full().filter(|node| node.id == target);
        Ok((
            node.ok_or_else(|| Status::not_found("that node is gone"))?,
            body,
        ))
    }
}

#[tonic::async_trait]
impl Peer for Service {
    async fn probe(&self, request: Request<Envelope>) -> Answer {
        let remote = request.remote_addr();
        let mut sender: Hint = decode(&open(request)?.body)?;
        if let Some(remote) = remote.filter(|_| sender.address.ip().is_unspecified()) {
            sender.address.set_ip(remote.ip().to_canonical());
        }
        self.0.peers.learn([sender]);
        answer(&(self.0.report(), self.0.peers.hints()))
    }

    async fn write(&self, request: Request<Envelope>) -> Answer {
        let (node, batch) = self.addressed(request)?;
        answer(&node.write(batch).await)
    }

    async fn append_entries(&self, request: Request<Envelope>) -> Answer {
        let (node, body) = self.addressed(request)?;
        answer(&node.raft.append_entries(decode(&body)?).await)
    }

    async fn vote(&self, request: Request<Envelope>) -> Answer {
        let (node, body) = self.addressed(request)?;
        answer(&node.raft.vote(decode(&body)?).await)
    }

    async fn install_snapshot(&self, request: Request<Envelope>) -> Answer {
        let (node, body) = self.addressed(request)?;
        answer(&node.raft.install_snapshot(decode(&body)?).await)
    }
}
