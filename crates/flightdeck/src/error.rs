//! The reasons for which a request to Flightdeck can fail.

/// Postgres's error code for a statement that has passed its time limit.
const QUERY_CANCELED: &str = "57014";

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    /// What the caller wants to change is no longer as it read it.
    #[error("{0}")]
    Stale(String),
    #[error("the database is unavailable: {0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}

impl Error {
    pub fn no_workspace(id: &str) -> Self {
        Self::NotFound(format!("there is no workspace `{id}`"))
    }

    pub fn not_in(workspace_id: &str, what: &str, name: &str) -> Self {
        Self::NotFound(format!("workspace `{workspace_id}` has no {what} `{name}`"))
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let Some(refusal) = error.as_database_error() else {
            return match error {
                sqlx::Error::ColumnDecode { .. } => {
                    Self::Internal(format!("a stored value is unreadable: {error}"))
                }
                sqlx::Error::Io(cause) => Self::Unavailable(cause.to_string()),
                _ => Self::Unavailable(error.to_string()),
            };
        };

        // Postgres's error class 22 means a bad value, such as text that holds NUL.
        if refusal.code().is_some_and(|code| code.starts_with("22")) {
            Self::Invalid(format!(
                "a value in the request is invalid: {}",
                refusal.message()
            ))
        } else if refusal.code().is_some_and(|code| code == QUERY_CANCELED) {
            Self::Unavailable("the query took too long; narrow it down, or try again later".into())
        } else {
            Self::Unavailable(refusal.message().to_owned())
        }
    }
}
