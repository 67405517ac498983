//! The forms in which handlers answer. Each also describes itself in OpenAPI.

use aide::OperationOutput;
use aide::generate::GenContext;
use aide::openapi::{self, Operation};
use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, ETAG, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use chrono::SecondsFormat;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use crate::error::{Error, Result};
use crate::service::audit::Evidence;
use crate::service::change::Changed;
use crate::store::tag::Tag;

type Responses = Vec<(Option<openapi::StatusCode>, openapi::Response)>;

/// Describes a success, from OpenAPI's own JSON for a response.
fn described(status: u16, response: serde_json::Value) -> Responses {
    let response = serde_json::from_value(response).expect("it is a response");
    vec![(Some(openapi::StatusCode::Code(status)), response)]
}

fn json_content<T: JsonSchema>(context: &mut GenContext) -> serde_json::Value {
    json!({ "application/json": { "schema": context.schema.subschema_for::<T>() } })
}

/// JSON about something that the request has created.
pub struct Created<T>(pub T);

impl<T: Serialize> IntoResponse for Created<T> {
    fn into_response(self) -> Response {
        (StatusCode::CREATED, Json(self.0)).into_response()
    }
}

impl<T: JsonSchema> OperationOutput for Created<T> {
    type Inner = T;

    fn inferred_responses(context: &mut GenContext, _: &mut Operation) -> Responses {
        let content = json_content::<T>(context);
        described(201, json!({ "description": "Created", "content": content }))
    }
}

/// JSON with the `ETag` that a later save can give as `If-Match`.
pub struct Tagged<T>(Tag, T);

impl<T: Serialize> Tagged<T> {
    pub fn new(shown: T) -> Self {
        Self(Tag::of(&shown), shown)
    }
}

impl<T: Serialize> Tagged<Changed<T>> {
    pub fn after(changed: Changed<T>) -> Self {
        Self(Tag::of(&changed.result), changed)
    }
}

impl<T: Serialize> IntoResponse for Tagged<T> {
    fn into_response(self) -> Response {
        ([(ETAG, self.0.to_string())], Json(self.1)).into_response()
    }
}

impl<T: JsonSchema> OperationOutput for Tagged<T> {
    type Inner = T;

    fn inferred_responses(context: &mut GenContext, _: &mut Operation) -> Responses {
        let response = json!({
            "description": "Success",
            "headers": { "ETag": { "required": true, "schema": { "type": "string" } } },
            "content": json_content::<T>(context),
        });
        described(200, response)
    }
}

const JSON_LINES: &str = "application/x-ndjson";

/// A stream of bytes that are JSON Lines.
pub struct JsonLines(pub BoxStream<'static, Result<Vec<u8>>>);

impl JsonLines {
    pub fn of<T: Serialize + 'static>(items: BoxStream<'static, Result<T>>) -> Self {
        let line = |item: T| {
            let json = serde_json::to_string(&item).expect("what is shown has text keys");
            // A caller's arguments keep their own spacing. A line break in JSON can only be
            // spacing, so it is safe to replace.
            (json.replace(['\r', '\n'], " ") + "\n").into_bytes()
        };
        Self(Box::pin(items.map_ok(line)))
    }
}

impl IntoResponse for JsonLines {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, JSON_LINES)], Body::from_stream(self.0)).into_response()
    }
}

impl OperationOutput for JsonLines {
    type Inner = ();

    fn inferred_responses(_: &mut GenContext, _: &mut Operation) -> Responses {
        described(
            200,
            json!({ "description": "JSON Lines", "content": { JSON_LINES: {} } }),
        )
    }
}

const EXPIRED_BEFORE: &str = "X-Expired-Before";

impl IntoResponse for Evidence {
    fn into_response(self) -> Response {
        let header = self.expired_before.map(|time| {
            let time = time.to_rfc3339_opts(SecondsFormat::Millis, true);
            [(EXPIRED_BEFORE, time)]
        });
        (header, JsonLines(self.lines)).into_response()
    }
}

impl OperationOutput for Evidence {
    type Inner = ();

    fn inferred_responses(_: &mut GenContext, _: &mut Operation) -> Responses {
        let header = json!({
            "description": "Retention has removed records from before this time, and the period reaches that far back.",
            "schema": { "type": "string", "format": "date-time" },
        });
        let response = json!({
            "description": "JSON Lines",
            "headers": { EXPIRED_BEFORE: header },
            "content": { JSON_LINES: {} },
        });
        described(200, response)
    }
}

pub struct Csv(pub Vec<u8>);

impl IntoResponse for Csv {
    fn into_response(self) -> Response {
        let headers = [
            (CONTENT_TYPE, "text/csv; charset=utf-8"),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        (headers, self.0).into_response()
    }
}

impl OperationOutput for Csv {
    type Inner = ();

    fn inferred_responses(_: &mut GenContext, _: &mut Operation) -> Responses {
        described(
            200,
            json!({ "description": "CSV with a heading", "content": { "text/csv": {} } }),
        )
    }
}

#[derive(Serialize, JsonSchema)]
pub struct ErrorAnswer {
    error: ErrorDetail,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct ErrorDetail {
    code: &'static str,
    message: String,
    r#type: &'static str,
}

/// Builds the JSON response that the admin API gives for every error.
pub fn error_response(status: StatusCode, message: &str) -> Response {
    let code = match status.as_u16() {
        401 => "invalid_token",
        403 => "forbidden",
        404 => "not_found",
        405 => "method_not_allowed",
        409 => "conflict",
        412 => "precondition_failed",
        413 => "request_too_large",
        503 => "database_unavailable",
        500.. => "internal_error",
        _ => "invalid_request",
    };
    let error = ErrorDetail {
        code,
        message: message.into(),
        r#type: "admin_error",
    };
    (status, Json(ErrorAnswer { error })).into_response()
}

impl Error {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Conflict(_) => StatusCode::CONFLICT,
            Self::Stale(_) => StatusCode::PRECONDITION_FAILED,
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::Internal(_) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        error_response(self.status(), &self.to_string())
    }
}

/// Which errors a route can give follows from its inputs, so `route.rs` describes them.
impl OperationOutput for Error {
    type Inner = ();
}
