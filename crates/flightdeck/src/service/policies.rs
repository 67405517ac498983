//! A workspace's ordered list of rules.

use std::slice;

use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::json::Object;
use arrestor_rules::policy::PolicySpec;
use arrestor_rules::policy::trial::Trial;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Service;
use super::change::{Changed, Options, Saving, already_has};
use crate::error::{Error, Result};
use crate::parameters::optional;
use crate::store::edit::Part;
use crate::store::listing::List;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Placement {
    /// The rule's place in the list, counted from 1. Left out, a new rule comes last, and one that
    /// exists stays where it is.
    #[serde(deserialize_with = "optional")]
    #[schemars(range(min = 1))]
    position: Option<usize>,
}

impl Placement {
    /// Puts a rule into the list in place of any with its id, and returns its index.
    fn put(&self, rules: &mut Vec<PolicySpec>, rule: PolicySpec) -> usize {
        let old_index = rules.iter().position(|other| other.id == rule.id);
        if let Some(index) = old_index {
            rules.remove(index);
        }
        let asked_index = self.position.map(|position| position.saturating_sub(1));
        let index = asked_index.or(old_index).unwrap_or(usize::MAX);
        let index = index.min(rules.len());
        rules.insert(index, rule);
        index
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Example {
    /// The arguments of one more call to try the rule on, as a JSON object.
    arguments: Option<String>,
}

impl Example {
    fn checked_arguments(self) -> Result<Option<String>> {
        if let Some(Err(why)) = self.arguments.as_deref().map(Object::parse) {
            return Err(Error::Invalid(format!(
                "`arguments` must be a JSON object, such as {{\"amount\": 900}}: {why}"
            )));
        }
        Ok(self.arguments)
    }
}

impl Service {
    pub async fn policies(&self, id: &str) -> Result<List<PolicySpec>> {
        Ok(self.workspace(id).await?.rules()?.into())
    }

    pub async fn policy(&self, id: &str, name: &str) -> Result<PolicySpec> {
        let policies = self.policies(id).await?.items;
        let found = policies.into_iter().find(|policy| policy.id == name);
        found.ok_or_else(|| Error::not_in(id, "policy", name))
    }

    /// One sentence for each rule that cannot match as it seems to be meant.
    pub async fn idle_rules(&self, id: &str) -> Result<Vec<String>> {
        self.actor.enter(id)?;
        self.store().idle_rules(id).await
    }

    pub async fn replace_policies(
        &self,
        id: &str,
        policies: Vec<PolicySpec>,
        options: &Options,
    ) -> Result<Changed<List<PolicySpec>>> {
        let spec = spec_with_rules(id, policies);
        let read_back = self.policies(id);
        self.save(&spec, Part::Policies, Saving::InAnyCase, options, read_back)
            .await
    }

    pub async fn save_policy(
        &self,
        id: &str,
        policy: PolicySpec,
        placement: &Placement,
        saving: Saving,
        options: &Options,
    ) -> Result<Changed<PolicySpec>> {
        let name = policy.id.clone();
        let put = |rules: &mut Vec<PolicySpec>| {
            let exists = rules.iter().any(|other| other.id == name);
            if exists && matches!(saving, Saving::OnlyIfNew) {
                return Err(already_has(id, Part::Policy(&name)));
            }
            placement.put(rules, policy);
            Ok(())
        };
        self.alter_rules(id, &name, options, put, self.policy(id, &name))
            .await
    }

    pub async fn delete_policy(
        &self,
        id: &str,
        name: &str,
        options: &Options,
    ) -> Result<Changed<List<PolicySpec>>> {
        let remove = |rules: &mut Vec<PolicySpec>| {
            let index = rules.iter().position(|rule| rule.id == name);
            rules.remove(index.ok_or_else(|| Error::not_in(id, "policy", name))?);
            Ok(())
        };
        self.alter_rules(id, name, options, remove, self.policies(id))
            .await
    }

    /// Changes the rule `name` by applying `alter` to the list, as that is under the lock.
    async fn alter_rules<T>(
        &self,
        id: &str,
        name: &str,
        options: &Options,
        alter: impl FnOnce(&mut Vec<PolicySpec>) -> Result<()>,
        read_back: impl Future<Output = Result<T>>,
    ) -> Result<Changed<T>> {
        let mut save = self.begin(id, Part::Policy(name), options).await?;
        let mut rules = save.edit.policies(id).await?;
        alter(&mut rules)?;

        let spec = spec_with_rules(id, rules);
        self.check_specs(slice::from_ref(&spec))?;
        save.edit.apply(&spec, false).await?;
        save.commit(read_back).await
    }

    /// Reports what a rule would have done to recent calls, and saves nothing.
    pub async fn try_policy(
        &self,
        id: &str,
        policy: PolicySpec,
        placement: &Placement,
        example: Example,
    ) -> Result<Trial> {
        let mut rules = self.policies(id).await?.items;
        let mut evidence = self.store().trial_evidence(id).await?;
        evidence.example = example.checked_arguments()?;
        let index = placement.put(&mut rules, policy);

        let run = move || Trial::run(&rules[index], &rules[..index], &evidence);
        let trial = tokio::task::spawn_blocking(run).await;
        trial
            .expect("a trial does not panic")
            .map_err(Error::Invalid)
    }
}

fn spec_with_rules(workspace_id: &str, rules: Vec<PolicySpec>) -> WorkspaceSpec {
    WorkspaceSpec {
        policies: Some(rules),
        ..WorkspaceSpec::named(workspace_id.into())
    }
}
