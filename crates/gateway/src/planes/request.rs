//! Reads a request's body, within limits of size and time.

use std::time::Duration;

use arrestor_net::unread_body::LentBody;
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::{Instant, timeout_at};

const MAX_BYTES: usize = 16 << 20;
const MAX_PAUSE: Duration = Duration::from_secs(10);
const MAX_TIME: Duration = Duration::from_mins(1);

pub type RequestBody = LentBody<Incoming>;

pub async fn read(mut body: RequestBody) -> Result<Bytes, Refusal> {
    let (mut all, deadline) = (BytesMut::new(), Instant::now() + MAX_TIME);
    loop {
        if all.len() as u64 + body.size_hint().lower() > MAX_BYTES as u64 {
            return Err(Cause::TooLarge.saying(format_args!(
                "The request is larger than {} MiB",
                MAX_BYTES >> 20
            )));
        }
        let frame = timeout_at(deadline.min(Instant::now() + MAX_PAUSE), body.frame())
            .await
            .map_err(|_| {
                Cause::SlowRequest.saying(format_args!(
                    "The request body paused for {MAX_PAUSE:?}, or took over {MAX_TIME:?}"
                ))
            })?;
        let broke_off = |error| {
            Cause::InvalidRequest.saying(format_args!("The request body broke off: {error}"))
        };
        match frame
            .transpose()
            .map_err(broke_off)?
            .and_then(|frame| frame.into_data().ok())
        {
            // Most bodies come in one piece, which needs no copy.
            Some(piece) if all.is_empty() && body.is_end_stream() => return Ok(piece),
            Some(piece) => all.extend_from_slice(&piece),
            None => return Ok(all.freeze()),
        }
    }
}

pub fn json_text(body: &[u8]) -> Result<&str, Refusal> {
    let text = str::from_utf8(body)
        .map_err(|why| Cause::MalformedJson.saying(format_args!("The body is not UTF-8: {why}")))?;
    Ok(text.trim_start_matches('\u{feff}'))
}
