//! Dev mode's Postgres: the user's own, or one that runs inside this process.

use std::path::Path;

#[cfg(feature = "embedded-postgres")]
use oliphaunt_pgwire_server::{AsyncOliphauntServer, DatabaseStorage};

/// A running Postgres.
pub struct Database {
    pub url: String,
    /// How many connections Flightdeck may open to it.
    pub connections: u32,
    #[cfg(feature = "embedded-postgres")]
    embedded: Option<AsyncOliphauntServer>,
}

impl Database {
    /// Uses the user's own database if there is a URL, and otherwise starts one in `directory`.
    pub async fn start(own_url: Option<String>, directory: &Path) -> anyhow::Result<Self> {
        let Some(url) = own_url else {
            return Self::embedded(directory).await;
        };
        Ok(Self {
            url,
            connections: 10,
            #[cfg(feature = "embedded-postgres")]
            embedded: None,
        })
    }

    #[cfg(feature = "embedded-postgres")]
    async fn embedded(directory: &Path) -> anyhow::Result<Self> {
        let server = AsyncOliphauntServer::builder()
            .storage(DatabaseStorage::Directory(directory.into()))
            .start();
        let server = anyhow::Context::context(server.await, "cannot start the embedded Postgres")?;
        Ok(Self {
            url: server.connection_string().into(),
            connections: 1,
            embedded: Some(server),
        })
    }

    #[cfg(not(feature = "embedded-postgres"))]
    async fn embedded(_: &Path) -> anyhow::Result<Self> {
        anyhow::bail!("this build has no embedded Postgres, so give --database-url")
    }

    pub async fn stop(self) -> anyhow::Result<()> {
        #[cfg(feature = "embedded-postgres")]
        if let Some(server) = self.embedded {
            server.close().await?;
        }
        Ok(())
    }
}
