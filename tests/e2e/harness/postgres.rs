//! A private Postgres server.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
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
    pub process: Process,
    directory: TempDir,
}

fn program(name: &str) -> Command {
    let programs = std::env::var_os("PG_BIN").expect("PG_BIN is not set; run the tests with tests/run");
    Command::new(Path::new(&programs).join(name))
}

fn give_to_server(path: &Path) {
    if geteuid().is_root() {
        std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

fn server_program(name: &str, directory: &Path) -> Command {
    let mut command = program(name);
    command.current_dir(directory).args(["-D", "data"]);
    give_to_server(directory);
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

impl Postgres {
    pub async fn start() -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        let flags = ["--no-sync", "--auth=trust", "--username=arrestor", "--encoding=UTF8", "--locale=C"];
        run(server_program("initdb", directory.path()).args(flags)).await.success();
        let mut server = server_program("postgres", directory.path());
        // No test cuts the power, and a killed process loses nothing that it has written.
        server.args(["-h", "127.0.0.1", "-p", &port.to_string(), "-k", "", "-c", "fsync=off"]);
        let url = format!("postgres://arrestor@127.0.0.1:{port}/postgres");
        let postgres = Self { url, process: Process::spawn(server), directory };
        postgres.connect().await;
        postgres
    }

    pub async fn connect(&self) -> PgConnection {
        eventually("Postgres", async || PgConnection::connect(&self.url).await.ok()).await
    }

    pub async fn execute(&self, statements: &str) {
        sqlx::raw_sql(AssertSqlSafe(statements)).execute(&mut self.connect().await).await.unwrap();
    }

    pub async fn dump(&self) -> String {
        run(program("pg_dump").arg(&self.url)).await.success()
    }

    pub async fn restore(&self, dump: &str) {
        let file = self.directory.path().join("dump.sql");
        fs::write(&file, dump).unwrap();
        self.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public").await;
        run(program("psql").args(["-X", "-v", "ON_ERROR_STOP=1", "-d", &self.url, "-f"]).arg(file))
            .await
            .success();
    }

    /// From now on, plain connections are turned away.
    pub async fn require_tls(&mut self, certificate: &str, key: &str) {
        let rule = "hostssl all all 127.0.0.1/32 trust\n";
        for (name, content) in [("server.crt", certificate), ("server.key", key), ("pg_hba.conf", rule)] {
            let path = self.directory.path().join("data").join(name);
            fs::write(&path, content).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
            give_to_server(&path);
        }
        self.process.command.args(["-c", "ssl=on"]);
        self.restart().await;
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
