//! `arrestor fleet` and `arrestor restored`: the commands about the gateways as a whole.

use anyhow::ensure;
use reqwest::Method;
use serde_json::{Value, json};

use crate::admin;
use crate::apply::Confirmation;
use crate::process::print;
use crate::table::table;

const COLUMNS: [(&str, &str); 9] = [
    ("NAME", "name"),
    ("VERSION", "version"),
    ("LIVE", "live"),
    ("ROLE", "clusterRole"),
    ("LIST", "listVersion"),
    ("LIST LAG", "listLag"),
    ("CONFIG LAG", "configurationLag"),
    ("SPOOL BYTES", "spoolBytes"),
    ("LAST SEEN", "lastSeen"),
];

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
    /// Changes nothing, since every gateway serves every workspace
    #[arg(long, value_name = "ID")]
    workspace: Option<String>,
    #[command(flatten)]
    admin: admin::Options,
}

pub async fn show(options: Options) -> anyhow::Result<()> {
    let gateways = options.admin.connect()?.list("fleet").await?;
    if options.json {
        return print(format_args!("{:#}\n", json!({ "items": gateways })));
    }
    if gateways.is_empty() {
        return print("No gateway has polled in the last day.\n");
    }
    let cell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let rows = gateways.iter().map(|gateway| COLUMNS.map(|(_, field)| cell(&gateway[field])));
    print(table(COLUMNS.map(|(heading, _)| heading), rows))?;

    let live = || gateways.iter().filter(|gateway| gateway["live"] == true);
    if live().filter(|gateway| gateway["clusterRole"] == "leader").count() > 1 {
        print(
            "Several gateways lead, so they do not all share one loop history. Their logs name the silent peers.\n",
        )?;
    }
    if live().any(|gateway| gateway["aheadOfDatabase"] == true) {
        print(
            "Gateways hold changes that the database has lost, and take no new kills. Run `arrestor restored`.\n",
        )?;
    }
    Ok(())
}

pub async fn restored(options: admin::Options) -> anyhow::Result<()> {
    let admin = options.connect()?;
    let gateways: Confirmation = admin.send(admin.request(Method::POST, "restored")).await?.json().await?;
    print("A new epoch has begun: unfinished approvals are void, and each audit chain records a gap.\n")?;
    print(&gateways)?;
    ensure!(
        gateways.unconfirmed.is_empty(),
        "these gateways have not handed back their lists yet, and will by themselves: {}",
        gateways.unconfirmed.join(", ")
    );
    Ok(())
}
