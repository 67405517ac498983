//! The routes of usage and budgets.

use arrestor_rules::roles::Need::Read;
use axum::Json;
use axum::extract::Path;
use schemars::JsonSchema;
use serde::Deserialize;

use super::input::{IdPath, Query};
use super::output::Csv;
use super::route::{Route, route};
use crate::error::Result;
use crate::parameters::required;
use crate::service::Service;
use crate::store::budgets::BudgetUse;
use crate::store::listing::{List, Paging};
use crate::store::usage::{Filter, Sum};

pub fn routes() -> Vec<Route> {
    vec![
        route(
            "GET /usage",
            Read,
            "listUsage",
            "Sum tokens and cost",
            usage,
        ),
        route(
            "GET /usage/export",
            Read,
            "exportUsage",
            "Export those sums as CSV",
            export,
        ),
        route(
            "GET /workspaces/{id}/budgets",
            Read,
            "listBudgets",
            "Show how much of each cap is used",
            budgets,
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Encoding {
    /// Begin with a byte order mark, without which Excel does not read the file as UTF-8.
    #[serde(default, deserialize_with = "required")]
    bom: bool,
}

async fn usage(
    service: Service,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Sum>>> {
    service.usage(filter, &paging).await.map(Json)
}

async fn export(
    service: Service,
    Query(filter): Query<Filter>,
    Query(Encoding { bom }): Query<Encoding>,
) -> Result<Csv> {
    let mut csv = service.usage_as_csv(filter).await?;
    if bom {
        csv.splice(..0, "\u{feff}".bytes());
    }
    Ok(Csv(csv))
}

async fn budgets(service: Service, Path(path): Path<IdPath>) -> Result<Json<List<BudgetUse>>> {
    Ok(Json(service.budgets(Some(path.id)).await?.into()))
}
