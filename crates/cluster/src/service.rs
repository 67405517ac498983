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
type RpcResult = Result<Response<Envelope>, Status>;

pub fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_stdvec(value)
        .expect("every collection that is sent knows its length")
        .into()
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Status> {
    postcard::from_bytes(body).map_err(|why| Status::invalid_argument(why.to_string()))
}

/// Sends `body` through `rpc` to the Raft node `target`, and decodes the response.
pub async fn exchange<T: DeserializeOwned, F: Future<Output = RpcResult>>(
    target: u64,
    body: Bytes,
    rpc: impl FnOnce(Envelope) -> F,
) -> Result<T, Status> {
    let envelope = Envelope {
        format: FORMAT,
        target,
        body,
    };
    let response = rpc(envelope).await?;
    decode(&response.into_inner().body)
}

/// Puts a value in the envelope of a response.
fn answer(value: &impl Serialize) -> RpcResult {
    Ok(Response::new(Envelope {
        format: FORMAT,
        target: 0,
        body: encode(value),
    }))
}

/// Takes the envelope out of a request, unless it is in another state format.
fn open(request: Request<Envelope>) -> Result<Envelope, Status> {
    let envelope = request.into_inner();
    if envelope.format != FORMAT {
        return Err(Status::failed_precondition(
            "it runs a release with another state format",
        ));
    }
    Ok(envelope)
}

/// The server side of the RPCs between gateways.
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
    /// Returns the node that a request is for, and the request's body. A node must never answer for
    /// an earlier one at its address, because it has forgotten that one's promises.
    fn target_node(&self, request: Request<Envelope>) -> Result<(Arc<Node>, Bytes), Status> {
        let Envelope { target, body, .. } = open(request)?;
        match self.0.node.load_full() {
            Some(node) if node.id == target => Ok((node, body)),
            _ => Err(Status::not_found("that node is gone")),
        }
    }
}

#[tonic::async_trait]
impl Peer for Service {
    async fn probe(&self, request: Request<Envelope>) -> RpcResult {
        let remote = request.remote_addr();
        let mut sender: Hint = decode(&open(request)?.body)?;
        if sender.address.ip().is_unspecified()
            && let Some(remote) = remote
        {
            sender.address.set_ip(remote.ip().to_canonical());
        }
        self.0.peers.learn([sender]);
        answer(&(self.0.report(), self.0.peers.hints()))
    }

    async fn write(&self, request: Request<Envelope>) -> RpcResult {
        let (node, batch) = self.target_node(request)?;
        answer(&node.write(batch).await)
    }

    async fn append_entries(&self, request: Request<Envelope>) -> RpcResult {
        let (node, body) = self.target_node(request)?;
        answer(&node.raft.append_entries(decode(&body)?).await)
    }

    async fn vote(&self, request: Request<Envelope>) -> RpcResult {
        let (node, body) = self.target_node(request)?;
        answer(&node.raft.vote(decode(&body)?).await)
    }

    async fn install_snapshot(&self, request: Request<Envelope>) -> RpcResult {
        let (node, body) = self.target_node(request)?;
        answer(&node.raft.install_snapshot(decode(&body)?).await)
    }
}
