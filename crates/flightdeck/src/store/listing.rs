//! Filtered lists, paged by the sort key of the last item, so that new rows shift no page.

use base64::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::{Arguments, AssertSqlSafe, Encode, FromRow, PgExecutor, Postgres, Row, Type};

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

/// A query for a sorted list, to which filters can be added. Its SQL is put together from constants
/// alone, and every value is bound.
#[derive(Clone)]
pub struct Listing {
    source: String,
    /// The filters so far, each after an `AND`.
    conditions: String,
    arguments: PgArguments,
    routes: Vec<Route>,
    key: SortKey,
    direction: Direction,
}

/// One way to some of a list's items, along an index that has them in order.
#[derive(Clone)]
pub struct Route {
    /// A table or a subquery with the columns of the list's sort key and filters.
    pub source: String,
    /// A query for the parts of the index, if it is in order only within each. `source` then names
    /// the part that it reads as `part.value`.
    pub parts: Option<String>,
}

impl Route {
    pub fn whole(source: String) -> Self {
        Self {
            source,
            parts: None,
        }
    }

    /// A query for the sort keys of the first items on this route.
    fn keys(&self, columns: &str, conditions: &str, order: &str, limit: usize) -> String {
        let source = &self.source;
        let sorted =
            format!("SELECT {columns} FROM {source} listed WHERE true {conditions} {order}");
        let Some(parts) = &self.parts else {
            return format!("({sorted} LIMIT {limit})");
        };
        // Only the parts whose first items come first can add to the page.
        format!(
            "(SELECT {columns} FROM (
                  SELECT part.value FROM ({parts}) part (value), LATERAL ({sorted} LIMIT 1) first_item
                  {order} LIMIT {limit}
              ) part, LATERAL ({sorted} LIMIT {limit}) items {order} LIMIT {limit})"
        )
    }
}

impl Listing {
    /// Starts a query of `source`, which is a table or a subquery.
    pub fn new(source: impl Into<String>, key: SortKey, direction: Direction) -> Self {
        Self {
            source: source.into(),
            conditions: String::new(),
            arguments: PgArguments::default(),
            routes: Vec::new(),
            key,
            direction,
        }
    }

    /// Binds a value, and returns the placeholder that stands for it.
    pub fn bind<'t>(&mut self, value: impl Encode<'t, Postgres> + Type<Postgres>) -> String {
        self.arguments
            .add(value)
            .expect("no request is too large for a parameter");
        format!("${}", self.arguments.len())
    }

    /// Adds a condition with one `?` in it, if there is a value for that.
    pub fn filter<'t, T>(mut self, condition: &'static str, value: Option<T>) -> Self
    where
        T: Encode<'t, Postgres> + Type<Postgres>,
    {
        if let Some(value) = value {
            let placeholder = self.bind(value);
            self.conditions += &format!(" AND {}", condition.replace('?', &placeholder));
        }
        self
    }

    /// The filters so far, each after an `AND`.
    pub fn conditions(&self) -> String {
        self.conditions.clone()
    }

    /// Finds the items on these routes, which together must reach all that match.
    pub fn along(self, routes: Vec<Route>) -> Self {
        Self { routes, ..self }
    }

    pub async fn first<T: for<'r> FromRow<'r, PgRow>>(
        self,
        sql: impl PgExecutor<'_>,
    ) -> Result<Option<T>> {
        let mut list: List<T> = self.page(sql, &Paging::first(1)).await?;
        Ok(list.items.pop())
    }

    /// Leaves out the items that a cursor has covered.
    fn skip_past(&mut self, cursor: &str, columns: &str) -> Result<()> {
        let last = decode_cursor(cursor).filter(|last| last.len() == self.key.len());
        let mut values = Vec::new();
        for (value, (_, sql_type)) in last.ok_or_else(invalid_cursor)?.into_iter().zip(self.key) {
            values.push(format!("{}::{sql_type}", self.bind(value)));
        }
        let comparison = match self.direction {
            Direction::Ascending => ">",
            Direction::Descending => "<",
        };
        self.conditions += &format!(" AND ({columns}) {comparison} ({})", values.join(", "));
        Ok(())
    }

    /// Joins the key's columns with commas, each followed by `suffix`.
    fn key_columns(&self, suffix: &str) -> String {
        let columns = self
            .key
            .iter()
            .map(|(column, _)| format!("{column}{suffix}"));
        Vec::from_iter(columns).join(", ")
    }

    fn statement(&self, limit: usize) -> String {
        let Self {
            source, conditions, ..
        } = self;
        let columns = self.key_columns("");
        let order = match self.direction {
            Direction::Ascending => format!("ORDER BY {columns}"),
            Direction::Descending => format!("ORDER BY {}", self.key_columns(" DESC")),
        };
        let select = format!(
            "SELECT *, ARRAY[{}] AS sort_key",
            self.key_columns("::text")
        );
        if self.routes.is_empty() {
            return format!(
                "{select} FROM {source} listed WHERE true {conditions} {order} LIMIT {limit}"
            );
        }

        let keys = |route: &Route| route.keys(&columns, conditions, &order, limit);
        let keys = Vec::from_iter(self.routes.iter().map(keys)).join(" UNION ");
        let found = self.key.iter().map(|(column, _)| format!("found.{column}"));
        let found = Vec::from_iter(found).join(", ");
        // `OFFSET 0` makes Postgres look up each item, where it might otherwise read a whole table.
        format!(
            "{select} FROM (
                 SELECT item.* FROM (SELECT * FROM ({keys}) keys {order} LIMIT {limit}) found,
                     LATERAL (SELECT * FROM {source} listed WHERE ({columns}) = ({found}) OFFSET 0) item
             ) listed {order}"
        )
    }

    pub async fn page<T: for<'r> FromRow<'r, PgRow>>(
        mut self,
        sql: impl PgExecutor<'_>,
        paging: &Paging,
    ) -> Result<List<T>> {
        if let Some(cursor) = paging.cursor() {
            self.skip_past(cursor, &self.key_columns(""))?;
        }
        // One row more than the limit shows whether another page follows.
        let statement = AssertSqlSafe(self.statement(paging.limit + 1));
        // The best plan depends on the values, so none is cached.
        let query = sqlx::query_with(statement, self.arguments).persistent(false);
        let rows = query.fetch_all(sql).await?;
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

pub fn encode_cursor(key: &[String]) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(key).to_string())
}

pub fn invalid_cursor() -> Error {
    Error::Invalid("`cursor` is not a nextCursor of this list".into())
}

pub fn decode_cursor(cursor: &str) -> Option<Vec<String>> {
    let json = BASE64_URL_SAFE_NO_PAD.decode(cursor).ok()?;
    serde_json::from_slice(&json).ok()
}
