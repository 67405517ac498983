//! A private Redis server.

use std::process::Command;

use super::{Deployment, Process, free_port, issue_certificate, run, tool};

pub struct RedisServer {
    pub process: Process,
    pub port: String,
}

impl RedisServer {
    /// It takes a password, and TLS on `tls_port`.
    pub fn start(arrestor: &Deployment, tls_port: u16) -> Self {
        for (name, pem) in ["ca", "cert", "key"].into_iter().zip(issue_certificate()) {
            std::fs::write(arrestor.path(name), pem).unwrap();
        }
        let (mut command, port) = (
            Command::new(tool("redis/bin/redis-server")),
            free_port().to_string(),
        );
        command.args([
            "--bind",
            "127.0.0.1",
            "--port",
            &port,
            "--tls-port",
            &tls_port.to_string(),
            "--save",
            "",
        ]);
        command.args(
            "--requirepass hunter2 --tls-cert-file cert --tls-key-file key --tls-auth-clients no"
                .split(' '),
        );
        command.current_dir(arrestor.directory.path());
        Self {
            process: Process::spawn(command),
            port,
        }
    }

    pub async fn ask(&self, words: &[&str]) -> String {
        run(Command::new(tool("redis/bin/redis-cli"))
            .args(["-p", &self.port])
            .args(words)
            .env("REDISCLI_AUTH", "hunter2"))
        .await
        .success()
    }
}
