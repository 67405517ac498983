//! Reads a request's body, within limits of size, time and memory.

use std::time::Duration;

use arrestor_net::server::BodyError;
pub use arrestor_net::server::RequestBody;
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::time::timeout;

use super::Exchange;
use crate::auth::Principal;
use crate::limits::{BufferLease, Buffers};

pub const MAX_REQUEST_BYTES: usize = 16 << 20;
/// How long a request waits for room before it is told to come again.
const ROOM_TIMEOUT: Duration = Duration::from_secs(10);
/// A body of no stated length takes the room for the largest once it passes this. If many such
/// bodies grew side by side, they could fill the pool with none of them complete.
const GRADUAL_BYTES: usize = 128 << 10;

/// A body that has been read, with the room that it takes.
pub struct BufferedBody {
    pub bytes: Bytes,
    pub memory: BufferLease,
}

impl Exchange {
    pub(super) async fn read_body(
        &self,
        principal: &Principal,
        mut body: RequestBody,
    ) -> Result<BufferedBody, Refusal> {
        let stated_length = body.size_hint().exact().map(|length| length as usize);
        let mut memory = BufferLease::default();
        self.make_room(&mut memory, principal, stated_length.unwrap_or(0))
            .await?;

        let mut bytes = Vec::new();
        while let Some(frame) = body.frame().await {
            let Ok(chunk) = frame.map_err(unreadable)?.into_data() else {
                break;
            };
            let length = bytes.len() + chunk.len();
            match stated_length {
                // Most bodies come in one chunk, which needs no copy.
                Some(stated) if stated == chunk.len() => {
                    return Ok(BufferedBody {
                        bytes: chunk,
                        memory,
                    });
                }
                Some(stated) => bytes.reserve(stated - bytes.len()),
                None if length <= GRADUAL_BYTES => {
                    self.make_room(&mut memory, principal, length).await?
                }
                None => {
                    // It waits with no room of its own, so that two such bodies cannot block each other.
                    if bytes.len() <= GRADUAL_BYTES {
                        memory.shrink_to(0);
                    }
                    self.make_room(&mut memory, principal, length.max(MAX_REQUEST_BYTES))
                        .await?
                }
            }
            bytes.extend_from_slice(&chunk);
        }
        memory.shrink_to(bytes.len());
        Ok(BufferedBody {
            bytes: bytes.into(),
            memory,
        })
    }

    async fn make_room(
        &self,
        memory: &mut BufferLease,
        principal: &Principal,
        bytes: usize,
    ) -> Result<(), Refusal> {
        if bytes > MAX_REQUEST_BYTES {
            let megabytes = MAX_REQUEST_BYTES >> 20;
            return Err(
                Cause::TooLarge.saying(format_args!("The request is larger than {megabytes} MiB"))
            );
        }
        if Buffers::is_counted(bytes) {
            let making_room =
                self.services
                    .buffers
                    .make_room_for_request(memory, principal.id, bytes);
            let no_room = |_| {
                Refusal::busy(
                    "This gateway has no room for this key's request just now (--max-buffered-size)",
                )
            };
            Box::pin(timeout(ROOM_TIMEOUT, making_room))
                .await
                .map_err(no_room)?;
        }
        Ok(())
    }
}

fn unreadable(error: BodyError) -> Refusal {
    let cause = match error {
        BodyError::TooSlow => Cause::SlowRequest,
        BodyError::BrokeOff(_) => Cause::InvalidRequest,
    };
    cause.saying(error)
}

/// The body as text, without a byte order mark.
pub fn json_text(body: &[u8]) -> Result<&str, Refusal> {
    let not_text = |why| Cause::MalformedJson.saying(format_args!("The body is not UTF-8: {why}"));
    Ok(str::from_utf8(body)
        .map_err(not_text)?
        .trim_start_matches('\u{feff}'))
}
