//! The one binary: both servers, dev mode, and the clients of the admin API.

mod admin;
mod apply;
mod audit;
mod bridge;
mod dev;
mod fleet;
mod keygen;
mod process;
mod replay;

use std::process::ExitCode;

use arrestor_flightdeck::Flightdeck;
use arrestor_gateway::Gateway;
use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Stops runaway AI agents, and makes risky actions wait for a person
#[derive(Parser)]
#[command(name = "arrestor", version)]
enum Command {
    /// Run everything on this machine, with a demo to try
    Dev(dev::Options),
    /// Serve the demo upstreams alone
    Demo(dev::demo::Options),
    /// Print new keys and tokens for a deployment
    Keygen,
    /// Run the control plane
    Flightdeck(arrestor_flightdeck::Options),
    /// Run a gateway
    Gateway(arrestor_gateway::Options),
    /// Serve a stdio MCP server over HTTP, so that a gateway can reach it
    Bridge(bridge::Options),
    /// Create or update what a fleet file names
    Apply(apply::Options),
    /// Show each gateway's list version, lag and cluster role
    Fleet(fleet::Options),
    /// Run once after a database restore, to take back the kills and revocations that the backup lacks
    Restored(admin::Options),
    /// Show what proposed settings would have done to recorded calls
    Replay(replay::Options),
    /// Export and verify audit evidence
    #[command(subcommand)]
    Audit(audit::Command),
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Dev(options) => dev::run(options).await,
        Command::Demo(options) => dev::demo::run(options).await,
        Command::Keygen => process::print(keygen::lines()),
        Command::Flightdeck(options) => flightdeck(options).await,
        Command::Gateway(options) => gateway(options).await,
        Command::Bridge(options) => bridge::run(options).await,
        Command::Apply(options) => apply::run(options).await,
        Command::Fleet(options) => fleet::show(options).await,
        Command::Replay(options) => replay::run(options).await,
        Command::Restored(options) => fleet::restored(options).await,
        Command::Audit(audit::Command::Export(options)) => audit::export(options).await,
        Command::Audit(audit::Command::Verify(options)) => return audit::verify(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn flightdeck(options: arrestor_flightdeck::Options) -> anyhow::Result<()> {
    Flightdeck::start(options, process::become_server("info")?).await?.run().await
}

async fn gateway(options: arrestor_gateway::Options) -> anyhow::Result<()> {
    Gateway::start(options, process::become_server("info")?)?.run().await
}
