//! Filtered lists, paged by the sort key of the last item, so that new rows shift no page.

use base64::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use sqlx::postgres::PgRow;
use sqlx::{Encode, FromRow, PgExecutor, Postgres, QueryBuilder, Row, Type};

use crate::error::{Error, Result};
use crate::parameters;

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;
const MAX_SEARCH_BYTES: usize = 512;

/// Which page of a list to read: at most `limit` items, after those that `cursor` has covered.
#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub struct Paging {
    #[serde(deserialize_with = "limit")]
    #[schemars(range(min = 1, max = MAX_LIMIT))]
    pub limit: usize,
    /// The `nextCursor` of the page before.
    pub cursor: Option<String>,
}

fn limit<'de, D: Deserializer<'de>>(input: D) -> std::result::Result<usize, D::Error> {
    let parse = |text: &str| {
        let limit = text.parse().ok()?;
        (1..=MAX_LIMIT).contains(&limit).then_some(limit)
    };
    parameters::read(input, &format!("a number from 1 to {MAX_LIMIT}"), parse)
}

impl Default for Paging {
    fn default() -> Self {
        Self::first(DEFAULT_LIMIT)
    }
}

impl Paging {
    pub const ALL: Self = Self {
        limit: i32::MAX as usize,
        cursor: None,
    };

    pub fn first(limit: usize) -> Self {
        Self {
            limit,
            cursor: None,
        }
    }

    /// An empty cursor asks for the first page.
    pub fn cursor(&self) -> Option<&str> {
        self.cursor.as_deref().filter(|cursor| !cursor.is_empty())
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "{T}List")]
pub struct List<T> {
    pub items: Vec<T>,
    pub next_cursor: Option<String>,
}

impl<T> From<Vec<T>> for List<T> {
    fn from(items: Vec<T>) -> Self {
        Self {
            items,
            next_cursor: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Ascending,
    Descending,
}

/// The columns to sort by, with their SQL types. Together they must tell any two rows apart.
pub type SortKey = &'static [(&'static str, &'static str)];

/// A query for a sorted list, to which filters can be added.
pub struct Listing {
    query: QueryBuilder<Postgres>,
    key: SortKey,
    direction: Direction,
}

impl Listing {
    /// Starts a query of `source`, which is a table or a subquery.
    pub fn new(source: &'static str, key: SortKey, direction: Direction) -> Self {
        let key_text: Vec<_> = key
            .iter()
            .map(|(column, _)| format!("{column}::text"))
            .collect();
        let select = format!(
            "SELECT *, ARRAY[{}] AS sort_key FROM {source} listed WHERE true",
            key_text.join(", ")
        );
        Self {
            query: QueryBuilder::new(select),
            key,
            direction,
        }
    }

    /// Adds a condition with one `?` in it, if there is a value for that.
    pub fn filter<'t, T>(mut self, condition: &'static str, value: Option<T>) -> Self
    where
        T: Encode<'t, Postgres> + Type<Postgres>,
    {
        if let Some(value) = value {
            let (before, after) = condition
                .split_once('?')
                .expect("a condition has a place for its value");
            self.query
                .push(" AND ")
                .push(before)
                .push_bind(value)
                .push(after);
        }
        self
    }

    pub async fn first<T: for<'r> FromRow<'r, PgRow>>(
        self,
        sql: impl PgExecutor<'_>,
    ) -> Result<Option<T>> {
        let mut list: List<T> = self.page(sql, &Paging::first(1)).await?;
        Ok(list.items.pop())
    }

    pub async fn page<T: for<'r> FromRow<'r, PgRow>>(
        mut self,
        sql: impl PgExecutor<'_>,
        paging: &Paging,
    ) -> Result<List<T>> {
        let (comparison, order) = match self.direction {
            Direction::Ascending => (">", "ASC"),
            Direction::Descending => ("<", "DESC"),
        };
        let columns: Vec<_> = self.key.iter().map(|(column, _)| *column).collect();

        if let Some(cursor) = paging.cursor() {
            let last = match decode_cursor(cursor) {
                Some(last) if last.len() == columns.len() => last,
                _ => {
                    return Err(Error::Invalid(
                        "`cursor` is not a nextCursor of this list".into(),
                    ));
                }
            };
            self.query
                .push(format_args!(" AND ({}) {comparison} (", columns.join(", ")));
            let mut values = self.query.separated(", ");
            for (value, (_, sql_type)) in last.into_iter().zip(self.key) {
                values
                    .push_bind(value)
                    .push_unseparated(format_args!("::{sql_type}"));
            }
            self.query.push(")");
        }

        let sort = columns.join(&format!(" {order}, "));
        // One row more than the limit shows whether another page follows.
        self.query.push(format_args!(
            " ORDER BY {sort} {order} LIMIT {}",
            paging.limit + 1
        ));

        // The best plan depends on the values, so none is cached.
        let rows = self.query.build().persistent(false).fetch_all(sql).await?;
        let mut next_cursor = None;
        if rows.len() > paging.limit {
            let last_key: Vec<String> = rows[paging.limit - 1].try_get("sort_key")?;
            next_cursor = Some(encode_cursor(&last_key));
        }
        let items = rows
            .iter()
            .take(paging.limit)
            .map(T::from_row)
            .collect::<sqlx::Result<_>>()?;
        Ok(List { items, next_cursor })
    }
}

/// Turns a search into a pattern for Postgres's `~` that finds it anywhere, in any letter case.
///
/// Each letter is spelt in both cases, because what Postgres knows of case depends on its locale.
pub fn search_pattern(search: Option<&str>) -> Result<Option<String>> {
    let search = search.unwrap_or_default().trim();
    if search.len() > MAX_SEARCH_BYTES {
        return Err(Error::Invalid(format!(
            "`search` is longer than {MAX_SEARCH_BYTES} bytes"
        )));
    }

    let mut pattern = String::new();
    for character in search.chars() {
        let lower = character.to_lowercase().to_string();
        let upper = character.to_uppercase().to_string();
        if lower != upper {
            let lower_of_upper = upper.to_lowercase();
            pattern += &format!("(?:{character}|{lower}|{upper}|{lower_of_upper})");
        } else if character.is_ascii_punctuation() {
            pattern.extend(['\\', character]);
        } else {
            pattern.push(character);
        }
    }
    Ok((!pattern.is_empty()).then_some(pattern))
}

fn encode_cursor(key: &[String]) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(key).to_string())
}

fn decode_cursor(cursor: &str) -> Option<Vec<String>> {
    let json = BASE64_URL_SAFE_NO_PAD.decode(cursor).ok()?;
    serde_json::from_slice(&json).ok()
}
