//! Reads the YAML or JSON that people write.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde_saphyr::UserMessageFormatter;
use serde_saphyr::granit_parser::Parser;

use crate::text::visible;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct YamlError(String);

/// Decodes a file as UTF-8, or in the encoding that its byte order mark names.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, YamlError> {
    let (text, encoding, had_errors) = encoding_rs::UTF_8.decode(bytes);
    if had_errors {
        return Err(YamlError(format!(
            "it is not valid {}; save it as UTF-8",
            encoding.name()
        )));
    }
    Ok(text)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, YamlError> {
    let text = decode(bytes)?;
    refuse_tags(&text)?;
    // `off` and `007` stay text, and errors quote no lines, since those may hold secrets.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(&text, options)
        .map_err(|error| YamlError(visible(&error.render_with_formatter(&UserMessageFormatter))))
}

/// Refuses YAML tags. YAML would drop the start of `when: !has(args.ok) && …` as a tag, and so turn
/// the rule around.
fn refuse_tags(text: &str) -> Result<(), YamlError> {
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        if event.tag().is_some_and(|tag| !tag.is_yaml_core_schema()) {
            return Err(YamlError(format!(
                "a value starts with `!` at line {}; put it in quotes",
                span.start.line()
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_file_reads_alike_however_it_was_saved() {
        let text = "\u{feff}when: '!has(args.größe)'\r\n";
        let little_endian = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big_endian = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [Vec::from(text), little_endian, big_endian] {
            assert_eq!(
                parse::<Value>(&bytes).unwrap(),
                json!({ "when": "!has(args.größe)" })
            );
        }
    }

    #[test]
    fn what_would_be_misread_is_refused_with_its_cause() {
        for (yaml, message) in [
            (
                &b"id: a\nwhen: !has(args.ok) && args.amount < 100"[..],
                "`!` at line 2; put it in quotes",
            ),
            (b"when: ! has(args.ok)", "put it in quotes"),
            (b"api-key: !ENV OPENAI_API_KEY", "put it in quotes"),
            (b"message: gr\xf6\xdfer", "not valid UTF-8"),
            (b"id: a\nid: b", "duplicate"),
        ] {
            let error = parse::<Value>(yaml).unwrap_err().to_string();
            assert!(
                error.contains(message) && !error.contains("Options"),
                "{error}"
            );
        }
    }
}
