//! Workspaces, users, admin tokens and sign-ins.

use arrestor_rules::roles::{Grant, Role};
use arrestor_rules::settings::RECOMMENDED;
use serde_json::Value;

use super::prelude::*;
use crate::console::setting_fields;
use crate::store::principals::{Kind, Principal};
use crate::store::sign_ins::SignIn;

#[derive(Template)]
#[template(path = "workspaces.html")]
struct Workspaces<'a> {
    request: &'a PageRequest,
    /// The recommended settings, as the API takes them.
    recommended: Value,
    /// Each of them as a label and a value.
    recommended_in_words: Vec<(&'static str, &'static str)>,
}

pub async fn workspaces(request: PageRequest) -> Page {
    let in_words = |(key, value)| {
        let field = setting_fields::field(key).expect("every setting has a field");
        let mut options = field.options().into_iter();
        let label = options
            .find(|(option, _)| *option == value)
            .map(|(_, label)| label);
        (field.label.as_str(), label.unwrap_or(value))
    };
    Ok(render(&Workspaces {
        request: &request,
        recommended: Value::from_iter(RECOMMENDED),
        recommended_in_words: RECOMMENDED.map(in_words).into(),
    }))
}

#[derive(Template)]
#[template(path = "users.html")]
struct Users<'a> {
    request: &'a PageRequest,
    sections: [Section; 2],
    /// By name, so that those of one person are together.
    sign_ins: Vec<SignIn>,
}

/// Lists roles, as in `admin in acme, reviewer in globex`.
fn in_words(roles: &[Grant]) -> String {
    let describe = |grant: &Grant| {
        let workspace = grant.workspace_id.as_deref().unwrap_or("all workspaces");
        format!("{} in {workspace}", grant.role.name())
    };
    Vec::from_iter(roles.iter().map(describe)).join(", ")
}

struct Section {
    heading: &'static str,
    noun: &'static str,
    name_label: &'static str,
    principals: Vec<Principal>,
}

pub async fn users(request: PageRequest) -> Page {
    let list = async |kind| {
        let service = &request.service;
        service.principals(kind, None, &Paging::ALL).await
    };
    let users = Section {
        heading: "Users",
        noun: "user",
        name_label: "Email",
        principals: list(Kind::User).await?.items,
    };
    let tokens = Section {
        heading: "Tokens",
        noun: "token",
        name_label: "Name",
        principals: list(Kind::Token).await?.items,
    };
    let mut sign_ins = request.service.sign_ins(&Paging::ALL).await?.items;
    sign_ins.sort_by_key(|sign_in| sign_in.name.to_lowercase());
    Ok(render(&Users {
        request: &request,
        sections: [users, tokens],
        sign_ins,
    }))
}
