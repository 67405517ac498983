//! The form of a workspace's settings.

use arrestor_rules::settings::{InstallSettings, Overrides};

use super::prelude::*;
use crate::console::setting_fields::{Control, GROUPS, Group};
use crate::store::tag::Tag;

#[derive(Template)]
#[template(path = "settings.html")]
struct Form<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    groups: &'static [Group],
    own: Overrides,
    install: InstallSettings,
}

pub async fn form(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    Ok(render(&Form {
        request: &request,
        workspace_id: &id,
        groups: &GROUPS,
        own: request.service.workspace(&id).await?.settings,
        install: request.service.install_settings().await?,
    }))
}
