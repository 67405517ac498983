//! A workspace's settings, on top of the install-wide ones.

use std::time::Duration;

use serde_json::{Map, Value};
use wildmatch::WildMatch;

use super::install::{MAX_CALLS_PER_MINUTE, MAX_HISTORY_SIZE};
use super::value::{choice, dollars, names, number, patterns, switch};
use super::{InstallSettings, LoopSettings, Overrides, Setting, SettingError};
use crate::approval::{ApprovalRules, DefaultAction, Links};
use crate::budget::{Budget, Meter};
use crate::content::{self, ContentRules};
use crate::loops::Matching;
use crate::text::{check_pasted, check_quotes};

const MAX_APPROVAL_SECONDS: u32 = 7 * 24 * 3600;

/// What becomes of a call that names no session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenMissing {
    Transport,
    Key,
    Untracked,
    Refuse,
}

#[derive(Clone, Debug)]
pub struct WorkspaceSettings {
    pub loops: LoopSettings,
    pub matching: Matching,
    pub observes_loops: bool,
    pub approval: ApprovalRules,
    pub when_missing: WhenMissing,
    pub max_delegation_depth: u32,
    pub budget: Budget,
    /// What is reserved for a model call that sets no limit of its own.
    pub default_output_tokens: u32,
    pub content: ContentRules,
    /// How long an upstream may say nothing before a call's outcome counts as unknown.
    pub upstream_timeout: Duration,
    pub refuse_when_stale: bool,
    pub fsync_intent: bool,
}

const CATALOGUE: &[Setting<WorkspaceSettings>] = &[
    ("agentic.loop-detection.enabled", |s, v| {
        switch(v).map(|on| s.loops.enabled = on)
    }),
    ("agentic.loop-detection.auto-kill", |s, v| {
        switch(v).map(|on| s.loops.auto_kill = on)
    }),
    ("agentic.loop-detection.repetition-threshold", |s, v| {
        number(v, 2..=MAX_HISTORY_SIZE).map(|n| s.loops.thresholds.repetitions = n)
    }),
    ("agentic.loop-detection.max-calls-per-minute", |s, v| {
        number(v, 1..=MAX_CALLS_PER_MINUTE).map(|n| s.loops.thresholds.calls_per_minute = n)
    }),
    ("agentic.loop-detection.match", |s, v| {
        choice(v, &[("tool", false), ("progress", true)])
            .map(|progress| s.matching.by_progress = Some(progress))
    }),
    ("agentic.loop-detection.mode", |s, v| {
        choice(v, &[("enforce", false), ("observe", true)])
            .map(|observe| s.observes_loops = observe)
    }),
    ("agentic.loop-detection.polling-tools", |s, v| {
        tool_globs(v).map(|globs| s.matching.polling_tools = globs)
    }),
    ("approval.required-tools", |s, v| {
        tool_globs(v).map(|globs| s.approval.tools = globs)
    }),
    ("approval.required-servers", |s, v| {
        exact_ids(v).map(|ids| s.approval.servers = ids)
    }),
    ("approval.required-agents", |s, v| {
        exact_ids(v).map(|ids| s.approval.agents = ids)
    }),
    ("approval.required-skills", |s, v| {
        tool_globs(v).map(|globs| s.approval.skills = globs)
    }),
    ("approval.timeout-seconds", |s, v| {
        number(v, 1..=MAX_APPROVAL_SECONDS).map(|n| s.approval.timeout_seconds = n)
    }),
    ("approval.default-action", |s, v| {
        choice(
            v,
            &[
                ("deny", DefaultAction::Deny),
                ("approve", DefaultAction::Approve),
            ],
        )
        .map(|action| s.approval.default_action = action)
    }),
    ("approval.max-hold-seconds", |s, v| {
        number(v, 0..=MAX_APPROVAL_SECONDS)
            .map(|n| s.approval.max_hold = Some(Duration::from_secs(n.into())))
    }),
    ("approval.max-open-per-key", |s, v| {
        number(v, 1..=100_000).map(|n| s.approval.max_open_per_key = n)
    }),
    ("approval.links", |s, v| {
        choice(
            v,
            &[
                ("anonymous", Links::Anonymous),
                ("sign-in", Links::SignIn),
                ("off", Links::Off),
            ],
        )
        .map(|links| s.approval.links = links)
    }),
    ("session.when-missing", |s, v| {
        use WhenMissing::*;
        choice(
            v,
            &[
                ("transport", Transport),
                ("key", Key),
                ("untracked", Untracked),
                ("refuse", Refuse),
            ],
        )
        .map(|choice| s.when_missing = choice)
    }),
    ("a2a.max-delegation-depth", |s, v| {
        number(v, 1..=50).map(|n| s.max_delegation_depth = n)
    }),
    ("budget.session-calls", |s, v| {
        number(v, 0..=u32::MAX).map(|n| s.budget.set(Meter::SessionCalls, n.into()))
    }),
    ("budget.session-usd", |s, v| {
        dollars(v).map(|cap| s.budget.set(Meter::SessionUsd, cap))
    }),
    ("budget.daily-usd", |s, v| {
        dollars(v).map(|cap| s.budget.set(Meter::DailyUsd, cap))
    }),
    ("budget.monthly-usd", |s, v| {
        dollars(v).map(|cap| s.budget.set(Meter::MonthlyUsd, cap))
    }),
    ("budget.default-output-tokens", |s, v| {
        number(v, 1..=10_000_000).map(|n| s.default_output_tokens = n)
    }),
    ("pii.action", |s, v| {
        choice(v, &content::ACTIONS).map(|action| s.content.pii = action)
    }),
    ("pii.types", |s, v| {
        names(v)
            .and_then(content::pii_types)
            .map(|types| s.content.pii_types = Some(types))
    }),
    ("pii.patterns", |s, v| {
        patterns(v).map(|own| s.content.pii_patterns = own)
    }),
    ("guardrail.action", |s, v| {
        choice(v, &content::ACTIONS[..3]).map(|action| s.content.guardrail = action)
    }),
    ("guardrail.patterns", |s, v| {
        patterns(v).map(|own| s.content.guardrail_patterns = own)
    }),
    ("upstream.timeout-seconds", |s, v| {
        number(v, 1..=24 * 3600).map(|n| s.upstream_timeout = Duration::from_secs(n.into()))
    }),
    ("revocations.when-stale", |s, v| {
        choice(v, &[("keep", false), ("refuse", true)]).map(|refuse| s.refuse_when_stale = refuse)
    }),
    ("audit.durability", |s, v| {
        choice(v, &[("process", false), ("fsync", true)]).map(|fsync| s.fsync_intent = fsync)
    }),
];

