//! Reads the YAML or JSON that people write.

use serde::de::DeserializeOwned;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct YamlError(String);

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, YamlError> {
    // `off` and `007` stay text, and errors quote no lines, since those may hold secrets.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        with_snippet: false,
    };
    serde_saphyr::from_slice_with_options(bytes, options).map_err(|error| YamlError(error.to_string()))
}
