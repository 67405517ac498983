//! The routes of admin tokens and users.

use arrestor_rules::roles::Need::ManageAccess;
use axum::extract::Path;
use axum::{Extension, Json};

use super::input::{Body, IdPath, InWorkspace, Query, Reason, Wait};
use super::output::Created;
use super::route::{Route, route};
use crate::error::Result;
use crate::service::Service;
use crate::service::principals::{NewPrincipal, PrincipalSpec};
use crate::store::listing::{List, Paging};
use crate::store::principals::{Kind, Principal};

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
    ]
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
