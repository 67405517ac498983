//! The code generated from `proto/`, and its conversions to and from the rules.

use arrestor_rules::call::SessionId;
use arrestor_rules::{Time, abilities, issuer, revocations, signing};
use tonic::Status;

mod generated {
    tonic::include_proto!("arrestor.flightdeck.v1");
}
pub use generated::*;

/// The messages between the gateways of a cluster.
pub mod cluster {
    tonic::include_proto!("arrestor.cluster.v1");
}

/// The size limit of a gRPC message. It has room for the largest request body, and for the
/// configuration of a large fleet.
pub const MAX_MESSAGE_BYTES: usize = 128 << 20;

/// The metadata key that marks the last shipment of a spool file which has changed on the disk. Its
/// value is that file's size.
pub const CHANGED_BYTES: &str = "arrestor-changed-bytes";

impl From<abilities::Gap> for Gap {
    fn from(gap: abilities::Gap) -> Self {
        Self {
            workspace_id: gap.workspace_id,
            text: gap.text,
        }
    }
}

impl From<Gap> for abilities::Gap {
    fn from(gap: Gap) -> Self {
        Self {
            workspace_id: gap.workspace_id,
            text: gap.text,
        }
    }
}

impl From<signing::Signed> for Signed {
    fn from(signed: signing::Signed) -> Self {
        Self {
            payload: signed.payload,
            signature: signed.signature,
        }
    }
}

impl From<Signed> for signing::Signed {
    fn from(signed: Signed) -> Self {
        Self {
            payload: signed.payload,
            signature: signed.signature,
        }
    }
}

impl PollRequest {
    /// Adds a gateway's report. A pause has a field of its own, since a Flightdeck of the first
    /// release would refuse the whole poll for its id.
    pub fn report(&mut self, kill: revocations::AutoKill) {
        if let Some(key_name) = kill.session_id.paused_key() {
            self.auto_pauses.push(AutoPause {
                workspace_id: kill.workspace_id,
                key_name: key_name.to_owned(),
                generation: kill.generation,
                reason: kill.reason,
                gateway: kill.gateway,
            });
            return;
        }
        self.auto_kills.push(AutoKill {
            workspace_id: kill.workspace_id,
            session_id: kill.session_id.to_string(),
            generation: kill.generation,
            expires_at_ms: kill.expires_at.timestamp_millis(),
            reason: kill.reason,
            gateway: kill.gateway,
        });
    }
}

impl TryFrom<AutoPause> for revocations::AutoKill {
    type Error = Status;

    fn try_from(pause: AutoPause) -> Result<Self, Status> {
        if !issuer::can_name_caller(&pause.key_name) {
            return Err(Status::invalid_argument("the pause names no caller"));
        }
        Ok(Self::pausing(
            pause.workspace_id,
            &pause.key_name,
            pause.generation,
            pause.reason,
            pause.gateway,
        ))
    }
}

impl TryFrom<AutoKill> for revocations::AutoKill {
    type Error = Status;

    fn try_from(kill: AutoKill) -> Result<Self, Status> {
        let session_id = SessionId::parse(kill.session_id)
            .map_err(|why| Status::invalid_argument(why.to_string()))?;
        let expires_at = Time::from_timestamp_millis(kill.expires_at_ms)
            .ok_or_else(|| Status::invalid_argument("the kill's expiry is out of range"))?;
        Ok(Self {
            workspace_id: kill.workspace_id,
            session_id,
            generation: kill.generation,
            expires_at,
            reason: kill.reason,
            gateway: kill.gateway,
        })
    }
}
