//! Ends a relay's waits when they must not go on: for a stop, a caller who has gone, or a deadline.

use std::pin::{Pin, pin};
use std::time::Duration;

use arrestor_net::server::WRITE_TIMEOUT;
use arrestor_rules::call::SessionId;
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep_until, timeout};

use crate::admission::Gate;
use crate::auth::Principal;
use crate::dispatch::{Conduct, Outlet, WhenCallerLeaves, WhenStopped};

/// Some clients give up on a response whose head takes a minute, and some proxies on a quiet one.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(15);

pub struct Watch<'a> {
    gate: &'a Gate,
    principal: &'a Principal,
    session: Option<&'a SessionId>,
    conduct: Conduct,
    outlet: &'a Outlet,
    stops: watch::Receiver<()>,
    /// Set for the next keep-alive, or for any deadline before that.
    timer: Pin<Box<Sleep>>,
    keep_alive_at: Instant,
    /// A call with no caller ends at this time, however busy its upstream seems.
    deadline_without_caller: Instant,
    is_stream: bool,
    has_caller: bool,
    has_intervened: bool,
}

pub enum Waited<T> {
    Done(T),
    KeepAliveIsDue,
}

impl<'a> Watch<'a> {
    pub fn new(
        gate: &'a Gate,
        principal: &'a Principal,
        session: Option<&'a SessionId>,
        conduct: Conduct,
        outlet: &'a Outlet,
    ) -> Self {
        let now = Instant::now();
        let keep_alive_at = now + KEEP_ALIVE_INTERVAL;
        Self {
            gate,
            principal,
            session,
            conduct,
            outlet,
            stops: gate.containment.subscribe(),
            timer: Box::pin(sleep_until(keep_alive_at)),
            keep_alive_at,
            deadline_without_caller: now + principal.workspace.settings.upstream_timeout,
            is_stream: false,
            has_caller: true,
            has_intervened: false,
        }
    }

    /// Whether it was the watch that ended the reply, so that the upstream may still be at work.
    pub fn has_intervened(&self) -> bool {
        self.has_intervened
    }

    /// Notes that the reply is a stream, to which more rules apply.
    pub fn note_stream(&mut self) -> Result<(), Refusal> {
        self.is_stream = true;
        self.check()
    }

    /// Waits for `work`. It can be resumed after a keep-alive.
    pub async fn during<T>(
        &mut self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<Waited<T>, Refusal> {
        loop {
            tokio::select! {
                biased;
                done = &mut work => return Ok(Waited::Done(done)),
                _ = self.stops.changed() => {}
                () = self.outlet.caller_leaves(), if self.has_caller => self.has_caller = false,
                () = &mut self.timer => {}
            }
            let is_keep_alive_due = self.take_keep_alive();
            self.check()?;
            if is_keep_alive_due {
                return Ok(Waited::KeepAliveIsDue);
            }
        }
    }

    /// Sends a chunk to the caller. One who takes nothing for too long counts as gone.
    pub async fn send(&mut self, chunk: Bytes) -> Result<(), Refusal> {
        if !self.has_caller {
            return Ok(());
        }
        let Err(chunk) = self.outlet.try_send(chunk) else {
            return Ok(());
        };
        let limit = self
            .principal
            .workspace
            .settings
            .upstream_timeout
            .min(WRITE_TIMEOUT);
        let mut sending = pin!(timeout(limit, self.outlet.send(chunk)));
        loop {
            match self.during(sending.as_mut()).await? {
                Waited::Done(Ok(())) => return Ok(()),
                Waited::Done(Err(_too_slow)) => {
                    self.has_caller = false;
                    return self.check();
                }
                Waited::KeepAliveIsDue => {}
            }
        }
    }

    /// Returns whether the caller has heard nothing for an interval, and starts the next one.
    fn take_keep_alive(&mut self) -> bool {
        if let Some(sent_at) = self.outlet.last_sent_at() {
            self.keep_alive_at = self.keep_alive_at.max(sent_at + KEEP_ALIVE_INTERVAL);
        }
        let now = Instant::now();
        let is_due = self.keep_alive_at <= now;
        if is_due {
            self.keep_alive_at = now + KEEP_ALIVE_INTERVAL;
        }
        is_due
    }

    /// Refuses if the reply must end now. Otherwise sets the timer for the next look.
    fn check(&mut self) -> Result<(), Refusal> {
        let mut next_look = self.keep_alive_at;
        let checked = self
            .check_stops(&mut next_look)
            .and_then(|()| self.check_caller(&mut next_look));
        self.has_intervened = checked.is_err();
        self.timer.as_mut().reset(next_look);
        checked
    }

    fn check_stops(&self, next_look: &mut Instant) -> Result<(), Refusal> {
        let session = match self.conduct.when_stopped {
            WhenStopped::EndsIfInterrupted | WhenStopped::StreamEnds => self.session,
            WhenStopped::StreamEndsWithCaller => None,
        };
        if let Some(stop) = self.gate.interruption(self.principal, session) {
            return Err(stop);
        }
        if !self.is_stream || self.conduct.when_stopped == WhenStopped::EndsIfInterrupted {
            return Ok(());
        }

        let current = self.gate.screen_again(self.principal, session)?;
        // A token's expiry ends the streams on which its caller only listens, and can listen anew.
        let outlasts_token =
            current.token.is_some() && self.conduct.when_stopped == WhenStopped::StreamEnds;
        if let Some(expires_at) = current.expires_at
            && !outlasts_token
        {
            let Ok(time_left) = (expires_at - self.gate.now()).to_std() else {
                return Err(Cause::InvalidKey.saying("The token or key has expired"));
            };
            *next_look = (*next_look).min(Instant::now() + time_left.min(KEEP_ALIVE_INTERVAL));
        }
        Ok(())
    }

    fn check_caller(&self, next_look: &mut Instant) -> Result<(), Refusal> {
        if self.has_caller {
            return Ok(());
        }
        let ends_with_caller = match self.conduct.when_caller_leaves {
            WhenCallerLeaves::CallRunsOn => false,
            WhenCallerLeaves::StreamEnds => self.is_stream,
            WhenCallerLeaves::CallEnds => true,
        };
        if ends_with_caller {
            return Err(Cause::Cancelled.saying("The caller left, or stopped reading"));
        }
        if self.deadline_without_caller <= Instant::now() {
            return Err(Cause::OutcomeUnknown.saying(
                "The caller is gone, and the call has run for the workspace's `upstream.timeout-seconds`",
            ));
        }
        *next_look = (*next_look).min(self.deadline_without_caller);
        Ok(())
    }
}
