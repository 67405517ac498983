//! The fleet's time, which is the database's clock.
//!
//! The signed list tells that time, and this process's uptime carries it on between polls. Every
//! verdict and record takes its time from here, so a machine whose own clock is wrong changes none.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use arrestor_rules::Time;
use chrono::{TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// This gateway's estimate of the fleet's time.
pub struct Clock {
    started: Instant,
    /// The fleet's time at `started`, in microseconds.
    start_us: AtomicI64,
    /// How much earlier than `now` the true time might be, until Flightdeck has told the time.
    uncertainty: TimeDelta,
    is_set: AtomicBool,
}

/// What one run knew of the time, for the next one.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reading {
    /// A time that the fleet had certainly reached.
    pub reached: Time,
    /// How far the machine's clock was ahead.
    pub skew_ms: i64,
}

impl Clock {
    /// Starts the clock from the last run's reading. Until Flightdeck answers, only the machine's
    /// clock can say for how long no gateway ran here.
    pub fn resume(last_run: Reading, machine_time: Time) -> Self {
        let estimate = machine_time - TimeDelta::milliseconds(last_run.skew_ms);
        let start = estimate.max(last_run.reached);
        Self {
            started: Instant::now(),
            start_us: start.timestamp_micros().into(),
            uncertainty: start - last_run.reached,
            is_set: false.into(),
        }
    }

    pub fn now(&self) -> Time {
        let start_us = self.start_us.load(Ordering::Relaxed);
        let now_us = start_us + self.started.elapsed().as_micros() as i64;
        Time::from_timestamp_micros(now_us).unwrap_or_default()
    }

    /// A time that has certainly come. A protection, such as a kill, expires only by this time.
    pub fn earliest(&self) -> Time {
        let uncertainty = self.uncertainty();
        self.now() - uncertainty
    }

    /// Returns the start and the length, in milliseconds, of something in the cluster that should
    /// last for `length`.
    ///
    /// While the time is uncertain, the span starts earlier and lasts longer. So it neither ends
    /// early itself nor ends what other gateways have begun.
    pub fn span_ms(&self, length: Duration) -> (i64, i64) {
        let uncertainty = self.uncertainty();
        let start_ms = (self.now() - uncertainty).timestamp_millis();
        let length_ms = length.as_millis() as i64 + uncertainty.num_milliseconds();
        (start_ms, length_ms)
    }

    /// Whether Flightdeck has told the time in this run.
    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    fn uncertainty(&self) -> TimeDelta {
        if self.is_set() {
            TimeDelta::zero()
        } else {
            self.uncertainty
        }
    }

    /// Takes the time from the answer to a poll. The clock moves only as far as that answer proves it wrong.
    pub fn set(&self, issued_at: Time, asked_at: Instant) {
        let now = self.now();
        let corrected = now.clamp(issued_at, issued_at + asked_at.elapsed());
        let correction_us = corrected.timestamp_micros() - now.timestamp_micros();
        self.start_us.fetch_add(correction_us, Ordering::Relaxed);
        self.is_set.store(true, Ordering::Release);
    }

    /// How far the machine's clock is ahead, to a tenth of a second. It is `None` until Flightdeck
    /// has told the time.
    pub fn skew_ms(&self) -> Option<i64> {
        let tenths = (self.reading().skew_ms as f64 / 100.0).round() as i64;
        self.is_set().then_some(tenths * 100)
    }

    /// What to save for the next run.
    pub fn reading(&self) -> Reading {
        Reading {
            reached: self.earliest(),
            skew_ms: (Utc::now() - self.now()).num_milliseconds(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: i64) -> Time {
        Time::from_timestamp(seconds, 0).unwrap()
    }

    async fn wait(seconds: u64) {
        tokio::time::advance(Duration::from_secs(seconds)).await;
    }

    #[tokio::test(start_paused = true)]
    async fn it_follows_the_database_whether_the_machine_is_fast_or_slow() {
        for machine_time in [at(1600), at(400)] {
            let clock = Clock::resume(Reading::default(), machine_time);
            clock.set(at(1000), Instant::now());
            wait(5).await;
            assert_eq!((clock.now(), clock.earliest()), (at(1005), at(1005)));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_answer_does_not_move_a_clock_that_is_right() {
        let clock = Clock::resume(Reading::default(), at(1000));
        let asked_at = Instant::now();
        wait(3).await;
        clock.set(at(1001), asked_at);
        assert_eq!(clock.now(), at(1003));
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_restart_only_uptime_is_certain_until_flightdeck_answers() {
        let last_run = Reading {
            reached: at(1000),
            skew_ms: 600_000,
        };
        let clock = Clock::resume(last_run, at(1650));
        wait(5).await;
        assert_eq!((clock.now(), clock.earliest()), (at(1055), at(1005)));
        assert_eq!(clock.span_ms(Duration::from_secs(15)), (1_005_000, 65_000));
        assert_eq!(clock.skew_ms(), None);

        assert_eq!(Clock::resume(last_run, at(0)).now(), at(1000));
    }
}
