//! Raft's messages, over the connections that the probes keep.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use arrestor_wire::cluster::Envelope;
use openraft::error::{InstallSnapshotError, RPCError, RaftError, RemoteError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse,
    VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, RaftNetwork, RaftNetworkFactory};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::{Response, Status};

use super::Types;
use crate::peers::Peers;
use crate::service::{Client, encode, exchange};

type RaftRpcResult<T, E = RaftError<u64>> = Result<T, RPCError<u64, EmptyNode, E>>;

/// Gives Raft a connection to each other node.
pub struct Network(pub Arc<Peers>);

/// The way to one other node. Its peer is looked up again for every message.
pub struct Connection {
    peers: Arc<Peers>,
    target: u64,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: u64, _: &EmptyNode) -> Connection {
        Connection {
            peers: self.0.clone(),
            target,
        }
    }
}

impl Connection {
    async fn call<T, E, F>(
        &self,
        request: impl Serialize,
        rpc: impl FnOnce(Client, Envelope) -> F,
    ) -> RaftRpcResult<T, E>
    where
        T: DeserializeOwned,
        E: DeserializeOwned + Error,
        F: Future<Output = Result<Response<Envelope>, Status>>,
    {
        let unreachable = |status: Status| RPCError::Unreachable(Unreachable::new(&status));
        let client = self
            .peers
            .client(self.target)
            .ok_or_else(|| unreachable(Status::not_found("not in sight")))?;
        let body = encode(&request);
        let answer: Result<T, E> = exchange(self.target, body, |envelope| rpc(client, envelope))
            .await
            .map_err(unreachable)?;
        answer.map_err(|error| RemoteError::new(self.target, error).into())
    }
}

impl RaftNetwork<Types> for Connection {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> RaftRpcResult<AppendEntriesResponse<u64>> {
        self.call(request, |mut client, envelope| async move {
            client.append_entries(envelope).await
        })
        .await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<u64>,
        _: RPCOption,
    ) -> RaftRpcResult<VoteResponse<u64>> {
        self.call(request, |mut client, envelope| async move {
            client.vote(envelope).await
        })
        .await
    }

    async fn install_snapshot(
        &mut self,
        request: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> RaftRpcResult<InstallSnapshotResponse<u64>, RaftError<u64, InstallSnapshotError>> {
        self.call(request, |mut client, envelope| async move {
            client.install_snapshot(envelope).await
        })
        .await
    }

    /// Sets the pause between retries. It is short enough that a voter which is back hears from its
    /// leader before it calls an election.
    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(Duration::from_millis(50)))
    }
}
