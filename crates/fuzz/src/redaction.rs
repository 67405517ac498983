//! Redaction leaves JSON valid, and a stream shows nothing that would be masked in the whole text.

use std::sync::{Arc, LazyLock};

use arrestor_rules::content::{Action, ContentRules, Inspection, JSON_LANE, Scanner};
use regex::Regex;
use serde_json::value::RawValue;

fn inspection() -> Inspection {
    static SCANNER: LazyLock<Arc<Scanner>> = LazyLock::new(|| {
        Scanner::new(&ContentRules {
            pii: Action::Redact,
            ..ContentRules::default()
        })
        .unwrap()
        .unwrap()
        .into()
    });
    Inspection::new(SCANNER.clone())
}

fn shown(redacted: &str) -> impl Iterator<Item = char> {
    static MASK: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\[REDACTED:[a-z]+\]").unwrap());
    MASK.split(redacted).flat_map(str::chars)
}

pub fn check(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    if serde_json::from_str::<&RawValue>(text).is_ok()
        && let Some(redacted) = inspection().json(text, &[])
    {
        serde_json::from_str::<&RawValue>(&redacted).unwrap();
    }
    let mut arguments = inspection();
    text.split_inclusive([':', '1'])
        .for_each(|piece| drop(arguments.piece(JSON_LANE, piece, false)));
    arguments.piece(JSON_LANE, "", true);

    let (mut stream, mut streamed) = (inspection(), String::new());
    for piece in text.split_inclusive(|_| true) {
        streamed += &stream.piece("text", piece, false);
    }
    streamed += &stream.piece("text", "", true);
    // Where finds overlap, a stream may mask more.
    let whole = inspection().text(text).unwrap_or(text.into());
    let mut shown_of_whole = shown(&whole);
    assert!(
        shown(&streamed).all(|c| shown_of_whole.any(|other| other == c)),
        "{streamed:?} shows more than {whole:?}"
    );
    Some(())
}
