//! The routes of admin tokens, users and sign-ins.

use arrestor_rules::roles::Need::ManageAccess;
use arrestor_rules::roles::Role;
use axum::extract::Path;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Deserialize;

use super::input::{Body, IdPath, InWorkspace, Query, Reason, Wait};
use super::output::Created;
use super::route::{Route, route};
use crate::error::Result;
use crate::service::Service;
use crate::service::principals::{NewPrincipal, PrincipalSpec};
use crate::store::listing::{List, Paging};
use crate::store::principals::{Kind, Principal};
use crate::store::sign_ins::{Ending, SignIn};

pub fn routes() -> Vec<Route> {
    vec![
        route(
            "GET /tokens",
            ManageAccess,
            "listTokens",
            "List admin tokens",
            list,
        )
        .about(Kind::Token),
        route(
            "POST /tokens",
            ManageAccess,
            "createToken",
            "Create an admin token",
            create,
        )
        .about(Kind::Token),
        route(
            "DELETE /tokens/{id}",
            ManageAccess,
            "deleteToken",
            "Delete an admin token",
            delete,
        )
        .about(Kind::Token),
        route("GET /users", ManageAccess, "listUsers", "List users", list).about(Kind::User),
        route(
            "POST /users",
            ManageAccess,
            "createUser",
            "Create a user",
            create,
        )
        .about(Kind::User),
        route(
            "DELETE /users/{id}",
            ManageAccess,
            "deleteUser",
            "Delete a user",
            delete,
        )
        .about(Kind::User),
        route(
            "PUT /users/{id}/roles/{workspace}",
            ManageAccess,
            "setUserRole",
            "Give a user a role in a workspace",
            set_role,
        ),
        route(
            "DELETE /users/{id}/roles/{workspace}",
            ManageAccess,
            "deleteUserRole",
            "Take a user's role in a workspace",
            delete_role,
        ),
        route(
            "GET /sign-ins",
            ManageAccess,
            "listSignIns",
            "List who is signed in",
            list_sign_ins,
        ),
        route(
            "DELETE /sign-ins",
            ManageAccess,
            "endSignIns",
            "End all sign-ins of one person",
            end_sign_ins,
        ),
        route(
            "DELETE /sign-ins/{id}",
            ManageAccess,
            "endSignIn",
            "End a sign-in",
            end_sign_in,
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct RolePath {
    /// The user's id.
    id: String,
    workspace: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct UserRole {
    role: Role,
}

#[derive(Deserialize, JsonSchema)]
struct Whose {
    /// The person's address, or their name as the list of sign-ins has it.
    name: String,
}

async fn list(
    service: Service,
    Extension(kind): Extension<Kind>,
    Query(scope): Query<InWorkspace>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Principal>>> {
    service
        .principals(kind, scope.workspace_id, &paging)
        .await
        .map(Json)
}

async fn create(
    service: Service,
    Extension(kind): Extension<Kind>,
    Query(Reason { reason }): Query<Reason>,
    body: Body<PrincipalSpec>,
) -> Result<Created<NewPrincipal>> {
    service
        .create_principal(kind, body.read()?, reason.as_deref())
        .await
        .map(Created)
}

/// Scripts send `wait` and `workspace_id` with every change, so those are accepted and ignored.
async fn delete(
    service: Service,
    Extension(kind): Extension<Kind>,
    Path(path): Path<IdPath>,
    Query(Reason { reason }): Query<Reason>,
    _: (Query<Wait>, Query<InWorkspace>),
) -> Result<Json<Principal>> {
    service
        .delete_principal(kind, &path.id, reason.as_deref())
        .await
        .map(Json)
}

async fn set_role(
    service: Service,
    Path(path): Path<RolePath>,
    Query(Reason { reason }): Query<Reason>,
    body: Body<UserRole>,
) -> Result<Json<Principal>> {
    let UserRole { role } = body.read()?;
    service
        .set_user_role(&path.id, &path.workspace, Some(role), reason.as_deref())
        .await
        .map(Json)
}

async fn delete_role(
    service: Service,
    Path(path): Path<RolePath>,
    Query(Reason { reason }): Query<Reason>,
) -> Result<Json<Principal>> {
    service
        .set_user_role(&path.id, &path.workspace, None, reason.as_deref())
        .await
        .map(Json)
}

async fn list_sign_ins(
    service: Service,
    Query(paging): Query<Paging>,
) -> Result<Json<List<SignIn>>> {
    service.sign_ins(&paging).await.map(Json)
}

async fn end_sign_ins(
    service: Service,
    Query(Whose { name }): Query<Whose>,
    Query(Reason { reason }): Query<Reason>,
) -> Result<Json<List<SignIn>>> {
    let ending = Ending::AllOf { name: &name };
    service
        .end_sign_ins(ending, reason.as_deref())
        .await
        .map(Json)
}

async fn end_sign_in(
    service: Service,
    Path(path): Path<IdPath>,
    Query(Reason { reason }): Query<Reason>,
) -> Result<Json<List<SignIn>>> {
    let ending = Ending::One { id: &path.id };
    service
        .end_sign_ins(ending, reason.as_deref())
        .await
        .map(Json)
}
