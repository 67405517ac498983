//! Install-wide settings: Flightdeck's `--config` file.

use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde_json::{Map, Value};

use super::value::{duration, names, number, switch};
use super::{Overrides, Setting, SettingError};
use crate::address::Reach;
use crate::loops::Thresholds;
use crate::roles::Grant;

pub(super) const MAX_HISTORY_SIZE: u32 = 10_000;
pub(super) const MAX_CALLS_PER_MINUTE: u32 = 100_000_000;
const OIDC_ROLES: &str = "oidc.roles";
const LOOP_PREFIX: &str = "gateway.agentic.loop-detection.";
const LOOP_PREFIX_ALIASES: [&str; 2] = [
    "dvara.mcp-gateway.agentic.loop-detection.",
    "dvara.agentic.loop-detection.",
];

#[derive(Clone, Copy, Debug)]
pub struct LoopSettings {
    pub enabled: bool,
    pub auto_kill: bool,
    pub thresholds: Thresholds,
    pub history_ttl: Duration,
    pub cluster_timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct InstallSettings {
    pub loops: LoopSettings,
    pub poll_interval: Duration,
    pub push: bool,
    pub stale_after: Duration,
    /// The private ranges that a URL set by a workspace role may lead to.
    allow_cidrs: Arc<[IpNet]>,
    /// By group.
    pub oidc_roles: Arc<[(String, Grant)]>,
}

impl Default for InstallSettings {
    fn default() -> Self {
        Self {
            loops: LoopSettings {
                enabled: true,
                auto_kill: false,
                thresholds: Thresholds::default(),
                history_ttl: Duration::from_hours(24),
                cluster_timeout: Duration::from_millis(50),
            },
            poll_interval: Duration::from_secs(5),
            push: true,
            stale_after: Duration::from_mins(5),
            allow_cidrs: Arc::default(),
            oidc_roles: Arc::default(),
        }
    }
}

const CATALOGUE: &[Setting<InstallSettings>] = &[
    ("gateway.agentic.loop-detection.enabled", |s, v| {
        switch(v).map(|on| s.loops.enabled = on)
    }),
    ("gateway.agentic.loop-detection.auto-kill", |s, v| {
        switch(v).map(|on| s.loops.auto_kill = on)
    }),
    (
        "gateway.agentic.loop-detection.repetition-threshold",
        |s, v| number(v, 2..=MAX_HISTORY_SIZE).map(|n| s.loops.thresholds.repetitions = n),
    ),
    ("gateway.agentic.loop-detection.cycle-max-length", |s, v| {
        number(v, 2..=100).map(|n| s.loops.thresholds.cycle_max_length = n)
    }),
    (
        "gateway.agentic.loop-detection.cycle-repetitions",
        |s, v| number(v, 2..=MAX_HISTORY_SIZE).map(|n| s.loops.thresholds.cycle_repetitions = n),
    ),
    (
        "gateway.agentic.loop-detection.max-calls-per-minute",
        |s, v| number(v, 1..=MAX_CALLS_PER_MINUTE).map(|n| s.loops.thresholds.calls_per_minute = n),
    ),
    ("gateway.agentic.loop-detection.history-size", |s, v| {
        number(v, 2..=MAX_HISTORY_SIZE).map(|n| s.loops.thresholds.history_size = n)
    }),
    ("gateway.agentic.loop-detection.history-ttl", |s, v| {
        duration(v, Duration::from_secs(1)..=Duration::from_hours(24 * 30))
            .map(|d| s.loops.history_ttl = d)
    }),
    ("gateway.agentic.loop-detection.cluster-timeout", |s, v| {
        duration(v, Duration::from_millis(1)..=Duration::from_mins(1))
            .map(|d| s.loops.cluster_timeout = d)
    }),
    ("gateway.revocations.poll-interval", |s, v| {
        duration(v, Duration::from_millis(50)..=Duration::from_hours(1))
            .map(|d| s.poll_interval = d)
    }),
    ("gateway.revocations.push", |s, v| {
        switch(v).map(|on| s.push = on)
    }),
    ("gateway.revocations.stale-after", |s, v| {
        duration(
            v,
            Duration::from_millis(100)..=Duration::from_hours(24 * 30),
        )
        .map(|d| s.stale_after = d)
    }),
    ("outbound.allow-cidrs", |s, v| {
        ranges(v).map(|ranges| s.allow_cidrs = ranges)
    }),
    (OIDC_ROLES, |s, v| {
        grants(v).map(|grants| s.oidc_roles = grants)
    }),
];

fn grants(value: &mut Value) -> Result<Arc<[(String, Grant)]>, String> {
    const FORM: &str = "maps each group to ROLE or ROLE:WORKSPACE, as in `payments: admin:acme`";
    let grant = |(group, role): (&String, &Value)| {
        let grant = role
            .as_str()
            .ok_or("it is no text".into())
            .and_then(Grant::parse);
        Ok((
            group.clone(),
            grant.map_err(|why| format!("{FORM}, and for `{group}` {why}"))?,
        ))
    };
    value.as_object().ok_or(FORM)?.iter().map(grant).collect()
}

fn ranges(value: &mut Value) -> Result<Arc<[IpNet]>, String> {
    let range = |text: &String| {
        text.parse()
            .map_err(|_| format!("has {text:?}, not a range such as 10.0.0.0/8"))
    };
    names(value)?.iter().map(range).collect()
}

impl InstallSettings {
    pub fn keys() -> impl Iterator<Item = &'static str> {
        CATALOGUE.iter().map(|setting| setting.0)
    }

