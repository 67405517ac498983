//! Text that people read or type.

/// A caller's text, cut to a length that suits a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Text in which no character can hide or reorder another: those that could are written as JSON escapes.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unseen(c) {
            shown.extend(
                c.encode_utf16(&mut [0; 2])
                    .iter()
                    .map(|unit| format!("\\u{unit:04x}")),
            );
        } else {
            shown.push(c);
        }
    }
    shown
}

fn is_unseen(c: char) -> bool {
    c.is_control()
        || matches!(u32::from(c),
            0xad | 0x34f | 0x61c | 0x115f | 0x1160 | 0x17b4 | 0x17b5 | 0x180b..=0x180f | 0x200b..=0x200f
            | 0x2028..=0x202e | 0x2060..=0x206f | 0x3164 | 0xfe00..=0xfe0f | 0xfeff | 0xffa0 | 0xfff0..=0xfff8
            | 0x1bca0..=0x1bca3 | 0x1d173..=0x1d17a | 0xe0000..=0xe0fff)
}

/// A word processor's quotes are no quotes to YAML, so they stay in the value, which then matches nothing.
pub(crate) fn check_quotes(text: &str) -> Result<(), String> {
    match text.starts_with(['“', '‘']) && text.ends_with(['”', '’']) {
        true => Err(format!("has {}: use plain quotes", visible(text))),
        false => Ok(()),
    }
}

/// Refuses what a word processor or a web page has left in a name.
pub(crate) fn check_pasted(name: &str) -> Result<(), String> {
    match name.contains(|c| "“”‘’„«»、".contains(c) || is_unseen(c)) {
        true => Err(format!(
            "has \"{}\": use plain quotes and commas, and no invisible character",
            visible(name)
        )),
        false => Ok(()),
    }
}

/// Refuses a secret that is only a variable's name, which would be a guessable one.
pub(crate) fn check_expanded(what: &str, secret: &str) -> Result<(), String> {
    let name = secret
        .strip_prefix('$')
        .or_else(|| secret.strip_prefix('%')?.strip_suffix('%'));
    if secret.contains("${") {
        Err(format!(
            "{what} holds an unexpanded `${{…}}`; only `arrestor apply` expands variables"
        ))
    } else if name.is_some_and(|name| {
        name.chars()
            .all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'))
    }) {
        Err(format!(
            "{what} is the name of a variable; write `${{NAME}}`, which `arrestor apply` expands"
        ))
    } else {
        Ok(())
    }
}