fn tool_globs(value: &mut Value) -> Result<Vec<WildMatch>, String> {
    let globs = names(value)?;
    match globs.iter().find(|glob| glob.contains("::")) {
        Some(glob) => Err(format!(
            "has the entry {glob:?}: give the bare name, without its server or agent"
        )),
        None => Ok(globs.iter().map(|glob| WildMatch::new(glob)).collect()),
    }
}

fn exact_ids(value: &mut Value) -> Result<Vec<String>, String> {
    let ids = names(value)?;
    match ids.iter().find(|id| id.contains(['*', '?'])) {
        Some(glob) => Err(format!("takes exact ids, not the pattern {glob:?}")),
        None => Ok(ids),
    }
}

impl WorkspaceSettings {
    pub fn keys() -> impl Iterator<Item = &'static str> {
        CATALOGUE.iter().map(|setting| setting.0)
    }

    fn inheriting(install: &InstallSettings) -> Self {
        Self {
            loops: install.loops,
            matching: Matching::default(),
            observes_loops: false,
            approval: ApprovalRules::default(),
            when_missing: WhenMissing::Transport,
            max_delegation_depth: 5,
            budget: Budget::default(),
            default_output_tokens: 4096,
            content: ContentRules::default(),
            upstream_timeout: Duration::from_mins(15),
            refuse_when_stale: false,
            fsync_intent: false,
        }
    }

    /// Checks a change of settings and returns it in the form that is stored.
    pub fn read(document: &Map<String, Value>) -> Result<Overrides, SettingError> {
        let mut overrides = super::flatten(document, |key| key)?;
        super::apply(
            CATALOGUE,
            &mut Self::inheriting(&InstallSettings::default()),
            &mut overrides,
        )?;
        for (key, value) in &overrides {
            let mut entries = value
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str);
            entries
                .try_for_each(if key.ends_with(".patterns") {
                    check_quotes
                } else {
                    check_pasted
                })
                .map_err(|problem| SettingError::Invalid {
                    key: key.clone(),
                    problem,
                })?;
        }
        Ok(overrides)
    }

    pub fn resolve(install: &InstallSettings, stored: &Overrides) -> Result<Self, SettingError> {
        let mut settings = Self::inheriting(install);
        super::apply(CATALOGUE, &mut settings, &mut stored.clone())?;
        settings.loops.check("agentic.loop-detection.")?;
        Ok(settings)
    }
}
