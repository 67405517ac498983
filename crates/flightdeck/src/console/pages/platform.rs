//! Workspaces, users and admin tokens.

use arrestor_rules::roles::Role;
use arrestor_rules::settings::RECOMMENDED;
use serde_json::Value;

use super::prelude::*;
use crate::console::setting_fields;
use crate::store::principals::{Kind, Principal};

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
    Ok(render(&Users {
        request: &request,
        sections: [users, tokens],
    }))
}
