//! `arrestor fleet` and `arrestor restored`: the commands about the gateways as a whole.

use anyhow::ensure;
use reqwest::Method;
use serde_json::json;

use crate::admin;
use crate::apply::Confirmation;
use crate::process::print;
use crate::table::{table, value_cell};

/// A clock that is further off than this gets a line of its own.
const TOLERATED_SKEW_SECONDS: f64 = 2.0;

/// Each column's heading, and the field of a gateway that fills it.
const COLUMNS: [(&str, &str); 10] = [
    ("NAME", "name"),
    ("VERSION", "version"),
    ("LIVE", "live"),
    ("ROLE", "clusterRole"),
    ("LIST", "listVersion"),
    ("LIST LAG", "listLag"),
    ("CONFIG LAG", "configurationLag"),
    ("SPOOL BYTES", "spoolBytes"),
    ("LAST SEEN", "lastSeen"),
    ("CLOCK SKEW MS", "clockSkewMs"),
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

    let rows = gateways
        .iter()
        .map(|gateway| COLUMNS.map(|(_, field)| value_cell(&gateway[field])));
    print(table(COLUMNS.map(|(heading, _)| heading), rows))?;

    let live: Vec<_> = gateways
        .iter()
        .filter(|gateway| gateway["live"] == true)
        .collect();
    for gateway in &live {
        let name = value_cell(&gateway["name"]);
        for gap in gateway["lacks"].as_array().into_iter().flatten() {
            print(format_args!("On {name}: {}\n", value_cell(gap)))?;
        }
        let skew = gateway["clockSkewMs"].as_f64().unwrap_or_default() / 1000.0;
        if skew.abs() > TOLERATED_SKEW_SECONDS {
            print(format_args!(
                "On {name}: the machine's clock is off by {skew:+} s. \
                 The gateway goes by the database's.\n"
            ))?;
        }
    }

    let leaders = live
        .iter()
        .filter(|gateway| gateway["clusterRole"] == "leader");
    if leaders.count() > 1 {
        print(
            "Several gateways lead, so they do not all share one loop history. \
             Their logs name the silent peers.\n",
        )?;
    }
    if live
        .iter()
        .any(|gateway| gateway["aheadOfDatabase"] == true)
    {
        print(
            "Gateways hold changes that the database has lost, and take no new kills. \
             Run `arrestor restored`.\n",
        )?;
    }
    Ok(())
}

/// Tells Flightdeck that its database was restored, so that it begins a new epoch.
pub async fn restored(options: admin::Options) -> anyhow::Result<()> {
    let admin = options.connect()?;
    let request = admin.request(Method::POST, "restored");
    let gateways: Confirmation = admin.send(request).await?.json().await?;
    print(
        "A new epoch has begun: unfinished approvals are void, \
         and each audit chain records a gap.\n",
    )?;
    print(&gateways)?;
    ensure!(
        gateways.unconfirmed.is_empty(),
        "these gateways have not handed back their lists yet, and will by themselves: {}",
        gateways.unconfirmed.join(", ")
    );
    Ok(())
}
