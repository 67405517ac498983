//! Install-wide settings: Flightdeck's `--config` file.

use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde_json::{Map, Value};

use super::value::{as_list, duration, names, number, switch};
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

/// How loops are detected. A workspace may override some of it.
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
    /// The role that each OIDC group grants.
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

/// Every install-wide setting.
const CATALOGUE: &[Setting<InstallSettings>] = &[
    (
        "gateway.agentic.loop-detection.enabled",
        |settings, value| {
            settings.loops.enabled = switch(value)?;
            Ok(())
        },
    ),
    (
        "gateway.agentic.loop-detection.auto-kill",
        |settings, value| {
            settings.loops.auto_kill = switch(value)?;
            Ok(())
        },
    ),
    (
        "gateway.agentic.loop-detection.repetition-threshold",
        |settings, value| {
            settings.loops.thresholds.repetitions = number(value, 2..=MAX_HISTORY_SIZE)?;
            Ok(())
        },
    ),
    (
        "gateway.agentic.loop-detection.cycle-max-length",
        |settings, value| {
            settings.loops.thresholds.cycle_max_length = number(value, 2..=100)?;
            Ok(())
        },
    ),
    (
        "gateway.agentic.loop-detection.cycle-repetitions",
        |settings, value| {
            settings.loops.thresholds.cycle_repetitions = number(value, 2..=MAX_HISTORY_SIZE)?;
            Ok(())
        },
    ),
    (
        "gateway.agentic.loop-detection.max-calls-per-minute",
        |settings, value| {
            settings.loops.thresholds.calls_per_minute = number(value, 1..=MAX_CALLS_PER_MINUTE)?;
            Ok(())
        },
    ),
    (
        "gateway.agentic.loop-detection.history-size",
        |settings, value| {
            settings.loops.thresholds.history_size = number(value, 2..=MAX_HISTORY_SIZE)?;
            Ok(())
        },
    ),
    (
        "gateway.agentic.loop-detection.history-ttl",
        |settings, value| {
            settings.loops.history_ttl = duration(
                value,
                Duration::from_secs(1)..=Duration::from_hours(24 * 30),
            )?;
            Ok(())
        },
    ),
    (
        "gateway.agentic.loop-detection.cluster-timeout",
        |settings, value| {
            settings.loops.cluster_timeout =
                duration(value, Duration::from_millis(1)..=Duration::from_mins(1))?;
            Ok(())
        },
    ),
    ("gateway.revocations.poll-interval", |settings, value| {
        settings.poll_interval =
            duration(value, Duration::from_millis(50)..=Duration::from_hours(1))?;
        Ok(())
    }),
    ("gateway.revocations.push", |settings, value| {
        settings.push = switch(value)?;
        Ok(())
    }),
    ("gateway.revocations.stale-after", |settings, value| {
        settings.stale_after = duration(
            value,
            Duration::from_millis(100)..=Duration::from_hours(24 * 30),
        )?;
        Ok(())
    }),
    ("outbound.allow-cidrs", |settings, value| {
        settings.allow_cidrs = ranges(value)?;
        Ok(())
    }),
    (OIDC_ROLES, |settings, value| {
        settings.oidc_roles = grants(value)?;
        Ok(())
    }),
];

/// Reads the mapping from OIDC groups to roles.
fn grants(value: &mut Value) -> Result<Arc<[(String, Grant)]>, String> {
    const FORM: &str = "maps each group to ROLE or ROLE:WORKSPACE, as in `payments: admin:acme`";

    let mut grants = Vec::new();
    for (group, roles) in value.as_object().ok_or(FORM)? {
        let invalid = |why: &str| format!("{FORM}, and for `{group}` {why}");
        for item in as_list(roles) {
            let text = item.as_str().ok_or_else(|| invalid("it is no text"))?;
            for role in text.split(',') {
                let grant = Grant::parse(role.trim()).map_err(|why| invalid(&why))?;
                grants.push((group.clone(), grant));
            }
        }
    }
    Ok(grants.into())
}

/// Reads a list of address ranges in CIDR notation.
fn ranges(value: &mut Value) -> Result<Arc<[IpNet]>, String> {
    let range = |text: &String| {
        text.parse()
            .map_err(|_| format!("has {text:?}, not a range such as 10.0.0.0/8"))
    };
    names(value)?.iter().map(range).collect()
}

/// Rewrites a key that has one of the other loop prefixes to its usual spelling.
fn resolve_alias(key: String) -> String {
    for alias in LOOP_PREFIX_ALIASES {
        if let Some(name) = key.strip_prefix(alias) {
            return format!("{LOOP_PREFIX}{name}");
        }
    }
    key
}

/// Whether there are settings under this key.
fn is_heading(key: &str) -> bool {
    let prefix = format!("{key}.");
    InstallSettings::keys()
        .chain(LOOP_PREFIX_ALIASES)
        .any(|known| known.starts_with(&prefix))
}

impl InstallSettings {
    pub fn keys() -> impl Iterator<Item = &'static str> {
        CATALOGUE.iter().map(|setting| setting.0)
    }

    /// How far a URL may lead. It is `confined` if a workspace role set it.
    pub fn reach(&self, confined: bool) -> Reach {
        if confined {
            Reach::Workspace(self.allow_cidrs.clone())
        } else {
            Reach::Platform
        }
    }

    /// Checks a document and returns it in the form that is stored.
    pub fn read(document: &Map<String, Value>) -> Result<Overrides, SettingError> {
        let mut overrides = super::flatten(document, resolve_alias)?;

        // The keys under `oidc.roles` name groups, not settings, so they become one value again.
        let groups: Map<String, Value> = overrides
            .extract_if(.., |key, _| key.starts_with("oidc.roles."))
            .map(|(key, role)| (key[OIDC_ROLES.len() + 1..].to_owned(), role))
            .collect();
        if !groups.is_empty() {
            overrides.insert(OIDC_ROLES.into(), groups.into());
        }

        // A heading whose lines are all commented out reads as null.
        overrides.retain(|key, value| !(value.is_null() && is_heading(key)));

        super::apply(CATALOGUE, &mut Self::default(), &mut overrides)?;
        overrides.retain(|_, value| !value.is_null());
        Self::resolve(&overrides)?;
        Ok(overrides)
    }

    /// Applies the stored settings to the defaults, and checks that they fit together.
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
    /// Refuses a threshold that needs more history than is kept, since its rule would never fire.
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
                    "needs {calls} calls of history, \
                     but `{LOOP_PREFIX}history-size` is {history_size}"
                ),
            }),
            None => Ok(()),
        }
    }
}
