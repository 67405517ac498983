//! A private Postgres server.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Signal, geteuid};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;

use super::{Process, eventually, free_port, run, until};

/// Postgres refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    pub address: String,
    pub url: String,
    pub process: Process,
    directory: TempDir,
}

fn program(name: &str) -> Command {
    let programs =
        std::env::var_os("PG_BIN").expect("PG_BIN is not set; run the tests with tests/run");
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

/// An archive of a new data directory. Unpacking it takes a tenth of the time that `initdb` does.
static NEW_DATA_DIRECTORY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let directory = TempDir::new().unwrap();
    let flags = [
        "--no-sync",
        "--auth=trust",
        "--username=arrestor",
        "--encoding=UTF8",
        "--locale=C",
    ];
    output_of(server_program("initdb", directory.path()).args(flags));
    output_of(tar_in(directory.path()).args(["-cf", "-", "data"]))
});

fn tar_in(directory: &Path) -> Command {
    let mut command = Command::new("tar");
    command.current_dir(directory);
    command
}

fn output_of(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout
}

impl Postgres {
    pub async fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let mut unpack = tar_in(directory.path());
        let mut tar = unpack
            .args(["-xpf", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        tar.stdin
            .take()
            .unwrap()
            .write_all(&NEW_DATA_DIRECTORY)
            .unwrap();
        assert!(tar.wait().unwrap().success());
        Self::serve(directory).await
    }

    /// A read-only server that follows this one.
    pub async fn standby(&self) -> Self {
        let directory = TempDir::new().unwrap();
        let flags = [
            "--write-recovery-conf",
            "--no-sync",
            "--checkpoint=fast",
            "--dbname",
            &self.url,
        ];
        run(server_program("pg_basebackup", directory.path()).args(flags))
            .await
            .success();
        Self::serve(directory).await
    }

    pub fn url_at(address: &str) -> String {
        format!("postgres://arrestor@{address}/postgres")
    }

    async fn serve(directory: TempDir) -> Self {
        let port = free_port();
        let mut server = server_program("postgres", directory.path());
        // No test cuts the power, and a killed process loses nothing that it has written.
        server.args([
            "-h",
            "127.0.0.1",
            "-p",
            &port.to_string(),
            "-k",
            "",
            "-c",
            "fsync=off",
        ]);
        let address = format!("127.0.0.1:{port}");
        let postgres = Self {
            url: Self::url_at(&address),
            address,
            process: Process::spawn(server),
            directory,
        };
        postgres.connect().await;
        postgres
    }

    pub async fn connect(&self) -> PgConnection {
        eventually("Postgres", async || {
            PgConnection::connect(&self.url).await.ok()
        })
        .await
    }

    pub async fn execute(&self, statements: &str) {
        sqlx::raw_sql(AssertSqlSafe(statements))
            .execute(&mut self.connect().await)
            .await
            .unwrap();
    }

    /// Runs statements in a transaction, whose locks last until the connection is dropped.
    pub async fn hold(&self, statements: &str) -> PgConnection {
        let mut connection = self.connect().await;
        sqlx::raw_sql(AssertSqlSafe(format!("BEGIN; {statements}")))
            .execute(&mut connection)
            .await
            .unwrap();
        connection
    }

    pub async fn number(&self, query: &str) -> i64 {
        sqlx::query_scalar(AssertSqlSafe(query))
            .fetch_one(&mut self.connect().await)
            .await
            .unwrap()
    }

    /// Waits until this many statements that hold these words wait for a lock.
    pub async fn await_blocked(&self, words: &str, count: i64) {
        let query = format!(
            "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%{words}%'"
        );
        until("blocked statements", async || {
            self.number(&query).await >= count
        })
        .await;
    }

    pub async fn dump(&self) -> String {
        run(program("pg_dump").arg(&self.url)).await.success()
    }

    pub async fn restore(&self, dump: &str) {
        let file = self.directory.path().join("dump.sql");
        fs::write(&file, dump).unwrap();
        self.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
            .await;
        run(program("psql")
            .args(["-X", "-v", "ON_ERROR_STOP=1", "-d", &self.url, "-f"])
            .arg(file))
        .await
        .success();
    }

    /// From now on, plain connections are turned away.
    pub async fn require_tls(&mut self, certificate: &str, key: &str) {
        let rule = "hostssl all all 127.0.0.1/32 trust\n";
        for (name, content) in [
            ("server.crt", certificate),
            ("server.key", key),
            ("pg_hba.conf", rule),
        ] {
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
