//! An A2A agent.

use std::time::Duration;

use arrestor_rules::refusal::Refusal;
use http::Uri;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Upstream;

const SKILLS_TRUSTED_FOR: Duration = Duration::from_mins(1);

pub struct Agent {
    pub upstream: Upstream,
    /// The ids of the skills on its card, and when that was read.
    skills: Mutex<Option<(Vec<String>, Instant)>>,
}

impl Agent {
    pub fn new(upstream: Upstream) -> Self {
        Self {
            upstream,
            skills: Mutex::default(),
        }
    }

    /// Requests go to the registered URL, whatever the agent's card says.
    pub fn uri(&self, query: Option<&str>) -> Result<Uri, Refusal> {
        self.upstream.uri_with(self.upstream.uri.path(), query)
    }

    /// The skills on its card, if that was read lately.
    pub fn known_skills(&self) -> Option<Vec<String>> {
        match &*self.skills.lock() {
            Some((skills, read_at)) if read_at.elapsed() < SKILLS_TRUSTED_FOR => {
                Some(skills.clone())
            }
            _ => None,
        }
    }

    pub fn learn_skills(&self, skills: Vec<String>) {
        *self.skills.lock() = Some((skills, Instant::now()));
    }
}