    pub fn reach(&self, confined: bool) -> Reach {
        if confined {
            Reach::Workspace(self.allow_cidrs.clone())
        } else {
            Reach::Platform
        }
    }

    /// Checks a document and returns it in the form that is stored.
    pub fn read(document: &Map<String, Value>) -> Result<Overrides, SettingError> {
        let respell = |key: String| match LOOP_PREFIX_ALIASES
            .iter()
            .find_map(|alias| key.strip_prefix(alias))
        {
            Some(name) => format!("{LOOP_PREFIX}{name}"),
            None => key,
        };
        let mut overrides = super::flatten(document, respell)?;
        // Its keys are names of groups, not of settings.
        let groups = overrides.extract_if(.., |key, _| key.starts_with("oidc.roles."));
        let groups = Map::from_iter(
            groups.map(|(key, role)| (key[OIDC_ROLES.len() + 1..].to_owned(), role)),
        );
        overrides.extend((!groups.is_empty()).then(|| (OIDC_ROLES.into(), groups.into())));
        // A heading whose lines are all commented out reads as null.
        overrides.retain(|key, value| {
            let heading = format!("{key}.");
            !(value.is_null()
                && Self::keys()
                    .chain(LOOP_PREFIX_ALIASES)
                    .any(|known| known.starts_with(&heading)))
        });
        super::apply(CATALOGUE, &mut Self::default(), &mut overrides)?;
        overrides.retain(|_, value| !value.is_null());
        Self::resolve(&overrides).map(|_| overrides)
    }

    pub fn resolve(stored: &Overrides) -> Result<Self, SettingError> {
        let mut settings = Self::default();
        super::apply(CATALOGUE, &mut settings, &mut stored.clone())?;
        settings.loops.check(LOOP_PREFIX)?;
        if settings.stale_after <= settings.poll_interval {
            let problem = "must be longer than `poll-interval`".into();
            return Err(SettingError::Invalid {
                key: "gateway.revocations.stale-after".into(),
                problem,
            });
        }
        Ok(settings)
    }
}

impl LoopSettings {
    /// A rule that needs more history than is kept would never fire.
    pub(super) fn check(&self, prefix: &str) -> Result<(), SettingError> {
        let Thresholds {
            repetitions,
            cycle_max_length,
            cycle_repetitions,
            history_size,
            ..
        } = self.thresholds;
        let needs = [
            ("repetition-threshold", repetitions),
            ("cycle-repetitions", cycle_max_length * cycle_repetitions),
        ];
        match needs.into_iter().find(|(_, calls)| *calls > history_size) {
            Some((name, calls)) => Err(SettingError::Invalid {
                key: format!("{prefix}{name}"),
                problem: format!(
                    "needs {calls} calls of history, but `{LOOP_PREFIX}history-size` is {history_size}"
                ),
            }),
            None => Ok(()),
        }
    }
}
