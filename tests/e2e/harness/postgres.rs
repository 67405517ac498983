//! A private Postgres server.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Signal, geteuid};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;

use super::{Process, eventually, free_port, run};

/// Postgres refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    pub url: String,
    process: Process,
    _directory: TempDir,
}

fn program(name: &str, directory: &Path) -> Command {
    let programs = std::env::var_os("PG_BIN").expect("PG_BIN is not set; run the tests with tests/run");
    let mut command = Command::new(Path::new(&programs).join(name));
    command.current_dir(directory).args(["-D", "data"]);
    if geteuid().is_root() {
        std::os::unix::fs::chown(directory, Some(NOBODY), Some(NOBODY)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

impl Postgres {
    pub async fn start() -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        let flags = ["--no-sync", "--auth=trust", "--username=arrestor", "--encoding=UTF8", "--locale=C"];
        run(program("initdb", directory.path()).args(flags)).await.success();
        let mut server = program("postgres", directory.path());
        // No test cuts the power, and a killed process loses nothing that it has written.
        server.args(["-h", "127.0.0.1", "-p", &port.to_string(), "-k", "", "-c", "fsync=off"]);
        let url = format!("postgres://arrestor@127.0.0.1:{port}/postgres");
        let postgres = Self { url, process: Process::spawn(server), _directory: directory };
        postgres.connect().await;
        postgres
    }

    pub async fn connect(&self) -> PgConnection {
        eventually("Postgres", async || PgConnection::connect(&self.url).await.ok()).await
    }

    pub async fn execute(&self, statements: &str) {
        sqlx::raw_sql(AssertSqlSafe(statements)).execute(&mut self.connect().await).await.unwrap();
    }

    /// Stops at once, without a checkpoint, so that the next start has to recover.
    pub fn crash(&mut self) {
        self.process.end(Signal::QUIT);
    }

    pub async fn restart(&mut self) {
        self.crash();
        self.process.restart();
        self.connect().await;
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}
