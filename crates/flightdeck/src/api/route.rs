//! One admin route: its handler behind its guard, and its description in OpenAPI.

use std::sync::Arc;

use arrestor_rules::roles::{Need, Role};
use axum::Extension;
use axum::extract::{RawPathParams, Request};
use axum::handler::Handler;
use axum::http::Method;
use axum::middleware::{Next, from_fn};
use axum::routing::{MethodFilter, MethodRouter, on};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::Caller;
use super::input::Params;
use crate::Shared;
use crate::error::Error;

/// A function that generates the schema of one type.
type Describe = fn(&mut SchemaGenerator) -> Schema;

pub struct Route {
    method: Method,
    pub path: String,
    query: String,
    need: Need,
    summary: &'static str,
    pub handler: MethodRouter<Arc<Shared>>,
    body: Option<Describe>,
    response: Option<Describe>,
}

/// Declares a route. `line` has the form `GET /path/{id}?first&second`.
pub fn route<H: Handler<T, Arc<Shared>>, T: 'static>(
    line: &str,
    need: Need,
    summary: &'static str,
    handler: H,
) -> Route {
    let (method, target) = line.split_once(' ').expect("a route has a method");
    let method = method.parse::<Method>().expect("it is a method");
    let (path, query) = target.split_once('?').unwrap_or((target, ""));

    let names_workspace = path.starts_with("/workspaces/");
    // Reading `Params` checks a workspace in the query, also for a route that takes none.
    let guard = move |caller: Caller,
                      path: RawPathParams,
                      _: Params,
                      request: Request,
                      next: Next| async move {
        caller.require(need)?;
        if names_workspace && let Some((_, id)) = path.iter().next() {
            caller.enter(id)?;
        }
        Ok::<_, Error>(next.run(request).await)
    };
    let filter = MethodFilter::try_from(method.clone()).expect("it is a usual method");
    let handler = on(filter, handler.layer(from_fn(guard)));

    Route {
        method,
        path: path.into(),
        query: query.into(),
        need,
        summary,
        handler,
        body: None,
        response: None,
    }
}

impl Route {
    /// Declares the type of the request's body.
    pub fn takes<T: JsonSchema>(self) -> Self {
        Self {
            body: Some(SchemaGenerator::subschema_for::<T>),
            ..self
        }
    }

    /// Declares the type of the response. A route without one responds with JSON Lines.
    pub fn gives<T: JsonSchema>(self) -> Self {
        Self {
            response: Some(SchemaGenerator::subschema_for::<T>),
            ..self
        }
    }

    /// Tells a handler that serves several routes which one this is.
    pub fn about(self, subject: impl Clone + Send + Sync + 'static) -> Self {
        Self {
            handler: self.handler.layer(Extension(subject)),
            ..self
        }
    }

    /// Describes the route as an OpenAPI operation.
    fn operation(&self, schemas: &mut SchemaGenerator) -> Value {
        let in_path = self
            .path
            .split('/')
            .filter_map(|part| Some((part.strip_prefix('{')?.strip_suffix('}')?, "path")));
        let in_query = self.query.split_terminator('&').map(|name| (name, "query"));
        let parameter = |(name, place)| {
            let required = place == "path" || name == "action";
            json!({
                "name": name,
                "in": place,
                "required": required,
                "schema": parameter_schema(name),
            })
        };
        let parameters: Vec<_> = in_path.chain(in_query).map(parameter).collect();
        let roles: Vec<_> = Role::ALL
            .into_iter()
            .filter(|role| role.may(self.need))
            .collect();

        let mut content =
            |describe: Describe| json!({ "application/json": { "schema": describe(schemas) } });
        let response = match self.response {
            Some(describe) => content(describe),
            None => json!({ "application/x-ndjson": {} }),
        };
        let mut operation = json!({
            "summary": self.summary,
            "x-roles": roles,
            "parameters": parameters,
            "responses": {
                "2XX": { "description": "Success", "content": response },
                "default": { "$ref": "#/components/responses/Error" },
            },
        });
        if let Some(body) = self.body {
            operation["requestBody"] = json!({ "content": content(body) });
        }
        operation
    }
}

fn parameter_schema(name: &str) -> Value {
    match name {
        "action" => json!({ "enum": ["approve", "deny"] }),
        "active" | "by_id" | "dry_run" | "interrupt" | "prune" | "wait" => {
            json!({ "type": "boolean" })
        }
        "limit" => json!({ "type": "integer" }),
        _ => json!({ "type": "string" }),
    }
}

/// Builds the OpenAPI file that describes the routes.
pub fn openapi(routes: impl Iterator<Item = Route>) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut schemas = settings.into_generator();
    let mut paths = json!({});
    for route in routes {
        let path = format!("/v1/admin{}", route.path);
        let method = route.method.as_str().to_lowercase();
        paths[path][method] = route.operation(&mut schemas);
    }

    let text = json!({ "type": "string" });
    let error = json!({
        "type": "object",
        "properties": {
            "error": {
                "type": "object",
                "properties": { "message": text, "type": text, "code": text },
            },
        },
    });
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Arrestor admin API", "version": "1" },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            "responses": {
                "Error": {
                    "description": "The cause",
                    "content": { "application/json": { "schema": error } },
                },
            },
            "schemas": schemas.take_definitions(true),
        },
    })
}
