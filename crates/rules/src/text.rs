//! Shows text to people safely, and checks the text that they type or paste.

/// A caller's text, cut to a length that suits a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Writes as a JSON escape each character that could hide or reorder another.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_invisible(character) {
            let mut buffer = [0; 2];
            for unit in character.encode_utf16(&mut buffer).iter() {
                shown += &format!("\\u{unit:04x}");
            }
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Whether a character is a control character, shows as nothing, or changes the direction of text.
fn is_invisible(character: char) -> bool {
    character.is_control()
        || matches!(u32::from(character),
            0xad | 0x34f | 0x61c | 0x115f | 0x1160 | 0x17b4 | 0x17b5 | 0x180b..=0x180f
            | 0x200b..=0x200f | 0x2028..=0x202e | 0x2060..=0x206f | 0x3164 | 0xfe00..=0xfe0f
            | 0xfeff | 0xffa0 | 0xfff0..=0xfff8 | 0x1bca0..=0x1bca3 | 0x1d173..=0x1d17a
            | 0xe0000..=0xe0fff)
}

/// Refuses text in a word processor's curly quotes. YAML does not take those for quotes, so they
/// stay in the value, which then matches nothing.
pub(crate) fn check_quotes(text: &str) -> Result<(), String> {
    if text.starts_with(['“', '‘']) && text.ends_with(['”', '’']) {
        return Err(format!("has {}: use plain quotes", visible(text)));
    }
    Ok(())
}

/// Refuses what a word processor or a web page has left in a name.
pub(crate) fn check_pasted(name: &str) -> Result<(), String> {
    if name.contains(|c| "“”‘’„«»、".contains(c) || is_invisible(c)) {
        return Err(format!(
            "has \"{}\": use plain quotes and commas, and no invisible character",
            visible(name)
        ));
    }
    Ok(())
}

/// Refuses a secret that is only a variable's name, which would be a guessable one.
pub(crate) fn check_expanded(what: &str, secret: &str) -> Result<(), String> {
    let variable_name = secret
        .strip_prefix('$')
        .or_else(|| secret.strip_prefix('%')?.strip_suffix('%'));
    let is_name_character = |c: char| matches!(c, 'A'..='Z' | '0'..='9' | '_');
    if secret.contains("${") {
        Err(format!(
            "{what} holds an unexpanded `${{…}}`; only `arrestor apply` expands variables"
        ))
    } else if variable_name.is_some_and(|name| name.chars().all(is_name_character)) {
        Err(format!(
            "{what} is the name of a variable; write `${{NAME}}`, which `arrestor apply` expands"
        ))
    } else {
        Ok(())
    }
}
