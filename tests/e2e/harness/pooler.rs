//! PgBouncer in front of a private Postgres, with its own defaults but for what a test names.

use std::process::Command;

use rustix::process::geteuid;
use tempfile::TempDir;

use super::{Fixture, Postgres, tool};

pub struct Pooler {
    pub address: String,
    _server: Fixture,
    _directory: TempDir,
}

impl Pooler {
    /// `settings` are lines of its configuration file.
    pub async fn start(postgres: &Postgres, settings: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let (host, postgres_port) = postgres.address.split_once(':').unwrap();
        let mut address = String::new();
        let server = Fixture::start(|port| {
            address = format!("127.0.0.1:{port}");
            let file = directory.path().join("pgbouncer.ini");
            let content = format!(
                "[databases]\npostgres = host={host} port={postgres_port} user=arrestor\n\
                 [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
                 auth_type = any\n{settings}\n"
            );
            std::fs::write(&file, content).unwrap();
            let mut command = Command::new(tool("pgbouncer/bin/pgbouncer"));
            if geteuid().is_root() {
                command.args(["--user", "nobody"]);
            }
            command.arg(file);
            command
        })
        .await;
        Self {
            address,
            _server: server,
            _directory: directory,
        }
    }
}
