//! Declares admin routes. aide describes each in OpenAPI from its handler's types, and this adds
//! who may call it and which errors it can give.

use std::sync::Arc;

use aide::axum::ApiRouter;
use aide::axum::routing::{
    ApiMethodRouter, delete_with, get_with, patch_with, post_with, put_with,
};
use aide::generate::in_context;
use aide::openapi::OpenApi;
use aide::operation::OperationHandler;
use aide::transform::TransformOperation;
use aide::{OperationInput, OperationOutput};
use arrestor_rules::roles::{Need, Role};
use axum::extract::DefaultBodyLimit;
use axum::handler::Handler;
use axum::http::{Method, StatusCode};
use axum::{Extension, Router};
use schemars::generate::SchemaSettings;
use schemars::json_schema;
use serde_json::{Value, json};

use super::guard::{ACTION_ID, Guards, RouteGuard};
use super::input::describe_header;
use super::output::ErrorAnswer;
use crate::Shared;

pub const PREFIX: &str = "/v1/admin";

pub struct Route {
    method: Method,
    path: String,
    need: Need,
    handler: ApiMethodRouter<Arc<Shared>>,
    can_conflict: bool,
}

/// Declares a route. `line` has the form `GET /path/{id}`.
pub fn route<H, I, O, T>(line: &str, need: Need, id: &str, summary: &str, handler: H) -> Route
where
    H: Handler<T, Arc<Shared>> + OperationHandler<I, O>,
    I: OperationInput,
    O: OperationOutput,
    T: 'static,
{
    let (method, path) = line.split_once(' ').expect("a route has a method");
    let method = method.parse::<Method>().expect("it is a method");
    let is_change = !method.is_safe() && need != Need::Read;

    let handler = match method {
        Method::GET => get_with(handler, |it| describe(it, id, summary, is_change)),
        Method::POST => post_with(handler, |it| describe(it, id, summary, is_change)),
        Method::PUT => put_with(handler, |it| describe(it, id, summary, is_change)),
        Method::PATCH => patch_with(handler, |it| describe(it, id, summary, is_change)),
        Method::DELETE => delete_with(handler, |it| describe(it, id, summary, is_change)),
        _ => unreachable!("no route has another method"),
    };
    Route {
        method,
        path: format!("{PREFIX}{path}"),
        need,
        handler,
        can_conflict: is_change,
    }
}

fn describe<'a>(
    mut operation: TransformOperation<'a>,
    id: &str,
    summary: &str,
    is_change: bool,
) -> TransformOperation<'a> {
    if is_change {
        let action_id = json_schema!({
            "type": "string",
            "format": "uuid",
            "description": "Makes the change happen at most once, and names it for `settleAction`.",
        });
        in_context(|context| describe_header(context, operation.inner_mut(), ACTION_ID, action_id));
    }
    operation.id(id).summary(summary)
}

impl Route {
    /// Tells a handler that serves several routes which one this is.
    pub fn about(self, subject: impl Clone + Send + Sync + 'static) -> Self {
        Self {
            handler: self.handler.layer(Extension(subject)),
            ..self
        }
    }

    /// Lets the route take a larger body than the others do.
    pub fn taking_up_to(self, bytes: usize) -> Self {
        Self {
            handler: self.handler.layer(DefaultBodyLimit::max(bytes)),
            ..self
        }
    }

    /// Declares that a route which changes nothing can still answer 409.
    pub fn can_conflict(self) -> Self {
        Self {
            can_conflict: true,
            ..self
        }
    }
}

/// All admin routes, with what guards and describes them.
pub struct Assembled {
    pub router: Router<Arc<Shared>>,
    pub guards: Guards,
    pub openapi: Value,
}

pub fn assemble(declare_routes: fn() -> Vec<Route>) -> Assembled {
    // OpenAPI 3.1 has this draft of JSON Schema, where aide would write an older one.
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let error_schema = in_context(|context| {
        context.schema = settings.into_generator();
        context.schema.subschema_for::<ErrorAnswer>()
    });

    let mut router = ApiRouter::new();
    let mut declared = Vec::new();
    for route in declare_routes() {
        router = router.api_route(&route.path, route.handler);
        declared.push((route.method, route.path, route.need, route.can_conflict));
    }
    let mut openapi = OpenApi::default();
    let router = router.finish_api_with(&mut openapi, |api| {
        api.title("Arrestor admin API")
            .version("1")
            .security_requirement("token")
    });

    let mut openapi = json!(openapi);
    openapi["components"]["securitySchemes"]["token"] =
        json!({ "type": "http", "scheme": "bearer" });
    openapi["components"]["responses"]["Error"] = json!({
        "description": "The cause, with a stable code",
        "content": { "application/json": { "schema": error_schema } },
    });

    let mut guards = Guards::new();
    for (method, path, need, can_conflict) in declared {
        let operation = &mut openapi["paths"][&path][method.as_str().to_lowercase()];
        let roles = Role::ALL.into_iter().filter(|role| role.may(need));
        operation["x-roles"] = json!(Vec::from_iter(roles));
        for status in error_statuses(operation, can_conflict) {
            operation["responses"][status.as_str()] =
                json!({ "$ref": "#/components/responses/Error" });
        }
        guards.insert((method, path), RouteGuard::new(need, operation));
    }
    Assembled {
        router,
        guards,
        openapi,
    }
}

fn error_statuses(operation: &Value, can_conflict: bool) -> Vec<StatusCode> {
    let has_parameter = |member: &str, value: &str| {
        let mut parameters = operation["parameters"].as_array().into_iter().flatten();
        parameters.any(|parameter| parameter[member] == value)
    };
    let has_body = operation.get("requestBody").is_some();
    let names_something = has_parameter("in", "path")
        || has_parameter("name", "workspace_id")
        || has_parameter("name", "name");

    let statuses = [
        (StatusCode::BAD_REQUEST, true),
        (StatusCode::UNAUTHORIZED, true),
        (StatusCode::FORBIDDEN, true),
        (StatusCode::NOT_FOUND, names_something || has_body),
        (StatusCode::CONFLICT, can_conflict),
        (
            StatusCode::PRECONDITION_FAILED,
            has_parameter("name", "If-Match"),
        ),
        (StatusCode::PAYLOAD_TOO_LARGE, has_body),
        (StatusCode::INTERNAL_SERVER_ERROR, true),
        (StatusCode::SERVICE_UNAVAILABLE, true),
    ];
    let possible = statuses.into_iter().filter(|(_, is_possible)| *is_possible);
    possible.map(|(status, _)| status).collect()
}
