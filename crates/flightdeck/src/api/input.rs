//! Extracts a handler's inputs from a request. Each also describes itself in OpenAPI.

use std::marker::PhantomData;

use aide::OperationInput;
use aide::generate::GenContext;
use aide::openapi::{MediaType, Operation, RequestBody, SchemaObject};
use aide::operation::{ParamLocation, add_parameters, parameters_from_schema, set_body};
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::header::IF_MATCH;
use axum::http::request::Parts;
use schemars::{JsonSchema, Schema, json_schema};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::parameters::{Parameters, optional};
use crate::service::Service;
use crate::service::change::Options;

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct IdPath {
    pub id: String,
}

/// The path of something in a workspace.
#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct NamePath {
    /// The workspace's id.
    pub id: String,
    pub name: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct InWorkspace {
    /// By default, the workspace in which the caller's role holds, or all for a platform role.
    pub workspace_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Wait {
    /// Whether to wait until the gateways have confirmed the change.
    #[serde(default, deserialize_with = "optional")]
    pub wait: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Reason {
    /// Why, for the audit.
    pub reason: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Service {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let service = parts.extensions.remove();
        Ok(service.expect("every admin route is behind the guard"))
    }
}

impl OperationInput for Service {}

/// The query parameters that `T` has fields for. A handler may take several such groups, and the
/// guard refuses a parameter that is in none of them.
pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Parameters::parse(parts.uri.query()).read().map(Self)
    }
}

impl<T: JsonSchema> OperationInput for Query<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        let schema = T::json_schema(&mut context.schema);
        let parameters = parameters_from_schema(context, schema, ParamLocation::Query);
        add_parameters(context, operation, parameters);
    }
}

/// Describes an optional header of an operation.
pub fn describe_header(
    context: &mut GenContext,
    operation: &mut Operation,
    name: &str,
    value: Schema,
) {
    let schema = json_schema!({ "properties": { name: value } });
    let parameters = parameters_from_schema(context, schema, ParamLocation::Header);
    add_parameters(context, operation, parameters);
}

impl<S: Sync> FromRequestParts<S> for Options {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let parameters = Parameters::parse(parts.uri.query());
        let Wait { wait } = parameters.read()?;
        let Reason { reason } = parameters.read()?;
        let if_match = parts.headers.get(IF_MATCH);
        Ok(Self {
            wait,
            reason,
            if_match: if_match.map(|tags| String::from_utf8_lossy(tags.as_bytes()).into()),
        })
    }
}

impl OperationInput for Options {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        <(Query<Wait>, Query<Reason>)>::operation_input(context, operation);
        let tag = json_schema!({
            "type": "string",
            "description": "The ETag with which it was read. If it has changed since, nothing is saved.",
        });
        describe_header(context, operation, "If-Match", tag);
    }
}

/// Whether to read captured content, which goes on record.
#[derive(Deserialize, JsonSchema)]
pub struct WithContent {
    /// With `false`, captured content is left out.
    #[serde(default, deserialize_with = "optional")]
    content: Option<bool>,
}

impl WithContent {
    pub fn is_wanted(&self) -> bool {
        self.content.unwrap_or(true)
    }
}

/// A body that should hold a `T`. With `IS_UPDATE`, it need not repeat the name that the path gives.
pub struct Body<T, const IS_UPDATE: bool = false> {
    pub bytes: Bytes,
    holds: PhantomData<fn() -> T>,
}

pub type Update<T> = Body<T, true>;

impl<T: DeserializeOwned> Body<T> {
    pub fn read(&self) -> Result<T> {
        json(&self.bytes)
    }
}

impl<T: DeserializeOwned> Update<T> {
    /// Reads the body, with `name` as the value of `field`.
    pub fn read_named(&self, field: &str, name: &str) -> Result<T> {
        let mut fields: Map<String, Value> = json(&self.bytes)?;
        let given = fields.insert(field.into(), name.into());
        if given.is_some_and(|given| given != name) {
            return Err(Error::Invalid(format!(
                "`{field}` cannot change from `{name}`"
            )));
        }
        typed(fields.into())
    }
}

impl<S: Send + Sync, T, const IS_UPDATE: bool> FromRequest<S> for Body<T, IS_UPDATE> {
    type Rejection = BytesRejection;

    async fn from_request(
        request: Request,
        state: &S,
    ) -> std::result::Result<Self, BytesRejection> {
        Ok(Self {
            bytes: Bytes::from_request(request, state).await?,
            holds: PhantomData,
        })
    }
}

impl<T: JsonSchema, const IS_UPDATE: bool> OperationInput for Body<T, IS_UPDATE> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        let mut schema = context.schema.subschema_for::<T>();
        if IS_UPDATE {
            schema = context.resolve_schema(&schema).clone();
            if let Some(Value::Array(names)) = schema.get_mut("required") {
                names.retain(|name| name != "id" && name != "name");
            }
        }

        // An empty body reads as an empty object.
        let resolved = context.resolve_schema(&schema).as_value();
        let needs_members = resolved["required"].get(0).is_some();
        let required = needs_members || resolved["type"] != "object";
        let media_type = MediaType {
            schema: Some(SchemaObject {
                json_schema: schema,
                example: None,
                external_docs: None,
            }),
            ..MediaType::default()
        };
        let body = RequestBody {
            content: [("application/json".into(), media_type)].into(),
            required,
            ..RequestBody::default()
        };
        set_body(context, operation, body);
    }
}

/// Parses a JSON body. An empty body reads as an empty object.
pub fn json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = body
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(body)
        .trim_ascii();
    let text = if body.is_empty() {
        "{}"
    } else {
        str::from_utf8(body).map_err(invalid_body)?
    };
    let value = serde_json::from_str(text).map_err(invalid_body)?;
    arrestor_rules::json::check(text).map_err(invalid_body)?;
    typed(value)
}

/// Converts JSON to `T`. The error names the path of the member that is wrong.
pub fn typed<T: DeserializeOwned>(value: serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(invalid_body)
}

fn invalid_body(why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the JSON body is invalid: {why}"))
}
